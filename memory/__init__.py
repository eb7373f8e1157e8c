"""Shares the node's memory among its sandboxes. `docs/density.md` gives the rules.

`node_memory.py` is the entry point, and `budget.py` explains the idea of the headroom.
"""
