"""The coordinator, which makes many nodes look like one to a client.

For each request it checks the client's token, chooses a node, and relays frames in both
directions. It keeps nothing about a sandbox: a sandbox's id names its node, etcd has the projects,
tokens and nodes, and the nodes themselves remember where each create went (see `claims`).

A coordinator is one parent process (`serve`) and several workers (`worker`). A request passes
through a worker's modules in this order:

1. `client` reads it from the client's connection, and authenticates it.
2. `routing` checks the permission, and picks the kind of route.
3. A `route.Route` carries the call. `creating` has the route that places new sandboxes.
4. `upstream` sends it to the node, and hands the node's frames back to the route.

`view` holds what a worker knows about the cluster. `bootstrap` and `authority` run on the
operator's machine, for `dsecctl cluster`.
"""
