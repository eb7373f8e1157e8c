"""The paths of the C programs and libraries, and the bindings to libc and to our own C."""

import contextlib
import errno
import fcntl
import os
import stat
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

from dsec.dsecd._native import _bindings  # type: ignore[attr-defined]

ffi: Any = _bindings.ffi
lib: Any = _bindings.lib

LAUNCHER = Path(__file__).with_name("dsec-launcher")
AETHER = Path(__file__).with_name("dsec-aether")
EXECUTOR = Path(__file__).with_name("dsec-executor")
FORKS = Path(__file__).with_name("dsec-forks.so")
GUEST = Path(__file__).with_name("dsec-guest")
SHIM = Path(__file__).with_name("dsec-shim.so")

_loop_devices_lock = threading.Lock()


def _check(status: int, path: Path | None = None) -> None:
    if status < 0:
        raise OSError(ffi.errno, os.strerror(ffi.errno), path and str(path))


def enter_private_mount_namespace() -> None:
    """Enter a new mount namespace, so that our mounts stay out of the host's and end with us.

    This acts on the calling thread, so call it before starting any other.
    """
    _check(lib.unshare(lib.CLONE_NEWNS))
    _check(lib.mount(ffi.NULL, b"/", ffi.NULL, lib.MS_REC | lib.MS_SLAVE, ffi.NULL))


def reuse_large_buffers() -> None:
    """Have malloc keep large buffers for reuse.

    Otherwise each is mapped anew, and its page faults cost more than copying it.
    """
    lib.mallopt(lib.M_MMAP_THRESHOLD, 4 << 20)
    lib.mallopt(lib.M_TRIM_THRESHOLD, 16 << 20)


def use_one_heap() -> None:
    """Have all threads share one heap. Otherwise each has its own, and keeps what it has freed."""
    lib.mallopt(lib.M_ARENA_MAX, 1)


def give_back_free_memory() -> None:
    lib.malloc_trim(0)


def mount(source: Path, target: Path, kind: str, flags: int, options: bytes = b"") -> None:
    _check(lib.mount(bytes(source), bytes(target), kind.encode(), flags, options), source)


def _free_loop_device(control: int) -> Path:
    device = Path(f"/dev/loop{fcntl.ioctl(control, lib.LOOP_CTL_GET_FREE)}")
    if not device.exists():  # a container's /dev does not follow the kernel's
        major, minor = map(int, Path("/sys/block", device.name, "dev").read_text().split(":"))
        with contextlib.suppress(FileExistsError):
            os.mknod(device, stat.S_IFBLK | 0o600, os.makedev(major, minor))
    return device


def _attach_loop_device(config: bytes, mode: str) -> IO[bytes]:
    """Configure a free loop device, and return it open."""
    # The kernel names the same free device to all who ask, so threads take turns.
    with _loop_devices_lock, open("/dev/loop-control", "rb", buffering=0) as control:
        for tries_left in reversed(range(100)):
            loop = _free_loop_device(control.fileno()).open(mode, buffering=0)
            try:
                fcntl.ioctl(loop, lib.LOOP_CONFIGURE, config)
            except OSError as error:
                loop.close()
                if error.errno != errno.EBUSY or not tries_left:  # EBUSY: another process took it
                    raise
            else:
                return loop
    raise AssertionError("unreachable")


def mount_through_loop_device(
    file: Path, target: Path, kind: str, flags: int, options: bytes = b""
) -> Path:
    """Mount a file system image, and return its loop device.

    The device goes when its last mount does. It bypasses the file's page cache.
    """
    is_read_only = flags & lib.MS_RDONLY
    mode = "rb" if is_read_only else "r+b"
    loop_flag = lib.LO_FLAGS_READ_ONLY if is_read_only else 0
    with file.open(mode) as backing:
        config = ffi.new("struct loop_config *", {"fd": backing.fileno()})
        config.info.lo_flags = lib.LO_FLAGS_AUTOCLEAR | lib.LO_FLAGS_DIRECT_IO | loop_flag
        with _attach_loop_device(bytes(ffi.buffer(config)), mode) as loop:
            device = Path(loop.name)
            mount(device, target, kind, flags, options)
    return device


def unmount(target: Path) -> None:
    _check(lib.umount2(bytes(target), lib.MNT_DETACH), target)


def clone_root(pid: int) -> int:
    """Return a descriptor of the file system at a process's root, with nothing mounted on it."""
    with open(f"/proc/{pid}/ns/mnt", "rb", buffering=0) as namespace:
        if (fd := int(lib.clone_root(namespace.fileno()))) < 0:
            raise OSError(-fd, os.strerror(-fd))
    return fd


def punch_hole(fd: int, offset: int, size: int) -> None:
    _check(lib.fallocate(fd, lib.FALLOC_FL_PUNCH_HOLE | lib.FALLOC_FL_KEEP_SIZE, offset, size))


def mark_read(fd: int) -> None:
    """Set a file's access time to now. Unlike `os.utime`, this leaves the other time alone."""
    lib.futimens(fd, [{"tv_nsec": lib.UTIME_NOW}, {"tv_nsec": lib.UTIME_OMIT}])


def keep_open(fd: int) -> Callable[[], object]:
    """Keep a file open, with its lock, by mapping it. Return a function that closes it.

    A mapping holds the open file as a descriptor does, and does not count against their limit.
    """
    address = lib.mmap(ffi.NULL, 1, 0, lib.MAP_PRIVATE, fd, 0)
    if int(ffi.cast("intptr_t", address)) == -1:  # MAP_FAILED
        raise OSError(ffi.errno, os.strerror(ffi.errno))
    return lambda: lib.munmap(address, 1)


def remove_tree(path: Path | str, *, cgroup: bool = False) -> None:
    """Remove a directory of any depth, following no link. A missing directory is no error."""
    remove = lib.remove_cgroup_tree if cgroup else lib.remove_tree
    status = remove(os.fsencode(path))
    if status < 0:
        raise OSError(-status, os.strerror(-status), str(path))


def measure_tree(path: str, enough: Sequence[float]) -> tuple[int, int]:
    """Return the bytes of disk that a directory takes, and the number of its entries.

    The count stops once either reaches its number in `enough`. Others may be changing the directory
    meanwhile.
    """
    largest = (0, 0)
    for _ in range(3):
        size = ffi.new("struct tree_size *")
        status = lib.measure_tree(os.fsencode(path), [int(min(n, 2**63)) for n in enough], size)
        largest = max(largest, (size.bytes, size.entries))
        if status != -errno.EAGAIN:
            break
    return largest


def describe_directory(fd: int, most_entries: int) -> tuple[bytes, list[str], int]:
    """Return bytes that change with any entry's change time, the subdirectories, and the count."""
    state = ffi.new("struct directory_state *")
    try:
        if (status := lib.describe_directory(fd, most_entries, state)) < 0:
            raise OSError(-status, os.strerror(-status))
        description = ffi.unpack(state.description, state.description_size)
        names = ffi.unpack(state.subdirectories, state.subdirectories_size)
        return description, os.fsdecode(names).split("\0")[:-1], state.entries
    finally:
        lib.free(state.description)
        lib.free(state.subdirectories)
