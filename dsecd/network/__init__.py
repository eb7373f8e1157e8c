"""Does the daemon's part in sandboxes' networks: their links, their groups, and the gateway.

A sandbox with network rules has a link, which is a veth pair to the node's router. The link's slot
is a small number from which its addresses follow. The gateway is the helper process that answers
the sandboxes' lookups and relays their connections.
"""
