"""Decides whose fault an outcome is. `docs/faults.md` gives the rules as users see them.

Each part of the platform has a module here that says when that part failed or stalled, as a list
of `outages.Outage`. `decision.py` is a pure function of those outages and of how some work went.
`judge.py` is the one place that applies it, and that keeps each sandbox's record.
"""
