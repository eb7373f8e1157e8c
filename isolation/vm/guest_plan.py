"""The plans that a guest runs, made of the launcher's actions and those of `guest/actions.c`."""

import os
import stat
import time
from pathlib import PurePosixPath
from string import ascii_lowercase

from dsec.dsecd._native import lib
from dsec.isolation import cgroups, plan_parts
from dsec.isolation.backend import Spec
from dsec.isolation.plan import CWD, Action, Fd
from dsec.isolation.vm.qemu import Hardware

AGENT_DIRECTORY = "/usr/local/lib/dsec"
"""Where a full VM has `dsec-guest` and `dsec-aether`."""
KERNEL_MOUNT = "/kernel"
_SOCKET = "/run/dsec/aether.sock"
_SERVICE = "/sys/fs/cgroup/system.slice/dsec-guest.service"
_DIRECTORY = os.O_PATH | os.O_DIRECTORY
_INERT = lib.MS_NOSUID | lib.MS_NODEV | lib.MS_NOEXEC
_REPLACE = os.O_CREAT | os.O_TRUNC
_CONTROLLERS = "+memory +pids +cpu"
_ALL_GROUPS = f"0 {2**31 - 1}"
_DISK_OPTIONS = "noinit_itable,discard,nobarrier"
_DAMON = "/sys/module/damon_reclaim/parameters"


def _block_device(number: int) -> str:
    """Return the path of a virtio disk. Linux names them vda to vdz, and then from vdaa on."""
    rounds, letter = divmod(number, 26)
    prefix = ascii_lowercase[rounds - 1] if rounds else ""
    return f"/dev/vd{prefix}{ascii_lowercase[letter]}"


def _put(path: str, text: object, flags: int = 0) -> Action:
    return "put", path, flags, str(text)


