"""The `dsecctl` command.

The subcommands are in `commands`. The modules here are what they share: `main` puts them together,
`options` parses arguments, `connect` finds the node, and `output` prints results.

`dsecctl` also runs on clients that are not Linux. So a subcommand that needs the node's own code
imports it inside its function, which also keeps `--help` fast.
"""
