"""The layer server: the process that fetches layers into the cache, and serves them by FUSE."""

VERSION = 2
"""The version of the requests and replies between the daemon and the layer server."""
