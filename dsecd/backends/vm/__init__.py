"""The backends for microVMs and full VMs. `isolation/vm` runs QEMU for them."""
