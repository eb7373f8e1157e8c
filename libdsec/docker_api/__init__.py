"""Serves Docker's Engine API, by translating each request into calls on a node or a cluster.

A Docker container is a sandbox, from its creation to its removal. Each start runs its command as
the sandbox's init process, and its settings are the sandbox's note. `routes.py` lists what is
served, and `docs/docker-api.md` describes it.
"""
