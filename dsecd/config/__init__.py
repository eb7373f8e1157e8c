"""Reads the daemon's configuration. `node_config.py` loads the file; the rest check its tables."""
