"""Plumbing that the daemon shares with `isolation`, `lazyfs` and the helper processes.

Like `_native`, it knows nothing of sandboxes, so the packages below the daemon may import it.
"""
