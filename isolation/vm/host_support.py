"""Tells a host on which QEMU can never start a VM from a start that has failed only this once."""

import subprocess

from dsec.isolation.vm import qemu
from libdsec.errors import Unsupported

_TRIAL_TIMEOUT_S = 60
_QUIT = '{"execute": "qmp_capabilities"} {"execute": "quit"}'
_REMEDIES = {
    "unsupported machine type": "install QEMU 7.2 or later",
    "Could not access KVM": (
        "load the kvm_intel or kvm_amd module, with virtualisation turned on in the firmware; in a "
        "container, run it privileged"
    ),
}
"""What to do, by what QEMU prints."""


def error_for(output: str) -> Unsupported | None:
    """Return the error with the remedy, if QEMU's output shows that trying again cannot help."""
    for sign, remedy in _REMEDIES.items():
        if sign in output:
            return Unsupported(f"this host's QEMU cannot run VMs ({sign}): {remedy}")
    return None


def try_qemu() -> None:
    """Start QEMU with the VMs' machine type and accelerator, and no guest. Raise if that fails."""
    command = [qemu.find_program(), "-nodefaults", "-no-user-config", "-S", "-display", "none"]
    command += ["-machine", qemu.MACHINE, "-accel", "kvm" if qemu.has_kvm() else "tcg"]
    command += ["-sandbox", "on", "-qmp", "stdio"]
    try:
        done = subprocess.run(
            command, input=_QUIT, capture_output=True, text=True, timeout=_TRIAL_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unsupported(f"QEMU does not start: {error}") from None
    if done.returncode:
        said = done.stderr.strip()
        raise error_for(said) or Unsupported(f"QEMU does not start: {said}")
