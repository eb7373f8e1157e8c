"""The subcommands of `dsecctl`, in one module for each kind of thing that they act on."""
