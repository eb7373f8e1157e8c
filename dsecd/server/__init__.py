"""The node's socket, its clients' connections, and passing each request to its handler."""
