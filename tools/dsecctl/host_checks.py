"""The checks of `dsecctl doctor`.

They try each feature that a node needs from its host, and then start one sandbox, which uses all of
them together. Each probe returns a line that says what works, or raises an error.
"""

import os
import shutil
import stat
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dsec.dsecd import _native
from dsec.dsecd._native import ffi, lib
from dsec.dsecd.config import node_config
from dsec.dsecd.host import leftovers
from dsec.dsecd.host.trial import EROFS_REMEDY
from dsec.isolation import cgroup_host, core_dumps, pressure, seccomp
from dsec.isolation.network import firewall
from dsec.isolation.vm import host_support, qemu
from dsec.lazyfs.building.erofs import Inode
from dsec.lazyfs.erofs_mount import mount_tree
from dsec.lazyfs.server_client import check_lazy_loading
from dsec.memory.kernel_cost import KernelCost
from dsec.tools.dsecctl import shared_pools
from dsec.tools.dsecctl.installation import NEEDRESTART_FILE
from libdsec import DSecContainerRunArgs, DSecError, Unsupported
from libdsec.sync import DSecClient

_PROGRAMS = {
    "skopeo": "to import from registries and image archives",
    "mmdebstrap": "for `dsecctl image bootstrap`",
    "crun": "for `dsecctl bench`",
}


@dataclass(frozen=True)
class Finding:
    """The result of one check, and what to do about it if it is not "ok"."""

    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    remedy: str | None = None


def _in_child(probe: Callable[[], str]) -> tuple[bool, str]:
    """Run a probe in a process of its own, so that its namespaces and mounts end with it.

    Return whether it succeeded, and its text or its error.
    """
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        code = 1
        detail = "the probe crashed"
        try:
            detail = probe()
            code = 0
        except Exception as error:
            detail = str(error)
        finally:
            os.write(writer, detail.encode(errors="replace"))
            os._exit(code)
    os.close(writer)
    with open(reader) as answer:
        detail = answer.read()
    return os.waitpid(pid, 0)[1] == 0, detail


def _namespaces() -> str:
    names = ("NS", "PID", "NET", "IPC", "UTS", "CGROUP", "USER")
    for name in names:
        if lib.unshare(getattr(lib, f"CLONE_NEW{name}")) < 0:
            raise Unsupported(f"CLONE_NEW{name}: {os.strerror(ffi.errno)}")
    return "all seven can be made"


def _cgroups() -> str:
    own = cgroup_host.find_own_cgroups()
    for directory in own.directories.values():
        probe = directory / f"probe-{os.getpid()}"
        probe.mkdir()
        probe.rmdir()
    return f"controllers on v{own.version}"


def _seccomp() -> str:
    size = os.fstat(seccomp.compile_filter(os.urandom(seccomp.KEY_SIZE), seccomp.Variant())).st_size
    return f"the filter compiles to {(size - seccomp.KEY_SIZE) // 8} instructions"


def _erofs(scratch: Path) -> str:
    (scratch / "layer").mkdir()
    _native.enter_private_mount_namespace()
    mount_tree(Inode(stat.S_IFDIR | 0o755, entries={}), scratch / "layer")
    return "a layer can be mounted"


def _overlay(scratch: Path) -> str:
    directories = [scratch / name for name in ("lower", "upper", "work", "merged")]
    for directory in directories:
        directory.mkdir()
    (scratch / "lower/directory").mkdir()
    _native.enter_private_mount_namespace()
    os.chdir(scratch)
    options = b"lowerdir=lower,upperdir=upper,workdir=work,redirect_dir=on,index=on,volatile"
    if lib.mount(b"overlay", b"merged", b"overlay", 0, options) < 0:
        raise OSError(ffi.errno, os.strerror(ffi.errno))
    os.rename("merged/directory", "merged/renamed")
    return f"works in {scratch.parent}, which has {shutil.disk_usage(scratch).free >> 30} GiB free"


def _sandbox(scratch: Path) -> str:
    with tarfile.open(scratch / "empty.tar", "w"):
        pass
    (scratch / "defaults.toml").touch()  # so that the node's own store and cache are left alone
    with DSecClient.embedded(
        config=scratch / "defaults.toml", state_dir=scratch / "state"
    ) as client:
        client.import_image(scratch / "empty.tar", "empty")
        with client.run_container(DSecContainerRunArgs("empty", cpu_cores_limit=1)) as sandbox:
            sandbox.write_file("/probe", b"kept")
            # The image has no program, so a command gets as far as not being found.
            if sandbox.read_file("/probe") != b"kept" or sandbox.exec(["none"]).exit_code != 127:
                raise Unsupported("a sandbox started, but gave wrong answers")
    return "one started, with id-mapped layers and all limits"


def _vms() -> Finding:
    try:
        qemu.find_program("qemu-img")
        host_support.try_qemu()
    except Unsupported as error:
        return Finding("VMs", "warning", "it can run only containers", str(error))
    if qemu.has_kvm():
        return Finding("VMs", "ok", "QEMU starts with KVM")
    remedy = "use a host with hardware virtualisation, and load its kvm module"
    return Finding("VMs", "warning", "QEMU starts, but they are emulated, and slow", remedy)


def _pressure() -> str:
    pressure.check_available()
    return "the kernel counts how long work waits"


