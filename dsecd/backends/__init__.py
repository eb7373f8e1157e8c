"""The ways to isolate a sandbox. `base.py` has the interface, and `table.py` lists the backends."""
