"""Keeps the log of each sandbox's operations, from which a restarted trainer is replayed.

A sandbox's log is called its trajectory, and each operation in it is a step. A run is one execution
of the trainer's program. A later run asks for the same steps again, and gets their recorded results
until it has caught up with the log. `docs/rollouts.md` gives the rules.
"""
