"""The log of each sandbox's operations, and finding a restarted trainer's place in it."""
