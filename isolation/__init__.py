"""The backends, which isolate a sandbox and run aether in it, and the channel to aether."""
