"""Runs function calls: short programs that each get a fresh jail in a warm executor.

An executor is a container that is kept for many calls. Its fork server forks one child for each.
`docs/fncall.md` describes the feature.
"""