class GuestPlanner:
    """Builds the plans for a guest on some hardware. Each method returns a list of actions."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._parent = "/sys/fs/cgroup" if hardware.is_micro else _SERVICE
        self._top = f"{self._parent}/sandbox"

    def refresh(self) -> list[Action]:
        """Set the clock, reseed the kernel's generator, and undo `quiesce`.

        A guest needs this after it has been stopped, or if it is one of several with one memory.
        """
        random = "/dev-random" if self._hardware.is_micro else "/dev/urandom"
        return [
            ("clock", time.time_ns()),
            ("open", Fd.SCRATCH, CWD, random, os.O_RDONLY | os.O_NONBLOCK),
            ("reseed", Fd.SCRATCH, os.urandom(32).hex()),
            ("hush", 0),
        ]

    def quiesce(self) -> list[Action]:
        """Stop relaying what aether sends, so that nothing is on the port when the guest stops."""
        return [("hush", 1)]

    def reconnect(self) -> list[Action]:
        """Connect to aether anew, after thawing what an earlier daemon may have left frozen."""
        return [*self.thaw_disks(), ("connect", _SOCKET)]

    def freeze_disks(self) -> list[Action]:
        """Freeze aether and the commands, and then the file systems, so that these are whole."""
        return [
            _put(f"{self._top}/cgroup.freeze", 1),
            ("await", f"{self._top}/cgroup.events", "frozen 1"),
            *(("still-disk", path, 1) for path in self._disk_mounts()),
        ]

    def thaw_disks(self) -> list[Action]:
        """Undo `freeze_disks`."""
        return [
            *(("still-disk", path, 0) for path in self._disk_mounts()),
            _put(f"{self._top}/cgroup.freeze", 0),
        ]

    def _disk_mounts(self) -> tuple[str, ...]:
        return ("/disk", "/data")[: self._hardware.disks] if self._hardware.is_micro else ("/",)

    def changes(self) -> list[Action]:
        """Output what has changed in a microVM's root."""
        return [("changes", "/root", "/disk/upper", "/disk/work/index")]

    def count(self) -> list[Action]:
        """Output the number of processes, the bytes used on the disk, and the number of threads."""
        work = f"{self._top}/work"
        return [("count", work, "/disk"), ("tell", f"{work}/pids.current")]

    def drop_caches(self) -> list[Action]:
        """Drop the cached files, compact the free memory, and output the start of /proc/meminfo."""
        knobs = (_put(f"/proc/sys/vm/{name}", 1) for name in ("drop_caches", "compact_memory"))
        return [*knobs, ("tell", "/proc/meminfo")]

    def rename(self, hostname: str) -> list[Action]:
        """Give the guest a new hostname, in its kernel and in /etc."""
        directory = "/run/dsec" if self._hardware.is_micro else "/etc"
        hosts = plan_parts.etc_files(hostname)["hosts"].splitlines(keepends=True)[-1]
        return [
            ("hostname", hostname),
            _put(f"{directory}/hostname", f"{hostname}\n", _REPLACE),
            _put(f"{directory}/hosts", hosts, os.O_CREAT | os.O_APPEND),
        ]

    def reclaim(self, after_s: float | None) -> list[Action]:
        """Have DAMON, if the kernel has it, drop the cached files that go unused for that long."""
        if after_s is None:
            return []
        age_us = int(after_s * 1e6)
        settings = {
            "min_age": age_us,
            "sample_interval": max(age_us // 20, 5000),
            "aggr_interval": max(age_us // 4, 25000),
            "min_nr_regions": 100,
            "quota_ms": 50,
            "quota_sz": 0,
            "wmarks_high": 1000,
            "wmarks_mid": 1000,
            "wmarks_low": 0,
            "skip_anon": "Y",
            "monitor_region_start": 1 << 20,
            "monitor_region_end": self._hardware.ram_bytes + (2 << 30),  # past the hole below 4 GiB
            "enabled": "Y",
        }
        return [_put(f"{_DAMON}/{name}", value) for name, value in settings.items()]

    def launch(self, spec: Spec, data_path: str) -> list[Action]:
        """Set the sandbox up and start its aether. In a microVM the last layer is the kernel's."""
        is_micro = self._hardware.is_micro
        program = "/aether" if is_micro else f"{AGENT_DIRECTORY}/dsec-aether"
        inherited = {"listen": Fd.LISTENER, "commands": Fd.COMMANDS_CGROUP}
        settings = {"guest": 1, "slowness": 1 if self._hardware.uses_kvm else 5, **inherited}
        arguments = " ".join(f"{name}={value}" for name, value in settings.items())
        work = f"{self._top}/work"
        actions = self._mount_all() if is_micro else self._prepare_service(spec)
        actions += [
            ("write", CWD, f"{self._parent}/cgroup.subtree_control", _CONTROLLERS),
            ("mkdir", CWD, self._top, 0o755),
            *cgroups.unified_actions(self._top, spec.limits, 0),
            _put(f"{work}/memory.swap.max", 0),
            _put("/proc/sys/vm/overcommit_memory", 1),  # so a hog is killed, as in a container
            ("mkdir", CWD, "/run/dsec", 0o700),
            ("listen", Fd.LISTENER, _SOCKET),
            ("open", Fd.SECOND, CWD, program, os.O_PATH),
        ]
        if is_micro:
            actions += [
                *self._prepare_root(spec),
                *self._fork_into_namespaces(),
                ("setsid",),
                *self._enter_root(spec, data_path),
            ]
        else:
            actions += [*self.rename(spec.hostname), ("fork", Fd.BIRTH_CGROUP, 0), ("setsid",)]
        actions += [("inherit", fd) for fd in inherited.values()]
        actions.append(("exec", Fd.SECOND, f"aether {arguments}"))
        return actions

    def _prepare_service(self, spec: Spec) -> list[Action]:
        """Move a full VM's relay into a cgroup of its own, and apply a container's settings.

        The service's cgroup cannot hand its controllers on while it has a process.
        """
        return [
            ("mkdir", CWD, f"{_SERVICE}/relay", 0o755),
            ("write", CWD, f"{_SERVICE}/relay/cgroup.procs", 0),
            ("mount", "tmpfs", "/dev/shm", lib.MS_REMOUNT, f"size={spec.limits.shm_bytes}"),
            _put("/proc/sys/net/ipv4/ip_unprivileged_port_start", 0),
        ]

    def _mount_all(self) -> list[Action]:
        """Mount a microVM's layers and disks, and the overlay of them that becomes its root."""
        hardware = self._hardware
        count = len(hardware.layer_sizes)
        actions: list[Action] = [("write", CWD, "/sys/bus/pci/rescan", 1)]
        if hardware.pmem_bytes:
            devices = [f"/dev/pmem0p{n + 1}" for n in range(count)]
            options = "dax=always"
            actions += [
                ("await", "/dev/pmem0", ""),
                # The probe ends with a scan that would drop these partitions.
                ("await", "/sys/bus/nd/devices/ndbus0/wait_probe", "1"),
                ("open", Fd.SCRATCH, CWD, "/dev/pmem0", os.O_RDONLY),
            ]
            for number, (start, size) in enumerate(hardware.pmem_extents, 1):
                actions.append(("partition", Fd.SCRATCH, number, start, size))
        else:
            devices = [_block_device(hardware.disks + n) for n in range(count)]
            options = ""
        targets = [*(f"/l{n}" for n in range(count - 1)), KERNEL_MOUNT]
        for device, target in zip(devices, targets, strict=True):
            actions += [
                ("mkdir", CWD, target, 0o755),
                ("mount-device", device, "erofs", target, lib.MS_RDONLY, options),
            ]
        for number, target in enumerate(self._disk_mounts()):
            actions.append(
                ("mount-device", _block_device(number), "ext4", target, 0, _DISK_OPTIONS)
            )
        # With xino, a file is on the same device as its directory, and keeps its inode number.
        overlay = (
            f"lowerdir={':'.join(reversed(targets[:-1]))},upperdir=/disk/upper,workdir=/disk/work,"
            "redirect_dir=on,index=on,metacopy=off,xino=on"
        )
        return [
            *actions,
            ("open", Fd.DIRECTORY, CWD, "/disk", _DIRECTORY),
            *(("default", Fd.DIRECTORY, name, stat.S_IFDIR | 0o755) for name in ("upper", "work")),
            ("mount", "overlay", "/root", 0, overlay),
            ("mount", "cgroup2", "/sys/fs/cgroup", _INERT, ""),
            ("mount", "tmpfs", "/run", 0, "mode=755"),
        ]

    def _prepare_root(self, spec: Spec) -> list[Action]:
        """Give a microVM a container's mount points, /etc files, hostname and network settings."""
        files = plan_parts.etc_files(spec.hostname)
        return [
            *plan_parts.mount_points(),
            *(("create", CWD, f"/run/dsec/{name}", text) for name, text in files.items()),
            ("hostname", spec.hostname),
            ("loopback",),
            _put("/proc/sys/net/ipv4/ip_unprivileged_port_start", 0),
            _put("/proc/sys/net/ipv4/ping_group_range", _ALL_GROUPS),
        ]

    def _fork_into_namespaces(self) -> list[Action]:
        """Start aether's process, in a cgroup namespace whose root has the sandbox's limits.

        All commands share that namespace, and the same root is mounted at /sys/fs/cgroup. A
        container engine needs both, since it joins a path from /proc/PID/cgroup to that mount.
        What it makes there lies beside the commands' cgroups, within the limits.
        """
        work = Fd.COMMANDS_CGROUP
        return [
            # A namespace is rooted where its maker is, and a cgroup can hold a process only while
            # it hands on no controllers.
            ("write", work, "cgroup.subtree_control", "-memory"),
            ("fork", work, lib.CLONE_NEWPID | lib.CLONE_NEWNS),
            ("unshare", lib.CLONE_NEWCGROUP),
            ("write", Fd.BIRTH_CGROUP, "cgroup.procs", 0),
            ("write", work, "cgroup.subtree_control", _CONTROLLERS),
        ]

    def _enter_root(self, spec: Spec, data_path: str) -> list[Action]:
        """Mount /dev, /proc and /sys in a microVM's root, switch to it, and mount the data disk."""
        actions: list[Action] = [
            *(("rlimit", *each) for each in plan_parts.GUEST_RLIMITS),
            ("mount", "devtmpfs", "/root/dev", lib.MS_NOSUID, ""),
            ("chdir", CWD, "/root/dev"),
            *plan_parts.dev_entries(skip="ptmx"),
            *plan_parts.dev_mounts(spec, 0),
            ("mount", "proc", "/root/proc", _INERT, ""),
            ("mount", "sysfs", "/root/sys", _INERT, ""),
            ("bind", f"{self._top}/work", "/root/sys/fs/cgroup"),
            ("open", Fd.ROOT, CWD, "/root", _DIRECTORY),  # in its own mount namespace
            ("open-inside", Fd.DIRECTORY, Fd.ROOT, "etc"),
        ]
        for name in plan_parts.etc_files(spec.hostname):
            actions += [
                ("ensure", Fd.DIRECTORY, name, stat.S_IFREG | 0o644),
                ("tree", Fd.SCRATCH, f"/run/dsec/{name}"),
                ("attach", Fd.SCRATCH, Fd.DIRECTORY, name),
            ]
        actions.append(("switch-root", "/root"))
        if self._hardware.disks > 1:
            path = PurePosixPath(data_path)
            for ancestor in (*reversed(path.parents[:-1]), path):
                actions += [
                    ("open", Fd.DIRECTORY, CWD, str(ancestor.parent), _DIRECTORY),
                    ("default", Fd.DIRECTORY, ancestor.name, stat.S_IFDIR | 0o755),
                ]
            actions.append(("mount-device", _block_device(1), "ext4", data_path, 0, _DISK_OPTIONS))
        return actions
