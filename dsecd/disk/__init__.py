"""Watches the node's disk, and finds the sandbox that fills it. Start reading at `watch.py`.

The disk has two kinds of space: bytes, and entries (inodes). The reserve is the amount of each that
the node wants to keep free, and the level is the number of reserves that are free.
"""
