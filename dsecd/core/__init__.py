"""Small types that every layer of the daemon uses: a call, its caller, budgets and record files."""
