"""The daemon's part in VMs: their settings, their templates, and taking their changes."""
