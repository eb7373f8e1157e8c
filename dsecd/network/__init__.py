"""The daemon's part in sandboxes' networks: their links, their groups, and running the gateway."""
