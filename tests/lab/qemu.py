"""Boots a guest of the lab, and finds out how the tests in it have ended."""

import re
import shlex
import subprocess

import click

from dsec.isolation.vm.qemu import has_kvm

TOPOLOGIES = {
    "plain": ["-smp", "2"],
    "threads": ["-smp", "2,threads=2", "-cpu", "qemu64,vendor=GenuineIntel"],
    "numa": [
        *("-smp", "4,sockets=2"),
        *("-object", "memory-backend-ram,id=a,size=1536M", "-numa", "node,cpus=0-1,memdev=a"),
        *("-object", "memory-backend-ram,id=b,size=1536M", "-numa", "node,cpus=2-3,memdev=b"),
    ],
    # QEMU emulates AMD's virtualisation, so this guest has a real /dev/kvm on any host.
    "kvm": ["-smp", "1"] if has_kvm() else ["-smp", "1", "-cpu", "EPYC,+svm,+npt"],
}
KERNEL_OPTIONS = "console=ttyS0 loglevel=1 panic=-1 mitigations=off"
_VERDICT = "lab: pytest exited with "


def job(python, checkout, store, arguments):
    """Return the shell script with which a guest runs `pytest ARGUMENTS`."""
    pytest = [python, "-Pm", "pytest", "-p", "no:cacheprovider", "--timeout", "1500"]
    pytest += ["--store", store, "--vitals", "/var/tmp/vitals.log", "--color=no", *arguments]
    return (
        "export PATH=/usr/local/bin:/usr/sbin:/usr/bin TMPDIR=/var/tmp HOME=/var/tmp\n"
        "export DSEC_TEST_SLOWNESS=5 HYPOTHESIS_STORAGE_DIRECTORY=/var/tmp/hypothesis\n"
        f"cd {shlex.quote(str(checkout))}; uname -r; {shlex.join(pytest)} </dev/null\n"
        f"echo {_VERDICT}$?\n"
    )


def boot(options, topology, minutes):
    """Run a guest, copy its console to our output, and return the exit code of its `job`."""
    command = ["timeout", "--foreground", f"{minutes}m", "qemu-system-x86_64", "-M", "q35"]
    # With a thread for each CPU, QEMU 7.2 can miss the kernel's patches to its own code.
    command += ["-accel", "kvm", "-cpu", "host"] if has_kvm() else ["-accel", "tcg,thread=single"]
    command += ["-m", "3G,slots=1,maxmem=8G", *TOPOLOGIES[topology], "-nodefaults", "-no-reboot"]
    command += ["-display", "none", "-serial", "stdio", *options]
    said = ""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as qemu:
        while data := qemu.stdout.read1():
            text = data.decode(errors="replace").replace("\r", "")
            said = said[-1000:] + text
            print(text, end="", flush=True)
    if not (found := re.search(_VERDICT + r"(\d+)", said)):
        raise click.ClickException("the guest ended before its tests did")
    return int(found[1])


def disk_options(image):
    return ["-drive", f"file={image},format=raw,if=virtio,cache=unsafe"]
