"""The node's part in a cluster: it serves coordinators over TLS, and tells them that it is there."""
