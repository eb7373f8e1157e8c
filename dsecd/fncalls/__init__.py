"""Function calls: pools of executors, languages, and the HTTP gateway. See `docs/fncall.md`."""
