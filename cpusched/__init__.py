"""Schedules sandboxes: their CPU class and their CPUs. `docs/density.md` has the rules."""
