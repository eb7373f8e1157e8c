"""Watches the node's disk, and finds the sandbox that fills it. `watch.py` is the way in."""
