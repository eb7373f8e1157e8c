"""Sandboxes' links, and the kernel's part in their rules. `docs/network.md` has the whole."""
