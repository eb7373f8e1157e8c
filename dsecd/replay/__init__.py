"""Serves the calls of a trainer that may be restarted, so that each step runs only once.

A sandbox that has a key logs all its steps whole. The calls that one process makes on it are a
replay session. `serving` answers those that the log already has, and `detached` runs the others.
`docs/rollouts.md` describes this as a trainer sees it.
"""
