"""The process that carries sandboxes' traffic: their resolver, proxy and package services."""
