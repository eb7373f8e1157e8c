"""What the node knows of each sandbox: its state, its stored record, and how to find it."""
