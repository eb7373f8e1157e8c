"""The daemon's configuration: `node_config.py` reads the file, and the rest check its tables."""
