"""The microVM and full-VM backends. Each QEMU runs in a container of its own: its jail."""
