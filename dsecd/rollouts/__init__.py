"""Stores the state of rollouts: agent loops that run on the node while their trainer is away."""
