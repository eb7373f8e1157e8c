"""Function calls: pools of lanes, languages, and the HTTP gateway. See `docs/fncall.md`."""
