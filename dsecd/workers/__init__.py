"""Runs the worker of each rollout, and serves the API and the model calls that it makes."""
