"""Builds Dockerfiles. The client reads the file and its context, and the node does each step."""
