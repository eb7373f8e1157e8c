"""A container's confinement, as one ordered list of the launcher's actions.

Each container is put together in a copy of the mount template, a tiny mount namespace that the
launcher builds once. Copying the daemon's own would cost more with each layer that it has mounted.
"""

import os
import resource
import stat
from pathlib import Path

from dsec.dsecd._native import lib
from dsec.isolation import core_dumps, disk_settings, disks, machine_view, pid_1_view
from dsec.isolation.backend import Guards, Spec, VmmOptions
from dsec.isolation.cgroup_host import CONTROLLERS
from dsec.isolation.cgroups import CgroupTree
from dsec.isolation.id_ranges import IdRange
from dsec.isolation.network.addresses import GATEWAY
from dsec.isolation.plan import CWD, Action, Fd

MAX_LOWER_LAYERS = 128
AETHER_SOCKET = "aether.sock"
DRIVER_DIRECTORY = "/dev/.gpu"
SHIM_PATH = "/shim.so"
_HOSTS_DIRECTORIES = ("usr", "lib", "lib64")
FIRST_HELD = Fd.FIRST_LAYER + len(_HOSTS_DIRECTORIES) + 1
OOM_SCORE = Path("/proc/self/oom_score_adj")

# Docker's default set, less MKNOD and AUDIT_WRITE. They hold only over the sandbox's own ids.
_CAPABILITY_NAMES = (
    *("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SETPCAP"),
    *("SETFCAP", "NET_BIND_SERVICE", "NET_RAW", "SYS_CHROOT"),
)

