"""A sandbox's life: creating it, copying it, adopting it after a restart, and removing it."""
