"""Runs other people's tests in a sandbox and under runc, and compares them: `tools/dev parity`."""