MASKED_IN_PROC = (
    *("acpi", "asound", "bus", "driver", "fs", "irq", "scsi"),
    *("cmdline", "interrupts", "kcore", "keys", "key-users", "kmsg", "kpagecgroup", "kpagecount"),
    *("kpageflags", "latency_stats", "sched_debug", "sysrq-trigger", "timer_list"),
)
_MASKED_IN_SYS = (
    *("firmware", "hypervisor", "kernel/slab"),
    *("devices/virtual/block", "devices/virtual/dmi", "devices/virtual/powercap"),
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
_DISK_SETTINGS = Fd.THIRD  # only two descriptors come with a container's plan
_MAX_TERMINALS = 256
_MAX_OPEN_FILES = 65536
GUEST_RLIMITS = ((resource.RLIMIT_NOFILE, _MAX_OPEN_FILES, _MAX_OPEN_FILES),)

DIRECTORY = os.O_PATH | os.O_DIRECTORY
INERT = lib.MS_NOSUID | lib.MS_NODEV | lib.MS_NOEXEC
_NAMESPACES = lib.CLONE_NEWNS | lib.CLONE_NEWIPC | lib.CLONE_NEWUTS
READ_ONLY, _NO_SETUID = 1, 2  # MOUNT_ATTR_RDONLY and MOUNT_ATTR_NOSUID
# `_native/common/oom_score.h` says why PID 1 needs this file, and cannot open it itself.
OPEN_OOM_SCORE = ("open", Fd.OOM_SCORE, Fd.HOST_PROC, "self/oom_score_adj", os.O_RDWR)


def capabilities(*names: str) -> int:
    """Return the bit mask of the named capabilities."""
    return sum(1 << getattr(lib, f"CAP_{name}") for name in names)


_COMMAND_CAPABILITIES = capabilities(*_CAPABILITY_NAMES)
# aether also makes cgroup namespaces, looks into processes, and sets their affinity.
_AETHER_CAPABILITIES = _COMMAND_CAPABILITIES | capabilities("SYS_ADMIN", "SYS_PTRACE", "SYS_NICE")


def _hard_limit(kind: int) -> int:
    return resource.getrlimit(kind)[1] % 2**64  # Python gives -1 for none


def _masks(directory: str, names: tuple[str, ...], *, template: str, root: str) -> list[Action]:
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


def dev_mounts(spec: Spec, root_id: int) -> list[Action]:
    """Return the actions that mount /dev's own file systems, in the working directory."""
    terminals = f"newinstance,ptmxmode=666,mode=620,gid={root_id + 5},max={_MAX_TERMINALS}"
    shm = f"mode=1777,size={spec.limits.shm_bytes}"
    return [
        ("mount", "devpts", "pts", lib.MS_NOSUID | lib.MS_NOEXEC, terminals),
        ("mount", "tmpfs", "shm", lib.MS_NOSUID | lib.MS_NODEV, shm),
        ("mount", "mqueue", "mqueue", INERT, ""),
    ]


def mount_template_plan(template: Path, sandboxes: Path, cgroups: CgroupTree) -> list[Action]:
    """Return a launcher's first plan, which builds the mount template and loads the filters.

    After the channel, it comes with descriptors of aether's program, the seccomp filters, the
    launchers' lock and the watch filter.
    """
    directories = ["root", "empty", "sandboxes", "disk", "layers", "cgroups"]
    directories += ["sys", "sys-fs", "sys-fs/cgroup"]
    directories += [f"layers/{index}" for index in range(MAX_LOWER_LAYERS)]
    directories += [f"cgroups/{name}" for name in cgroups.roots]
    directories += [f"sys-fs/cgroup/{name}" for name in CONTROLLERS]
    open_files = min(_hard_limit(resource.RLIMIT_NOFILE), _MAX_OPEN_FILES)
    max_stack = _hard_limit(resource.RLIMIT_STACK)
    core_limit = core_dumps.limit_for_sandboxes()
    reset_oom_score: list[Action] = []
    if int(OOM_SCORE.read_text()) < 0:
        reset_oom_score.append(("write", CWD, str(OOM_SCORE), 0))
    return [
        ("keep", Fd.AETHER, Fd.SECOND),
        ("keep", Fd.LAUNCH_LOCK, Fd.FOURTH),
        ("keep", Fd.WATCH_FILTER, Fd.FIFTH),
        ("rlimit", resource.RLIMIT_NOFILE, open_files, open_files),
        ("rlimit", resource.RLIMIT_STACK, min(8 << 20, max_stack), max_stack),
        ("rlimit", resource.RLIMIT_CORE, core_limit, core_limit),
        # No sandbox may raise its priority, or inherit the daemon's protection from the OOM killer.
        ("rlimit", resource.RLIMIT_RTPRIO, 0, 0),
        ("rlimit", resource.RLIMIT_NICE, 0, 0),
        *reset_oom_score,
        ("open", Fd.HOST_PROC, CWD, "/proc", DIRECTORY),
        ("open", Fd.SCRATCH, Fd.HOST_PROC, "self/ns/mnt", os.O_RDONLY),
        ("unshare", lib.CLONE_NEWNS | lib.CLONE_NEWNET),
        ("loopback",),
        ("private", "/"),
        ("mount", "tmpfs", str(template), lib.MS_NOSUID | lib.MS_NOEXEC, "mode=755"),
        ("chdir", CWD, str(template)),
        *(("mkdir", CWD, directory, 0o755) for directory in directories),
        ("device", CWD, "null", 1, 3),
        # These cover hidden paths. They are the host's, so no capability in a sandbox opens them.
        ("open", Fd.DIRECTORY, CWD, ".", DIRECTORY),
        ("default", Fd.DIRECTORY, "shut", stat.S_IFDIR),
        ("default", Fd.DIRECTORY, "shut-file", stat.S_IFREG),
        *pid_1_view.template_actions(),
        ("bind", str(sandboxes), "sandboxes"),
        *(("bind", str(root), f"cgroups/{name}") for name, root in cgroups.roots.items()),
        # Whatever is later bound from these is read-only from the start.
        *(("restrict", f"cgroups/{name}", READ_ONLY) for name in cgroups.roots),
        ("restrict", ".", READ_ONLY),
        # One /sys serves all, since each further sysfs mount slows every network namespace's end.
        # It shows the launcher's network namespace, which like theirs has only loopback.
        ("mount", "sysfs", "sys", INERT | lib.MS_RDONLY, ""),
        *_masks("/sys", _MASKED_IN_SYS, template=".", root="."),
        ("bind", "sys-fs", "sys/fs"),
        ("pivot", "."),
        ("open", Fd.MOUNT_TEMPLATE, Fd.HOST_PROC, "self/ns/mnt", os.O_RDONLY),
        ("setns", Fd.SCRATCH),
        ("chdir", CWD, str(sandboxes)),
        # Every sandbox inherits these. no_new_privs stays off, so that su and sudo work.
        ("seccomp", Fd.THIRD),
    ]


class ContainerPlanner:
    """Builds the plan of each container. An executor's plan reuses its root and its devices."""

    def __init__(self, cgroups: CgroupTree, *, has_quotas: bool, tied: bool) -> None:
        self._cgroups = cgroups
        self._has_quotas = has_quotas
        self._masks = _masks("/proc", MASKED_IN_PROC, template="", root="/root")
        self._masks_beside_a_gpu = [each for each in self._masks if each[2] != "/root/proc/driver"]
        self._tied = tied
        self._pid_1_view = pid_1_view.actions()

    def plan(self, spec: Spec, ids: IdRange) -> list[Action]:
        """Return a container's plan. After the channel, it comes with the id range's lock."""
        cgroup = f"{spec.qos}/{spec.id}"
        held = [*enumerate(spec.qemu.held, FIRST_HELD)] if spec.qemu else ()
        # These are slow, and do not depend on the mounts, so another CPU can do them meanwhile.
        beside_the_mounts: list[Action] = [
            # A socket of the sandbox's own network would be listed in its /proc/net/unix.
            ("listen", Fd.LISTENER, f"{spec.id}/{AETHER_SOCKET}"),
            ("unshare", lib.CLONE_NEWNET),
            ("open", Fd.NETWORK, Fd.HOST_PROC, "self/ns/net", os.O_RDONLY),
            ("loopback",),
            *self._cgroups.limit_actions(cgroup, spec.limits, ids.root),
            ("open", _DISK_SETTINGS, CWD, f"../{disk_settings.NAME}", os.O_RDONLY),
            *(("open", fd, CWD, path, os.O_RDONLY) for fd, path in held),
        ]
        return [
            # In the launcher.
            *([] if spec.limits.disk_bytes else [("mkdir", CWD, spec.id, 0o700)]),
            *self._cgroups.birth_actions(cgroup),
            ("clone", Fd.BIRTH_CGROUP),
            # In the new PID 1.
            ("in-parallel", len(beside_the_mounts)),
            *beside_the_mounts,
            ("setsid",),
            # The kernel charges inotify watches, pipes and signals to the user who made the user
            # namespace, so each sandbox has a creator of its own.
            ("become", ids.creator),
            ("userns", Fd.USER_NAMESPACE, Fd.HOST_PROC, ids.id_map),
            ("file-owner", ids.root),
            *(self._root_for_qemu(spec.qemu) if spec.qemu else self.root(spec)),
            *self.devices(spec),
            *dev_mounts(spec, ids.root),
            *self._etc(spec),
            *self._guards(spec.guards),
            *self._proc_and_sys(spec),
            *(() if spec.qemu else (*machine_view.actions(spec.limits), *self._pid_1_view)),
            ("hostname", spec.hostname),
            ("wait-parallel",),
            *self._cgroup_views(cgroup),
            ("setns", Fd.NETWORK),
            # The network namespace belongs to the host's root, so capabilities do not open it.
            ("write", Fd.DIRECTORY, "net/ipv4/ip_unprivileged_port_start", 0),
            ("write", Fd.DIRECTORY, "net/ipv4/ping_group_range", f"{ids.root} {ids.root + 65535}"),
            ("pivot", "/root"),
            OPEN_OOM_SCORE,
            # Only now is the host's privilege given up. The other namespaces were made before
            # this action, so no capability in the sandbox has any power over them.
            ("file-owner", ids.creator),
            ("setns", Fd.USER_NAMESPACE),
            ("write", Fd.DIRECTORY, "user/max_user_namespaces", 0),
            ("capabilities", _AETHER_CAPABILITIES, _COMMAND_CAPABILITIES),
            *(("inherit", fd) for fd, _ in held),
            *self._exec_actions(spec),
        ]

    def root(self, spec: Spec) -> list[Action]:
        """Return the actions that enter new namespaces and mount the image's overlay at /root."""
        layers = [(Fd.FIRST_LAYER + index, path) for index, path in enumerate(spec.layers)]
        lower = ":".join(f"/layers/{index}" for index in reversed(range(len(layers))))
        changes = spec.id
        inside = f"/sandboxes/{spec.id}"
        take_disk: list[Action] = []
        attach_disk: list[Action] = []
        if spec.limits.disk_bytes and not self._has_quotas:
            changes = f"{spec.id}/{disks.MOUNT}"
            inside = "/disk"
            take_disk = [("tree", Fd.SCRATCH, changes)]
            attach_disk = [("attach", Fd.SCRATCH, CWD, inside)]
        # With redirect_dir and index, the image's directories can be renamed and its hard links
        # stay linked. With xino, all files have one device, and inode numbers that outlast the
        # kernel's cache. Without volatile, unmounting would sync the host's whole file system.
        options = (
            f"lowerdir={lower},upperdir={inside}/upper,"
            f"workdir={inside}/work,redirect_dir=on,index=on,xino=on,metacopy=off,volatile"
        )
        return [
            ("mkdir", CWD, f"{changes}/upper", 0o755),
            ("mkdir", CWD, f"{changes}/work", 0o700),
            # The layers are in the daemon's mount namespace, so take them before leaving it.
            *(("tree", fd, path) for fd, path in layers),
            *(("idmap", fd, Fd.USER_NAMESPACE) for fd, _ in layers),
            *take_disk,
            *([("tree", Fd.DRIVER, spec.accelerator.driver)] if spec.accelerator else []),
            ("setns", Fd.MOUNT_TEMPLATE),
            ("unshare", _NAMESPACES),
            *attach_disk,
            *(("attach", fd, CWD, f"/layers/{fd - Fd.FIRST_LAYER}") for fd, _ in layers),
            ("mount", "overlay", "/root", lib.MS_NODEV, options),
            *mount_points(),
        ]

    def _root_for_qemu(self, options: VmmOptions) -> list[Action]:
        """Return the actions that build the root of QEMU's jail from the host's own libraries."""
        present = (name for name in _HOSTS_DIRECTORIES if os.path.exists(f"/{name}"))
        sources = {name: f"/{name}" for name in present} | {SHIM_PATH[1:]: options.shim}
        actions: list[Action] = [
            *(("tree", fd, path) for fd, path in enumerate(sources.values(), Fd.FIRST_LAYER)),
            ("setns", Fd.MOUNT_TEMPLATE),
            ("unshare", _NAMESPACES),
            ("mount", "tmpfs", "/root", lib.MS_NOSUID | lib.MS_NODEV, "mode=755,size=1m"),
            *mount_points(),
        ]
        for fd, name in enumerate(sources, Fd.FIRST_LAYER):
            kind = stat.S_IFDIR if name in _HOSTS_DIRECTORIES else stat.S_IFREG
            actions += [
                ("default", Fd.ROOT, name, kind),
                ("attach", fd, Fd.ROOT, name),
                ("restrict", f"/root/{name}", READ_ONLY | _NO_SETUID),
            ]
        return actions

    def devices(self, spec: Spec) -> list[Action]:
        """Return the actions that mount and fill /dev, and leave it as the working directory."""
        size = (1 << 20) + machine_view.cpuinfo_bytes(spec.limits)
        actions: list[Action] = [
            ("mount", "tmpfs", "/root/dev", lib.MS_NOSUID, f"mode=755,size={size},nr_inodes=1k"),
            ("chdir", CWD, "/root/dev"),
            *(("device", CWD, name, 1, minor) for name, minor in _DEVICES.items()),
            ("device", CWD, "tty", 5, 0),
            *dev_entries(),
        ]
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

    def _etc(self, spec: Spec) -> list[Action]:
        """Return the actions that mount hosts, hostname and resolv.conf in /etc.

        As under Docker, these files are mounts, so they are no part of the sandbox's changes.
        """
        actions: list[Action] = [("open-inside", Fd.DIRECTORY, Fd.ROOT, "etc")]
        for name, text in etc_files(spec.hostname).items():
            actions += [
                ("ensure", Fd.DIRECTORY, name, stat.S_IFREG | 0o644),
                ("create", CWD, name, text),
                ("tree", Fd.SCRATCH, name),
                ("attach", Fd.SCRATCH, Fd.DIRECTORY, name),
                ("unlink", name),
            ]
        return actions

    def _guards(self, guards: Guards) -> list[Action]:
        """Return the actions that protect and hide paths, and pin the directories above them.

        The kernel refuses to rename what has a mount on it, wherever in the namespace that mount
        is. So the directories above a guarded path get their mounts in a second view, which /sys
        then covers. In the root itself, those mounts would make each rename into such a directory
        cross devices.
        """
        second_view: list[Action] = [
            ("tree", Fd.SCRATCH, "/root"),
            ("attach", Fd.SCRATCH, Fd.ROOT, "sys"),
        ]
        return [
            *(second_view if guards.pinned else ()),
            *(("cover", Fd.SCRATCH, path, "/empty", "/null") for path in guards.pinned),
            *(("protect", Fd.ROOT, path) for path in guards.protected),
            *(("cover", Fd.ROOT, path, "/shut", "/shut-file") for path in guards.hidden),
        ]

    def _proc_and_sys(self, spec: Spec) -> list[Action]:
        return [
            ("mount", "proc", "/root/proc", INERT, ""),
            # This is opened before it is made read-only, so that the plan can still write settings.
            ("open", Fd.DIRECTORY, CWD, "/root/proc/sys", DIRECTORY),
            ("bind", "/root/proc/sys", "/root/proc/sys"),
            ("restrict", "/root/proc/sys", READ_ONLY),
            *(self._masks_beside_a_gpu if spec.accelerator else self._masks),
            ("bind", "/sys", "/root/sys"),
        ]

    def _cgroup_views(self, cgroup: str) -> list[Action]:
        """Return the actions that show the limits by which runtimes like Java's size themselves."""
        return [
            ("bind", f"/cgroups/{path}", f"/root/sys/fs/cgroup/{name}")
            for name, path in self._cgroups.views(cgroup).items()
        ]

    def _exec_actions(self, spec: Spec) -> list[Action]:
        named = [("listen", Fd.LISTENER), ("refusals", Fd.SCRATCH), ("score", Fd.OOM_SCORE)]
        named += self._cgroups.inherited()
        sharing = 0  # an `enum sharing`, as in `_native/aether/child.h`
        if spec.ksm:
            sharing = 2 if spec.fixed_layout else 1
        settings = [("tied", int(self._tied)), ("sharing", sharing)]
        if not spec.qemu:
            # QEMU's jail gets no disk hold, since a daemon could not take over a frozen QEMU.
            named.append(("disk", _DISK_SETTINGS))
            named.append(("meminfo", Fd.MEMINFO))
            settings.append(("cpus", machine_view.visible_cpus(spec.limits)))
            settings.append(("memory-mb", spec.limits.memory_bytes >> 20))
        arguments = [*settings, *named]
        return [
            ("watch-calls", Fd.SCRATCH, Fd.WATCH_FILTER),
            ("inherit", Fd.SECOND),  # the id range's lock
            *(("inherit", fd) for _, fd in named),
            ("exec", Fd.AETHER, " ".join(["aether", *(f"{n}={v:d}" for n, v in arguments)])),
        ]
