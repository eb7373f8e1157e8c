"""Serves Docker's Engine API on a node, from a service that is a client of that node."""

VERSION = 1
"""The version of what a daemon and the service say to each other."""
