"""A container's confinement, as one ordered list of the launcher's actions.

Each container is put together in a copy of the mount template, a tiny mount namespace that the
launcher builds once. Copying the daemon's own would cost more with each layer that it has mounted.

The plan has two parts. The first depends on no argument of a create, and gives a *blank*: a PID 1
with its namespaces and cgroups, and with /dev, /proc and /sys beside where its root is to be. The
second adds the limits and the image. A blank can be made ahead of time, and wait for the rest.
"""

import enum
import mmap
import os
import stat
from collections.abc import Sequence

from dsec.dsecd._native import lib
from dsec.isolation import disk_settings, disks, machine_view, pid_1_view
from dsec.isolation.backend import VOLUME_FILES, Guards, Mount, Spec, VmmOptions
from dsec.isolation.cgroups import CgroupTree
from dsec.isolation.id_ranges import IdRange
from dsec.isolation.plan import CWD, Action, Fd
from dsec.isolation.plan_parts import (
    DIRECTORY,
    ENTER_NEW_NAMESPACES,
    INERT,
    MASKED_IN_PROC,
    NO_DEVICES,
    NO_SETUID,
    OPEN_OOM_SCORE,
    READ_ONLY,
    capabilities,
    change_directories,
    etc_files,
    extra_devices,
    masks,
    mount_points,
    terminals_and_queues,
    usual_devices,
)

AETHER_SOCKET = "aether.sock"
SHIM_PATH = "/shim.so"
_HOSTS_DIRECTORIES = ("usr", "lib", "lib64")
FIRST_HELD = Fd.FIRST_LAYER + len(_HOSTS_DIRECTORIES) + 1

# Docker's default set, less MKNOD and AUDIT_WRITE. They hold only over the sandbox's own ids.
_CAPABILITY_NAMES = (
    *("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SETPCAP"),
    *("SETFCAP", "NET_BIND_SERVICE", "NET_RAW", "SYS_CHROOT"),
)

# At most three descriptors come with a container's plan, and the numbers after those are free.
_GIVEN_NETWORK = Fd.THIRD
_DISK_SETTINGS, _OWN_DISK, _KERNEL_SETTINGS = Fd.FOURTH, Fd.FIFTH, Fd.SIXTH
_MEMORY_FILES = "/memory"
"""One tmpfs holds both /dev and /dev/shm, since each file system costs the whole host memory."""
NAMED_LATER = ("hosts", "hostname")
"""A container that is made ahead has these files of /etc in /dev too, each after a dot."""


class Start(enum.Enum):
    """What a container's plan starts from."""

    NOTHING = enum.auto()
    NETWORK = enum.auto()
    """A network namespace, which comes with the plan."""
    BLANK = enum.auto()


_COMMAND_CAPABILITIES = capabilities(*_CAPABILITY_NAMES)
# aether also makes cgroup namespaces, looks into processes, and sets their affinity.
_AETHER_CAPABILITIES = _COMMAND_CAPABILITIES | capabilities("SYS_ADMIN", "SYS_PTRACE", "SYS_NICE")


def _held(spec: Spec) -> list[tuple[int, str]]:
    """Return the files that QEMU's jail holds open, each with its descriptor."""
    return [*enumerate(spec.qemu.held, FIRST_HELD)] if spec.qemu else []


def _all_groups(ids: IdRange) -> str:
    return f"{ids.root} {ids.root + 65535}"


def _jail_sources(options: VmmOptions) -> dict[str, str]:
    """Return the host's paths that make up the root of QEMU's jail, by their names there."""
    present = (name for name in _HOSTS_DIRECTORIES if os.path.exists(f"/{name}"))
    return {name: f"/{name}" for name in present} | {SHIM_PATH[1:]: options.shim}


