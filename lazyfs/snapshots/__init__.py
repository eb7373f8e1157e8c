"""Turns what a sandbox has changed into a layer, for the store, for its forks or for a grader."""
