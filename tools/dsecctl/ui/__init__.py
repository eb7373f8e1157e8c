"""The web view: a server on loopback, the documents that it answers with, and the page itself."""
