"""The plans that a guest runs, made of the launcher's actions and those of `guest/actions.c`."""

import os
import stat
import time
from pathlib import PurePosixPath

from dsec.dsecd._native import lib
from dsec.isolation import cgroups, container_plan
from dsec.isolation.backend import Spec
from dsec.isolation.plan import CWD, Action, Fd
from dsec.isolation.vm.qemu import Hardware

AGENT_FOLDER = "/usr/local/lib/dsec"
"""Where a full VM has `dsec-guest` and `dsec-aether`."""
KERNEL_MOUNT = "/kernel"
_SOCKET = "/run/dsec/aether.sock"
_SERVICE = "/sys/fs/cgroup/system.slice/dsec-guest.service"
_FOLDER = os.O_PATH | os.O_DIRECTORY
_INERT = lib.MS_NOSUID | lib.MS_NODEV | lib.MS_NOEXEC
_REPLACE = os.O_CREAT | os.O_TRUNC
_CONTROLLERS = "+memory +pids +cpu"
_ALL_GROUPS = f"0 {2**31 - 1}"
_DISK_OPTIONS = "noinit_itable,discard,nobarrier"
_DAMON = "/sys/module/damon_reclaim/parameters"


def _block_device(number: int) -> str:
    return "/dev/vd" + chr(96 + number // 26) * (number >= 26) + chr(97 + number % 26)


def _put(path: str, text: object, flags: int = 0) -> Action:
    return "put", path, flags, str(text)


class GuestPlanner:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._parent = "/sys/fs/cgroup" if hardware.is_micro else _SERVICE
        self._top = f"{self._parent}/sandbox"

    def refresh(self) -> list[Action]:
        """For a guest that has stood still, or is one of several with the same memory."""
        random = "/dev-random" if self._hardware.is_micro else "/dev/urandom"
        return [
            ("clock", time.time_ns()),
            ("open", Fd.SCRATCH, CWD, random, os.O_RDONLY | os.O_NONBLOCK),
            ("reseed", Fd.SCRATCH, os.urandom(32).hex()),
            ("hush", 0),
        ]

    def hush(self) -> list[Action]:
        return [("hush", 1)]

    def reconnect(self) -> list[Action]:
        """It undoes what an earlier daemon may have left half done."""
        return [*self.hold_disks(False), ("connect", _SOCKET)]

    def hold_disks(self, held: bool) -> list[Action]:
        freeze: list[Action] = [_put(f"{self._top}/cgroup.freeze", int(held))]
        freeze += [("await", f"{self._top}/cgroup.events", "frozen 1")] * held
        mounts = ("/disk", "/data")[: self._hardware.disks] if self._hardware.is_micro else ("/",)
        disks: list[Action] = [("still-disk", path, int(held)) for path in mounts]
        return freeze + disks if held else disks + freeze

    def changes(self) -> list[Action]:
        return [("changes", "/root", "/disk/upper", "/disk/work/index")]

    def count(self) -> list[Action]:
        """Its output is the processes, the disk's bytes, and the threads."""
        work = f"{self._top}/work"
        return [("count", work, "/disk"), ("tell", f"{work}/pids.current")]

    def drop_caches(self) -> list[Action]:
        """Its output starts as /proc/meminfo does."""
        knobs = (_put(f"/proc/sys/vm/{name}", 1) for name in ("drop_caches", "compact_memory"))
        return [*knobs, ("tell", "/proc/meminfo")]

    def rename(self, hostname: str) -> list[Action]:
        folder = "/run/dsec" if self._hardware.is_micro else "/etc"
        hosts = container_plan.etc_files(hostname)["hosts"].splitlines(keepends=True)[-1]
        return [
            ("hostname", hostname),
            _put(f"{folder}/hostname", f"{hostname}\n", _REPLACE),
            _put(f"{folder}/hosts", hosts, os.O_CREAT | os.O_APPEND),
        ]

    def reclaim(self, after_s: float | None) -> list[Action]:
        """DAMON gives up the cached files that go unused for that long, where the kernel has it."""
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
        """Starts aether. In a microVM the last layer is the kernel's."""
        is_micro = self._hardware.is_micro
        program = "/aether" if is_micro else f"{AGENT_FOLDER}/dsec-aether"
        named = [("listen", Fd.LISTENER), ("commands", Fd.COMMANDS_CGROUP)]
        settings = [("guest", 1), ("slowness", 1 if self._hardware.uses_kvm else 5), *named]
        work = f"{self._top}/work"
        return [
            *(self._mount_all() if is_micro else self._step_aside(spec)),
            ("write", CWD, f"{self._parent}/cgroup.subtree_control", _CONTROLLERS),
            ("mkdir", CWD, self._top, 0o755),
            *cgroups.unified_actions(self._top, spec.limits, 0),
            _put(f"{work}/memory.swap.max", 0),
            _put("/proc/sys/vm/overcommit_memory", 1),  # so a hog is killed, as in a container
            ("mkdir", CWD, "/run/dsec", 0o700),
            ("listen", Fd.LISTENER, _SOCKET),
            ("open", Fd.SECOND, CWD, program, os.O_PATH),
            *(self._furnish(spec) if is_micro else self.rename(spec.hostname)),
            *(self._fork_into_namespaces() if is_micro else [("fork", Fd.BIRTH_CGROUP, 0)]),
            ("setsid",),
            *(self._enter_root(spec, data_path) if is_micro else ()),
            *(("inherit", slot) for _, slot in named),
            ("exec", Fd.SECOND, " ".join(["aether", *(f"{n}={v}" for n, v in settings)])),
        ]

    def _step_aside(self, spec: Spec) -> list[Action]:
        """A cgroup that has processes cannot hand its controllers on."""
        return [
            ("mkdir", CWD, f"{_SERVICE}/relay", 0o755),
            ("write", CWD, f"{_SERVICE}/relay/cgroup.procs", 0),
            ("mount", "tmpfs", "/dev/shm", lib.MS_REMOUNT, f"size={spec.limits.shm_bytes}"),
            _put("/proc/sys/net/ipv4/ip_unprivileged_port_start", 0),
        ]

    def _mount_all(self) -> list[Action]:
        hardware, count = self._hardware, len(self._hardware.layer_sizes)
        steps: list[Action] = [("write", CWD, "/sys/bus/pci/rescan", 1)]
        if hardware.pmem_bytes:
            devices, options = [f"/dev/pmem0p{n + 1}" for n in range(count)], "dax=always"
            steps += [
                ("await", "/dev/pmem0", ""),
                # The probe ends with a scan that would drop these partitions.
                ("await", "/sys/bus/nd/devices/ndbus0/wait_probe", "1"),
                ("open", Fd.SCRATCH, CWD, "/dev/pmem0", os.O_RDONLY),
                *(("partition", Fd.SCRATCH, n + 1, *p) for n, p in enumerate(hardware.pmem_places)),
            ]
        else:
            devices, options = [_block_device(hardware.disks + n) for n in range(count)], ""
        places = [*(f"/l{n}" for n in range(count - 1)), KERNEL_MOUNT]
        for device, place in zip(devices, places, strict=True):
            steps += [
                ("mkdir", CWD, place, 0o755),
                ("mount-device", device, "erofs", place, lib.MS_RDONLY, options),
            ]
        for number, place in enumerate(("/disk", "/data")[: hardware.disks]):
            steps.append(("mount-device", _block_device(number), "ext4", place, 0, _DISK_OPTIONS))
        # With xino, a file is on the same device as its folder, and keeps its inode number.
        overlay = (
            f"lowerdir={':'.join(reversed(places[:-1]))},upperdir=/disk/upper,workdir=/disk/work,"
            "redirect_dir=on,index=on,metacopy=off,xino=on"
        )
        return [
            *steps,
            ("open", Fd.FOLDER, CWD, "/disk", _FOLDER),
            *(("default", Fd.FOLDER, name, stat.S_IFDIR | 0o755) for name in ("upper", "work")),
            ("mount", "overlay", "/root", 0, overlay),
            ("mount", "cgroup2", "/sys/fs/cgroup", _INERT, ""),
            ("mount", "tmpfs", "/run", 0, "mode=755"),
        ]

    def _furnish(self, spec: Spec) -> list[Action]:
        files = container_plan.etc_files(spec.hostname)
        return [
            *container_plan.mount_points(),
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
        steps: list[Action] = [
            *(("rlimit", *each) for each in container_plan.GUEST_RLIMITS),
            ("mount", "devtmpfs", "/root/dev", lib.MS_NOSUID, ""),
            ("chdir", CWD, "/root/dev"),
            *container_plan.dev_entries(skip="ptmx"),
            *container_plan.dev_mounts(spec, 0),
            ("mount", "proc", "/root/proc", _INERT, ""),
            ("mount", "sysfs", "/root/sys", _INERT, ""),
            ("bind", f"{self._top}/work", "/root/sys/fs/cgroup"),
            ("open", Fd.ROOT, CWD, "/root", _FOLDER),  # in its own mount namespace
            ("open-inside", Fd.FOLDER, Fd.ROOT, "etc"),
        ]
        for name in container_plan.etc_files(spec.hostname):
            steps += [
                ("ensure", Fd.FOLDER, name, stat.S_IFREG | 0o644),
                ("tree", Fd.SCRATCH, f"/run/dsec/{name}"),
                ("attach", Fd.SCRATCH, Fd.FOLDER, name),
            ]
        steps.append(("switch-root", "/root"))
        if self._hardware.disks > 1:
            path = PurePosixPath(data_path)
            for way in (*reversed(path.parents[:-1]), path):
                steps += [
                    ("open", Fd.FOLDER, CWD, str(way.parent), _FOLDER),
                    ("default", Fd.FOLDER, way.name, stat.S_IFDIR | 0o755),
                ]
            steps.append(("mount-device", _block_device(1), "ext4", data_path, 0, _DISK_OPTIONS))
        return steps
