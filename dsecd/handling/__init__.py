"""What surrounds every handler: its context, its registration, and the guards around it."""
