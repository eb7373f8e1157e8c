"""Serves connections: it reads their frames, and passes each request to its handler.

`listener` accepts clients on the node's socket. `connection` speaks the protocol with any peer,
and `requests` runs one request. `direct` is the policy for local clients and rollout workers. The
policy for coordinators is in `dsecd.cluster.policy`.
"""
