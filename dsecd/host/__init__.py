"""What belongs to the whole host and is shared out among sandboxes: capacity, GPUs and files."""
