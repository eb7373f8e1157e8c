"""The coordinator. It checks who asks, chooses a node, and passes frames on."""
