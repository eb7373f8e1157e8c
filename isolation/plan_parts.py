"""The actions and constants that the plans of containers, executors and guests have in common."""

import os
import resource
import stat
from pathlib import Path

from dsec.dsecd._native import lib
from dsec.isolation.backend import Spec
from dsec.isolation.network.addresses import GATEWAY
from dsec.isolation.plan import CWD, Action, Fd

MAX_LOWER_LAYERS = 128
DRIVER_DIRECTORY = "/dev/.gpu"
OOM_SCORE = Path("/proc/self/oom_score_adj")
MASKED_IN_PROC = (
    *("acpi", "asound", "bus", "driver", "fs", "irq", "scsi"),
    *("cmdline", "interrupts", "kcore", "keys", "key-users", "kmsg", "kpagecgroup", "kpagecount"),
    *("kpageflags", "latency_stats", "sched_debug", "sysrq-trigger", "timer_list"),
)
_DEVICES = {"null": 3, "zero": 5, "full": 7, "random": 8, "urandom": 9}
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
HOSTS = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\t{hostname}\n"
_RESOLVER = f"nameserver {GATEWAY}\n"
_MAX_TERMINALS = 256
MAX_OPEN_FILES = 65536
GUEST_RLIMITS = ((resource.RLIMIT_NOFILE, MAX_OPEN_FILES, MAX_OPEN_FILES),)

DIRECTORY = os.O_PATH | os.O_DIRECTORY
INERT = lib.MS_NOSUID | lib.MS_NODEV | lib.MS_NOEXEC
_NAMESPACES = lib.CLONE_NEWNS | lib.CLONE_NEWIPC | lib.CLONE_NEWUTS
READ_ONLY, NO_SETUID, NO_DEVICES = 1, 2, 4  # MOUNT_ATTR_RDONLY, _NOSUID and _NODEV
# `_native/common/oom_score.h` says why PID 1 needs this file, and cannot open it itself.
OPEN_OOM_SCORE = ("open", Fd.OOM_SCORE, Fd.HOST_PROC, "self/oom_score_adj", os.O_RDWR)


def capabilities(*names: str) -> int:
    """Return the bit mask of the named capabilities."""
    return sum(1 << getattr(lib, f"CAP_{name}") for name in names)


def masks(directory: str, names: tuple[str, ...], *, template: str, root: str) -> list[Action]:
    """Return actions that cover each named path with an empty directory or with /dev/null."""
    paths = filter(os.path.exists, (f"{directory}/{name}" for name in names))
    return [
        ("bind", f"{template}/empty" if os.path.isdir(path) else f"{template}/null", root + path)
        for path in paths
    ]


def etc_files(hostname: str) -> dict[str, str]:
    """Return the texts of the files that a sandbox is given in /etc, by name."""
    hosts = HOSTS.format(hostname=hostname)
    return {"hosts": hosts, "hostname": f"{hostname}\n", "resolv.conf": _RESOLVER}


def mount_points() -> list[Action]:
    """Return the actions that make the usual top-level directories in a root at /root."""
    return [
        ("open", Fd.ROOT, CWD, "/root", DIRECTORY),
        # Later actions mount on these by path, so none may be a link.
        *(("ensure", Fd.ROOT, name, stat.S_IFDIR | 0o755) for name in ("dev", "proc", "sys")),
        ("default", Fd.ROOT, "tmp", stat.S_IFDIR | 0o1777),
        ("default", Fd.ROOT, "etc", stat.S_IFDIR | 0o755),
    ]


def dev_entries(skip: str = "") -> list[Action]:
    """Return the actions that make /dev's links and directories, in the working directory."""
    return [
        *(("symlink", CWD, name, to) for name, to in _DEVICE_LINKS.items() if name != skip),
        *(("mkdir", CWD, name, 0o755) for name in ("pts", "shm", "mqueue")),
    ]


def terminals_and_queues(root_id: int) -> list[Action]:
    terminals = f"newinstance,ptmxmode=666,mode=620,gid={root_id + 5},max={_MAX_TERMINALS}"
    return [
        ("mount", "devpts", "pts", lib.MS_NOSUID | lib.MS_NOEXEC, terminals),
        ("mount", "mqueue", "mqueue", INERT, ""),
    ]


def dev_mounts(spec: Spec, root_id: int) -> list[Action]:
    """Return the actions that mount a guest's file systems in /dev, the working directory."""
    shm = f"mode=1777,size={spec.limits.shm_bytes}"
    return [
        *terminals_and_queues(root_id),
        ("mount", "tmpfs", "shm", lib.MS_NOSUID | lib.MS_NODEV, shm),
    ]


def usual_devices() -> list[Action]:
    """Return the actions that fill /dev, which is the working directory."""
    return [
        *(("device", CWD, name, 1, minor) for name, minor in _DEVICES.items()),
        ("device", CWD, "tty", 5, 0),
        *dev_entries(),
    ]


def extra_devices(spec: Spec) -> list[Action]:
    """Return the actions that add KVM or GPUs to /dev, which is the working directory."""
    actions: list[Action] = []
    if spec.qemu and spec.qemu.has_kvm:
        actions.append(("device", CWD, "kvm", 10, 232))
    if spec.accelerator:
        driver = os.path.basename(DRIVER_DIRECTORY)
        directories = {os.path.dirname(each.path) for each in spec.accelerator.devices} - {""}
        actions += [
            *(("mkdir", CWD, name, 0o755) for name in (*directories, driver)),
            *(("device", CWD, *each) for each in spec.accelerator.devices),
            ("attach", Fd.DRIVER, CWD, driver),
            ("restrict", driver, READ_ONLY),
        ]
    return actions


def change_directories(directory: str) -> list[Action]:
    """Return the actions that make the two directories in which an overlay keeps its changes."""
    return [("mkdir", CWD, f"{directory}/upper", 0o755), ("mkdir", CWD, f"{directory}/work", 0o700)]


ENTER_NEW_NAMESPACES: list[Action] = [("setns", Fd.MOUNT_TEMPLATE), ("unshare", _NAMESPACES)]
