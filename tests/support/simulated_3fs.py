"""A FUSE file system that keeps its files in a local directory and follows 3FS's rules.

    python simulated_3fs.py BACKING_DIR MOUNT_POINT LOG_FILE

It is stricter than 3FS where 3FS would hide a mistake for a while: the writer too sees a new
length only after close or fsync, and a removed file is unreadable at once. A change made in
BACKING_DIR appears as one from another client does, after the same cache timeouts.
"""

import errno
import functools
import json
import os
import resource
import signal
import stat
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pyfuse3
import trio

CHUNK, BLOCK, SECOND = 1 << 20, 2 << 20, 10**9
CACHE_SECONDS, NEGATIVE_SECONDS = 30, 5
OPTIONS = {"subtype=hf3fs", "fsname=hf3fs.simulated", "allow_other", "default_permissions"}


def handler(method):
    """Turn a plain method into an async FUSE handler that reports an OSError by its errno."""

    @functools.wraps(method)
    async def call(*args):
        try:
            return method(*args)
        except OSError as error:
            raise pyfuse3.FUSEError(error.errno) from None

    return call


class Simulated3FS(pyfuse3.Operations):
    """The FUSE operations. Each read, and each operation that 3FS would refuse, is logged."""

    # Locks, fallocate, O_TMPFILE and fsyncdir have no handler in 3FS either, so the kernel
    # gives the same answers for both.

    def __init__(self, backing, log):
        super().__init__()
        self.backing, self.log = os.path.realpath(backing), log
        # Descriptors, unlike paths, follow a file through renames and removal.
        self.pins = {pyfuse3.ROOT_INODE: os.open(backing, os.O_PATH)}
        self.lookups = Counter({pyfuse3.ROOT_INODE: 1})
        self.handles, self.writers, self.listings, self.shown_length = {}, {}, {}, {}

    def path(self, inode, name=None):
        return b"/proc/self/fd/%d" % self.pins[inode] + (b"/" + name if name else b"")

    def record(self, **event):
        print(json.dumps(event), file=self.log, flush=True)

    def relative(self, fd):
        return os.path.relpath(os.readlink(f"/proc/self/fd/{fd}"), self.backing)

    def refuse(self, what, code, inode, name=b""):
        """Log an operation that 3FS does not support, and fail it with the errno `code`."""
        path = Path(self.relative(self.pins[inode]), os.fsdecode(name))
        self.record(refused=what, errno=errno.errorcode[code], path=str(path))
        raise pyfuse3.FUSEError(code)

    def attributes(self, inode):
        """Return a file's attributes as 3FS would show them."""
        real, shown = os.fstat(self.pins[inode]), pyfuse3.EntryAttributes()
        directory = stat.S_ISDIR(real.st_mode)
        shown.st_ino, shown.st_mode, shown.st_blksize = inode, real.st_mode, CHUNK
        shown.st_uid, shown.st_gid = real.st_uid, real.st_gid
        shown.st_nlink = 1 if directory else real.st_nlink
        shown.st_size = 0 if directory else self.shown_length.get(inode, real.st_size)
        shown.st_blocks = -(-shown.st_size // 512)
        for field in ("st_atime_ns", "st_mtime_ns", "st_ctime_ns"):
            setattr(shown, field, getattr(real, field) // SECOND * SECOND)
        shown.entry_timeout = CACHE_SECONDS
        # A cached old length would outlive the close that corrects it.
        shown.attr_timeout = 0 if inode in self.shown_length else CACHE_SECONDS
        return shown

    def entry(self, parent, name, creator=None):
        """Look a name up, count the kernel's new reference to it, and return its attributes."""
        if creator:
            os.lchown(self.path(parent, name), creator.uid, creator.gid)
        pin = os.open(self.path(parent, name), os.O_PATH | os.O_NOFOLLOW)
        inode = os.fstat(pin).st_ino
        if inode in self.pins:
            os.close(self.pins[inode])
        self.pins[inode] = pin
        self.lookups[inode] += 1
        return self.attributes(inode)

    def opened(self, inode, flags):
        fd = os.open(self.path(inode), flags & (os.O_ACCMODE | os.O_TRUNC | os.O_APPEND))
        self.handles[fd] = inode
        if flags & os.O_ACCMODE != os.O_RDONLY:
            self.writers[fd] = inode
        return pyfuse3.FileInfo(fh=fd, direct_io=True, keep_cache=False)

    @handler
    def lookup(self, parent, name, ctx):
        with suppress(FileNotFoundError):
            return self.entry(parent, name)
        missing = pyfuse3.EntryAttributes()
        missing.st_ino, missing.entry_timeout = 0, NEGATIVE_SECONDS
        return missing

    async def forget(self, counts):
        for inode, count in counts:
            self.lookups[inode] -= count
            if self.lookups[inode] <= 0 and inode != pyfuse3.ROOT_INODE:
                os.close(self.pins.pop(inode))
                del self.lookups[inode]

    @handler
    def getattr(self, inode, ctx):
        return self.attributes(inode)

    @handler
    def setattr(self, inode, new, fields, fh, ctx):
        path, old = self.path(inode), os.fstat(self.pins[inode])
        if fields.update_uid or fields.update_gid:
            uid = new.st_uid if fields.update_uid else -1
            os.chown(path, uid, new.st_gid if fields.update_gid else -1)
        if fields.update_mode:
            os.chmod(path, stat.S_IMODE(new.st_mode))
        if fields.update_size:
            os.truncate(path, new.st_size)
            self.shown_length.pop(inode, None)
        if fields.update_atime or fields.update_mtime:
            atime = (new if fields.update_atime else old).st_atime_ns
            os.utime(path, ns=(atime, (new if fields.update_mtime else old).st_mtime_ns))
        return self.attributes(inode)

    @handler
    def mknod(self, parent, name, mode, device, ctx):
        if not stat.S_ISREG(mode):
            self.refuse("mknod", errno.ENOSYS, parent, name)
        os.mknod(self.path(parent, name), mode)
        return self.entry(parent, name, ctx)

    @handler
    def mkdir(self, parent, name, mode, ctx):
        os.mkdir(self.path(parent, name), mode)
        return self.entry(parent, name, ctx)

    @handler
    def symlink(self, parent, name, target, ctx):
        os.symlink(target, self.path(parent, name))
        return self.entry(parent, name, ctx)

    @handler
    def readlink(self, inode, ctx):
        return os.readlink(b"", dir_fd=self.pins[inode])

    @handler
    def link(self, inode, parent, name, ctx):
        os.link(self.path(inode), name, dst_dir_fd=self.pins[parent], follow_symlinks=True)
        return self.entry(parent, name)

    @handler
    def unlink(self, parent, name, ctx):
        os.unlink(self.path(parent, name))

    @handler
    def rmdir(self, parent, name, ctx):
        os.rmdir(self.path(parent, name))

    @handler
    def rename(self, parent, name, new_parent, new_name, flags, ctx):
        if flags:
            # The kernel turns 3FS's ENOSYS into EINVAL and stops asking, which would leave
            # later attempts out of the log.
            self.refuse("rename flags", errno.EINVAL, parent, name)
        os.rename(self.path(parent, name), self.path(new_parent, new_name))

    @handler
    def create(self, parent, name, mode, flags, ctx):
        os.close(os.open(self.path(parent, name), os.O_CREAT | flags & os.O_EXCL, mode))
        inode = self.entry(parent, name, ctx).st_ino
        return self.opened(inode, flags), self.attributes(inode)

    @handler
    def open(self, inode, flags, ctx):
        return self.opened(inode, flags)

    @handler
    def read(self, fd, offset, size):
        inode = self.handles[fd]
        # 3FS knows only of writers, so only they keep a removed file's data.
        if not os.fstat(fd).st_nlink and inode not in self.writers.values():
            self.refuse("read of a removed file", errno.EIO, inode)
        self.record(read=self.relative(fd), offset=offset, size=size)
        return os.pread(fd, size, offset)

    @handler
    def write(self, fd, offset, data):
        self.shown_length.setdefault(self.handles[fd], os.fstat(fd).st_size)
        return os.pwrite(fd, data, offset)

    async def fsync(self, fd, data_only):
        if not data_only:
            await self.flush(fd)

    async def flush(self, fd):
        self.shown_length.pop(self.handles[fd], None)

    async def release(self, fd):
        del self.handles[fd]
        self.writers.pop(fd, None)
        os.close(fd)

    @handler
    def opendir(self, inode, ctx):
        handle = max(self.listings, default=0) + 1
        self.listings[handle] = inode, sorted(os.listdir(self.path(inode)))
        return handle

    async def readdir(self, handle, start, token):
        parent, names = self.listings[handle]
        for index in range(start, len(names)):
            with suppress(FileNotFoundError):
                found = self.entry(parent, names[index])
                if not pyfuse3.readdir_reply(token, names[index], found, index + 1):
                    await self.forget([(found.st_ino, 1)])
                    break

    async def releasedir(self, handle):
        del self.listings[handle]

    async def statfs(self, ctx):
        real, shown = os.statvfs(self.backing), pyfuse3.StatvfsData()
        shown.f_bsize, shown.f_frsize, shown.f_namemax = BLOCK, BLOCK, 255
        shown.f_blocks = real.f_blocks * real.f_frsize // BLOCK
        shown.f_bfree = shown.f_bavail = real.f_bavail * real.f_frsize // BLOCK
        return shown

    async def setxattr(self, inode, name, value, ctx):
        self.refuse("setxattr", errno.ENOTSUP, inode)

    async def removexattr(self, inode, name, ctx):
        self.refuse("removexattr", errno.EPERM, inode)

    async def getxattr(self, inode, name, ctx):
        raise pyfuse3.FUSEError(errno.ENODATA)

    async def listxattr(self, inode, ctx):
        return []


async def serve(backing, mount_point, log):
    """Mount the file system, print "ready", and serve it until SIGTERM comes."""
    os.umask(0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    Path(backing, "3fs-virt").mkdir(0o555, exist_ok=True)
    with trio.open_signal_receiver(signal.SIGTERM) as signals, open(log, "a") as events:
        pyfuse3.init(Simulated3FS(backing, events), mount_point, OPTIONS)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(pyfuse3.main)
                print("ready", flush=True)
                await anext(signals)
                pyfuse3.terminate()
        finally:
            pyfuse3.close()


@contextmanager
def mounted(directory):
    """Mount a simulated 3FS in a private mount namespace, for the length of a `with` block.

    Programs that run under the prefix `.enter` see it at `.path`. Others reach it at `.outside`.
    """
    backing, path, log = (
        Path(directory).resolve() / name for name in ("backing", "3fs", "3fs.log")
    )
    for directory in (backing, path):
        directory.mkdir(parents=True, exist_ok=True)
    log.write_text("")
    # The death signal ends the server even if the test run is killed.
    private = ["setpriv", "--pdeathsig", "TERM", "unshare", "-m", "--propagation", "private"]
    command = [*private, sys.executable, __file__, backing, path, log]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if server.stdout.readline() != "ready\n":
                raise RuntimeError(f"the simulated 3FS did not mount at {path}")
            yield SimpleNamespace(
                path=path,
                backing=backing,
                outside=Path(f"/proc/{server.pid}/root{path}"),
                enter=["nsenter", f"--mount=/proc/{server.pid}/ns/mnt", "--"],
                # What follows the last newline is an event still being written.
                events=lambda: [json.loads(line) for line in log.read_text().split("\n")[:-1]],
            )
        finally:
            server.terminate()
            try:
                server.wait(10)
            except subprocess.TimeoutExpired:
                server.kill()


if __name__ == "__main__":
    trio.run(serve, *sys.argv[1:])