def _shared_pools(sandboxes: int) -> Finding:
    """Report the host-wide pools that the node's largest number of sandboxes would exhaust."""
    short = shared_pools.too_small(shared_pools.sizes(), sandboxes)
    if not short:
        return Finding("shared pools", "ok", f"they suffice for {sandboxes} sandboxes")
    settings = " ".join(f"{name}={size}" for name, size in short.items())
    detail = f"{sandboxes} sandboxes could run out of {', '.join(short)}"
    return Finding("shared pools", "warning", detail, f"run `sysctl {settings}`")


def _leftovers() -> Iterator[Finding]:
    """Undo what killed daemons, tests and benchmarks have left on the host, and report it."""
    found = leftovers.undo_abandoned()
    if not found:
        yield Finding("leftovers", "ok", "no killed daemon, test or benchmark has left any")
    for description, error in found:
        if error:
            remedy = "remove the cause, and run this again"
            yield Finding("leftovers", "warning", f"cannot undo {description}: {error}", remedy)
        else:
            yield Finding("leftovers", "ok", f"cleared {description}")


def _core_dumps() -> Finding:
    if not core_dumps.go_to_a_socket():
        return Finding("core dumps", "ok", "a crash in a sandbox starts no handler on the host")
    detail = "kernel.core_pattern is a socket, which gets the memory of sandboxes that crash"
    return Finding("core dumps", "warning", detail, "set kernel.core_pattern to a pipe or a file")


def _needrestart() -> Finding:
    if not NEEDRESTART_FILE.parents[1].joinpath("needrestart.conf").exists():
        return Finding("needrestart", "ok", "the host does not have it")
    if NEEDRESTART_FILE.exists():
        return Finding("needrestart", "ok", "it leaves the sandboxes' unit alone")
    detail = "after an upgrade of libc, it may restart the sandboxes' unit, which ends them all"
    return Finding("needrestart", "warning", detail, "run `dsecctl install`")


def check_host(state_dir: Path | None) -> Iterator[Finding]:
    """Yield the result of each check as it is made. `state_dir` defaults to the configured one."""
    try:
        config = node_config.load(None)
        state_dir = state_dir or config.state_dir
        yield Finding("configuration", "ok", f"the state directory is {state_dir}")
    except DSecError as error:
        yield Finding("configuration", "failed", str(error), "correct the file")
        return
    for program, use in _PROGRAMS.items():
        if path := shutil.which(program):
            yield Finding(program, "ok", path)
        else:
            yield Finding(program, "warning", f"missing; needed {use}", f"install `{program}`")
    try:
        check_lazy_loading()
        yield Finding("lazy loading", "ok", "it has FUSE, loop devices and the `node` extra")
    except Unsupported as error:
        yield Finding("lazy loading", "warning", "a shared store needs it", str(error))
    try:
        firewall.load_library()
        yield Finding("network rules", "ok", "it has libnftables")
    except Unsupported as error:
        yield Finding("network rules", "warning", "sandboxes can have only loopback", str(error))
    yield _vms()
    yield _core_dumps()
    yield _needrestart()
    cost = KernelCost.on_this_host()
    sandboxes = cost.most_sandboxes(config.max_sandboxes)
    detail = f"it suffices for {sandboxes} sandboxes, at {cost.of(sandboxes, sandboxes) >> 20} MiB"
    yield Finding("kernel memory", "ok", detail)
    yield _shared_pools(sandboxes)
    if os.geteuid() != 0:
        yield Finding("root", "failed", "a node and these checks need root", "run it with sudo")
        return
    yield from _leftovers()
    yield from _probe_kernel(state_dir)


def _probe_kernel(state_dir: Path) -> Iterator[Finding]:
    """Run the probes that need root, in a scratch directory on the file system of `state_dir`."""
    parent = next(path for path in (state_dir, *state_dir.absolute().parents) if path.is_dir())
    scratch = Path(tempfile.mkdtemp(prefix="dsec-doctor-", dir=parent))
    probes: dict[str, tuple[Callable[[], str], str]] = {
        "namespaces": (
            _namespaces,
            "raise the user.max_*_namespaces sysctls; in a container, run it privileged",
        ),
        "cgroups": (_cgroups, "mount /sys/fs/cgroup writable; in a container, run it privileged"),
        "pressure": (_pressure, "boot with psi=1, on a kernel that was built with CONFIG_PSI"),
        "seccomp": (_seccomp, "install `libseccomp2` (Debian, Ubuntu) or `libseccomp`"),
        "erofs": (lambda: _erofs(scratch), EROFS_REMEDY),
        "overlay": (
            lambda: _overlay(scratch),
            "run `modprobe overlay`, and put state_dir on ext4, XFS or Btrfs, not on an overlay",
        ),
        "sandbox": (lambda: _sandbox(scratch), "id-mapped layers need Linux 5.19 or later"),
    }
    try:
        any_failed = False
        for name, (probe, remedy) in probes.items():
            if name == "sandbox" and any_failed:
                yield Finding(name, "skipped", "mend the above first")
                continue
            works, detail = _in_child(probe)
            if works:
                yield Finding(name, "ok", detail)
            else:
                any_failed = True
                yield Finding(name, "failed", detail, remedy)
    finally:
        _native.remove_tree(scratch)
