"""What became of each sandbox: its summary, the counts of its job, and the disk that it leaves."""