def _tree_of(mount: Mount, fd: int, ids: IdRange) -> list[Action]:
    """Return the actions that leave a mount, still detached, in a descriptor."""
    if mount.kind == "own":
        return [("subtree", fd, Fd.ROOT, mount.target)]
    if mount.kind == "volume":
        files = f"/sandboxes/{mount.volume}/{VOLUME_FILES}"
        return [("tree", fd, files), ("idmap", fd, Fd.USER_NAMESPACE)]
    uid, gid = (ids.root + each for each in mount.owner)
    options = f"size={mount.size_bytes},mode={mount.mode:o},uid={uid},gid={gid}"
    flags = lib.MS_NOSUID | (lib.MS_NOEXEC if mount.is_noexec else 0)
    return [("mount", "tmpfs", _MEMORY_FILES, flags, options), ("tree", fd, _MEMORY_FILES)]


def _mounts(mounts: Sequence[Mount], ids: IdRange) -> list[Action]:
    """Return the actions that add mounts to the root, whose layers' descriptors are free by now.

    All the trees are taken before the first is attached, since that may cover another's source.
    None is made read-only before the last is attached, whose mount point may have to be made in it.
    """
    numbered = [*enumerate(mounts, Fd.FIRST_LAYER)]
    actions = [action for fd, each in numbered for action in _tree_of(each, fd, ids)]
    actions += (("graft", fd, Fd.ROOT, each.target) for fd, each in numbered)
    for fd, each in numbered:
        actions.append(("restrict-tree", fd, NO_DEVICES | (READ_ONLY if each.is_read_only else 0)))
    return actions


