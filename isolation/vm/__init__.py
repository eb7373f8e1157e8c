"""Runs microVMs and full VMs under QEMU. Each QEMU runs in a container of its own: its jail.

These are the main parts, each of which uses the next:

- `runtime.VmRuntime` creates and adopts VMs.
- `machine.Machine` is one VM, as the daemon's `Instance`.
- `guest.Guest` stops, resumes and suspends its guest, and has it run plans.
- `runner.Runner` starts its QEMU processes, and finds out why one has ended.
- `process.QemuProcess` is one such process.
"""
