"""Finds out whether a task's reward can be trusted. `docs/audit.md` describes the checks."""