class ContainerPlanner:
    """Builds the plan of each container. An executor's plan reuses the parts for its root.

    A plan comes with its channel, the lock on its id range, and perhaps a network namespace.
    """

    def __init__(self, cgroups: CgroupTree, *, has_quotas: bool, tied: bool) -> None:
        self._cgroups = cgroups
        self._has_quotas = has_quotas
        self._masks = masks("/proc", MASKED_IN_PROC, template="", root="")
        self._masks_beside_a_gpu = [each for each in self._masks if each[2] != "/proc/driver"]
        self._tied = tied
        self._pid_1_view = pid_1_view.actions()

    @staticmethod
    def fits_a_blank(spec: Spec) -> bool:
        """Return whether a container can be made from a blank of its class."""
        return not (spec.qemu or spec.accelerator or spec.limits.disk_bytes)

    def plan_blank(self, spec: Spec, ids: IdRange, start: Start) -> list[Action]:
        """Return the plan of a blank, which then waits. Only the id and the class matter."""
        return [
            *self._begin(spec, ids, start),
            *self._enter(spec, ids, start),
            ("open", Fd.OWN_MOUNTS, Fd.HOST_PROC, "self/ns/mnt", os.O_RDONLY),
            ("resume",),
        ]

    def plan(self, spec: Spec, ids: IdRange, start: Start) -> list[Action]:
        """Return a container's plan, or what is left of it if it starts from a blank."""
        on_the_host = [
            *self._cgroups.limit_actions(f"{spec.qos}/{spec.id}", spec.limits),
            *(self._take_libraries(spec.qemu) if spec.qemu else self.take_layers(spec)),
        ]
        if start is Start.BLANK:
            first = [("setns", Fd.HOST_MOUNTS), *on_the_host, ("setns", Fd.OWN_MOUNTS)]
        else:
            first = [*self._begin(spec, ids, start), *on_the_host, *self._enter(spec, ids, start)]
        return [*first, *self._finish(spec, ids)]

    def _begin(self, spec: Spec, ids: IdRange, start: Start) -> list[Action]:
        """Return the actions up to where PID 1 has its cgroups, its network and its ids."""
        cgroup = f"{spec.qos}/{spec.id}"
        new_network: list[Action] = [("unshare", lib.CLONE_NEWNET), ("loopback",)]
        return [
            # In the launcher.
            *([] if spec.limits.disk_bytes else [("mkdir", CWD, spec.id, 0o700)]),
            *self._cgroups.birth_actions(cgroup),
            ("clone", Fd.BIRTH_CGROUP),
            # In the new PID 1. A socket of its own network would be listed in its /proc/net/unix.
            ("listen", Fd.LISTENER, f"{spec.id}/{AETHER_SOCKET}"),
            *([("setns", _GIVEN_NETWORK)] if start is Start.NETWORK else new_network),
            *self._cgroups.command_actions(cgroup, ids.root),
            ("open", _DISK_SETTINGS, CWD, f"../{disk_settings.NAME}", os.O_RDONLY),
            *(("open", fd, CWD, path, os.O_RDONLY) for fd, path in _held(spec)),
            ("setsid",),
            # The kernel charges inotify watches, pipes and signals to the user who made the user
            # namespace, so each sandbox has a creator of its own.
            ("become", ids.creator),
            ("userns", Fd.USER_NAMESPACE, Fd.HOST_PROC, ids.id_map),
            ("file-owner", ids.root),
            *(() if spec.qemu else change_directories(self._changes(spec))),
        ]

    def _enter(self, spec: Spec, ids: IdRange, start: Start) -> list[Action]:
        """Return the actions that leave the daemon's mounts, and set up /dev, /proc and /sys."""
        views = self._cgroups.views(f"{spec.qos}/{spec.id}")
        return [
            *ENTER_NEW_NAMESPACES,
            ("mount", "tmpfs", _MEMORY_FILES, lib.MS_NOSUID, "mode=755,size=1m"),
            ("mkdir", CWD, f"{_MEMORY_FILES}/dev", 0o755),
            ("mkdir", CWD, f"{_MEMORY_FILES}/shm", 0o1777),
            ("bind", f"{_MEMORY_FILES}/dev", "/dev"),
            ("chdir", CWD, "/dev"),
            *usual_devices(),
            *terminals_and_queues(ids.root),
            ("bind", f"{_MEMORY_FILES}/shm", "shm"),
            ("restrict", "shm", NO_DEVICES),
            ("mount", "proc", "/proc", INERT, ""),
            # This is opened before it is made read-only, so that the plan can still write settings.
            ("open", _KERNEL_SETTINGS, CWD, "/proc/sys", DIRECTORY),
            ("bind", "/proc/sys", "/proc/sys"),
            ("restrict", "/proc/sys", READ_ONLY),
            *(self._masks_beside_a_gpu if spec.accelerator else self._masks),
            *(() if spec.qemu else self._pid_1_view),
            # The network namespace belongs to the host's root, so capabilities do not open it.
            *(
                [("write", _KERNEL_SETTINGS, "net/ipv4/ip_unprivileged_port_start", 0)]
                if start is Start.NOTHING
                else []
            ),
            ("write", _KERNEL_SETTINGS, "net/ipv4/ping_group_range", _all_groups(ids)),
            # Runtimes such as Java's size themselves by these.
            *(("bind", f"/cgroups/{path}", f"/sys/fs/cgroup/{at}") for at, path in views.items()),
        ]

    def _finish(self, spec: Spec, ids: IdRange) -> list[Action]:
        """Return the actions that put the root together, give up privileges, and start aether."""
        size = spec.limits.shm_bytes
        if size:  # What /dev holds takes nothing from /dev/shm.
            pages = len(etc_files("")) + machine_view.pages(spec.limits)
            size += pages * mmap.PAGESIZE
        return [
            *(self._mount_libraries(spec.qemu) if spec.qemu else self.mount_root(spec)),
            ("mount", "tmpfs", _MEMORY_FILES, lib.MS_REMOUNT | lib.MS_NOSUID, f"size={size}"),
            ("move", "/dev", "/root/dev"),
            ("chdir", CWD, "/root/dev"),
            *extra_devices(spec),
            *self._etc(spec),
            *self._guards(spec.guards),
            *_mounts(spec.mounts, ids),
            ("move", "/proc", "/root/proc"),
            ("move", "/sys", "/root/sys"),
            *(() if spec.qemu else machine_view.actions(spec.limits)),
            ("hostname", spec.hostname),
            ("pivot", "/root"),
            OPEN_OOM_SCORE,
            # Only now is the host's privilege given up. The other namespaces were made before
            # this action, so no capability in the sandbox has any power over them.
            ("file-owner", ids.creator),
            ("setns", Fd.USER_NAMESPACE),
            ("write", _KERNEL_SETTINGS, "user/max_user_namespaces", 0),
            ("capabilities", _AETHER_CAPABILITIES, _COMMAND_CAPABILITIES),
            *(("inherit", fd) for fd, _ in _held(spec)),
            *self._exec_actions(spec),
        ]

    def _has_own_disk(self, spec: Spec) -> bool:
        return bool(spec.limits.disk_bytes) and not self._has_quotas

    def _changes(self, spec: Spec) -> str:
        """Return the directory for its changes, relative to that of all containers."""
        return f"{spec.id}/{disks.MOUNT}" if self._has_own_disk(spec) else spec.id

    def take_layers(self, spec: Spec) -> list[Action]:
        """Return the actions that take what its root needs from the daemon's mount namespace."""
        layers = [*enumerate(spec.layers, Fd.FIRST_LAYER)]
        return [
            *(("tree", fd, path) for fd, path in layers),
            *(("idmap", fd, Fd.USER_NAMESPACE) for fd, _ in layers),
            *([("tree", _OWN_DISK, self._changes(spec))] if self._has_own_disk(spec) else []),
            *([("tree", Fd.DRIVER, spec.accelerator.driver)] if spec.accelerator else []),
        ]

    def mount_root(self, spec: Spec) -> list[Action]:
        """Return the actions that then mount the image's overlay at /root."""
        numbers = range(len(spec.layers))
        lower = ":".join(f"/layers/{index}" for index in reversed(numbers))
        inside = "/disk" if self._has_own_disk(spec) else f"/sandboxes/{spec.id}"
        # With redirect_dir and index, the image's directories can be renamed and its hard links
        # stay linked. With xino, all files have one device, and inode numbers that outlast the
        # kernel's cache. Without volatile, unmounting would sync the host's whole file system.
        options = (
            f"lowerdir={lower},upperdir={inside}/upper,"
            f"workdir={inside}/work,redirect_dir=on,index=on,xino=on,metacopy=off,volatile"
        )
        return [
            *([("attach", _OWN_DISK, CWD, inside)] if self._has_own_disk(spec) else []),
            *(("attach", Fd.FIRST_LAYER + index, CWD, f"/layers/{index}") for index in numbers),
            ("mount", "overlay", "/root", lib.MS_NODEV, options),
            *mount_points(),
        ]

    def _take_libraries(self, options: VmmOptions) -> list[Action]:
        sources = _jail_sources(options).values()
        return [("tree", fd, path) for fd, path in enumerate(sources, Fd.FIRST_LAYER)]

    def _mount_libraries(self, options: VmmOptions) -> list[Action]:
        """Return the actions that build the root of QEMU's jail from the host's own libraries."""
        actions: list[Action] = [
            ("mount", "tmpfs", "/root", lib.MS_NOSUID | lib.MS_NODEV, "mode=755,size=1m"),
            *mount_points(),
        ]
        for fd, name in enumerate(_jail_sources(options), Fd.FIRST_LAYER):
            kind = stat.S_IFDIR if name in _HOSTS_DIRECTORIES else stat.S_IFREG
            actions += [
                ("default", Fd.ROOT, name, kind),
                ("attach", fd, Fd.ROOT, name),
                ("restrict", f"/root/{name}", READ_ONLY | NO_SETUID),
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
                ("create", CWD, f".{name}", text),
                ("tree", Fd.SCRATCH, f".{name}"),
                ("attach", Fd.SCRATCH, Fd.DIRECTORY, name),
            ]
            if not (spec.is_made_ahead and name in NAMED_LATER):
                actions.append(("unlink", f".{name}"))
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

    def _exec_actions(self, spec: Spec) -> list[Action]:
        named = [("listen", Fd.LISTENER), ("refusals", Fd.SCRATCH), ("score", Fd.OOM_SCORE)]
        named += self._cgroups.inherited()
        sharing = 0  # an `enum sharing`, as in `_native/aether/child.h`
        if spec.ksm:
            sharing = 2 if spec.fixed_layout else 1
        tie = 0  # an `enum tie`, as in `_native/aether/channel.h`
        if self._tied or spec.is_made_ahead:
            tie = 1 if self._tied else 2
        settings = [("tied", tie), ("sharing", sharing)]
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
