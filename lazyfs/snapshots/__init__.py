"""From what a sandbox has changed to a layer: one for the store, or one for its forks."""
