"""The node's part in a cluster: it serves coordinators over TLS, and announces itself."""
