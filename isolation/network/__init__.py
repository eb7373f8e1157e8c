"""The sandboxes' network links, and the kernel's part in enforcing their rules.

`docs/network.md` describes the whole.
"""
