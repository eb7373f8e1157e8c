"""Runs in the image's own Python, 3.6 or later, as `python3 -c THIS MODULE...`.

It imports the modules, and then forks once for each call, as `_native/lane/parent.h` describes.
It never reads a call's code, input or output. Each page that it writes after a fork is copied, so
its loop does little.
"""

import os
import sys

_PLAIN_MODULES = set(sys.modules)

import _socket  # noqa: E402
import _struct  # type: ignore[import-not-found,unused-ignore]  # noqa: E402
import atexit  # noqa: E402
import gc  # noqa: E402

CHANNEL = 3
FOLDER = "/tmp/work"
SCRIPT = FOLDER + "/main.py"
CANNOT_FORK = "dsec: no ctypes"
"""What it says to ask for a cold start of each call."""
_HARMLESS = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")


def _shared_files() -> "list[int]":
    """Those that each child has to open anew. It exits if a call could leave a trace in one."""
    with open("/proc/self/maps") as maps:
        for fields in map(str.split, maps):
            is_of_the_image = not [*fields[5:], "/dev"][0].startswith(("/tmp", "/dev", "/memfd"))
            if fields[1].endswith("s") and not (fields[1][1] == "-" and is_of_the_image):
                sys.exit("it leaves shared memory, which all calls would share")
    files = []
    for name in os.listdir("/proc/self/fd"):
        path = "/proc/self/fd/" + name
        if int(name) > CHANNEL and os.path.lexists(path):
            is_of_the_image = os.path.isfile(path) and bool(os.statvfs(path).f_flag & os.ST_RDONLY)
            if not (is_of_the_image or os.readlink(path) in _HARMLESS):
                sys.exit("it leaves " + os.readlink(path) + " open, which all calls would share")
            files.append(int(name))
    return files


def _reopen(fd: int) -> None:
    import fcntl

    own = os.open("/proc/self/fd/" + str(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE)
    os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, fd, os.get_inheritable(fd))
    os.close(own)


def _reseed() -> None:
    """`random` does so itself."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "multiprocessing" in sys.modules:
        sys.modules["multiprocessing"].current_process().authkey = os.urandom(32)


def _fork_calls() -> None:
    """Returns in each child, when its call is to start."""
    channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, CHANNEL)
    files, room = _shared_files(), _socket.CMSG_SPACE(32)
    setns, capset, fork = libc.setns, libc.capset, os.fork
    unpack, pack = _struct.Struct("8i").unpack, _struct.Struct("IIQ").pack
    no_capabilities = (_struct.pack("Ii", 0x20080522, 0), bytes(24))
    sys.stdout.flush()
    sys.stderr.flush()
    libc.fflush(None)
    compile("print(1)", SCRIPT, "exec")  # its first use sets much up
    gc.collect()
    getattr(gc, "freeze", int)()
    news = pack(0, 0, 0)
    while True:
        channel.send(news)
        fds = unpack(channel.recvmsg(1, room)[1][0][2])
        if setns(fds[4], 0):
            os._exit(1)
        pid = fork()
        if not pid:
            break
        for fd in fds:
            os.close(fd)
        _, status, usage = os.wait4(pid, 0)
        news = pack(status, 0, usage.ru_maxrss)

    # With a second thread, which would keep its capabilities, the first of these fails.
    if setns(fds[5], 0) or setns(fds[6], 0) or setns(fds[7], 0) or capset(*no_capabilities):
        os._exit(1)
    channel.close()
    os.setsid()
    os.chdir(FOLDER)
    for number in range(3):
        os.dup2(fds[number], number)
    for fd in fds[:3] + fds[4:]:
        os.close(fd)
    for fd in files:
        _reopen(fd)
    _reseed()
    os.write(fds[3], b"!")
    if not os.read(fds[3], 64):
        os._exit(1)
    os.close(fds[3])


def _new_main() -> "dict[str, object]":
    """It takes the place of this module, which its functions keep alive."""
    module = type(sys)("__main__")
    loader = sys.modules["_frozen_importlib_external"].SourceFileLoader("__main__", SCRIPT)
    vars(module).update(__loader__=loader, __builtins__=__builtins__, __file__=SCRIPT)
    vars(module).update({name: None for name in ["__cached__"] if sys.version_info < (3, 15)})
    vars(module).update({name: {} for name in ["__annotations__"] if name in globals()})
    sys.modules["__main__"] = module
    return vars(module)


def _report(error: BaseException) -> int:
    """As Python does with what nothing has caught. Gives the exit code."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            code = error.code or 0
            return code & 255 if -sys.maxsize - 1 <= code <= sys.maxsize else 255
        print(error.code, file=sys.stderr or sys.__stderr__)
        return 1
    error.__traceback__ = trace = error.__traceback__ and error.__traceback__.tb_next
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, trace
    try:
        sys.excepthook(type(error), error, trace)
    except SystemExit as another:
        return _report(another)
    return -2 if type(error) is KeyboardInterrupt else 1


def _needs_teardown() -> bool:
    """Whether it could do something: close a file, finish a generator, or call a `__del__`."""
    if not hasattr(gc, "freeze"):
        return True
    for kind in set(map(type, gc.get_objects())):
        for base in type.mro(kind) if kind is not type else ():
            if "__del__" in vars(base):
                return True
    try:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            if stream:
                stream.flush()
    except (OSError, ValueError, AttributeError):
        return True
    return False


def _end(code: int) -> None:
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()
    if _needs_teardown() and code >= 0:
        sys.exit(code)
    libc.fflush(None)
    if code < 0:
        libc.signal(-code, 0)
        os.kill(os.getpid(), -code)
    os._exit(code)


if __name__ == "__main__":
    try:
        import ctypes
    except ImportError:
        sys.exit(CANNOT_FORK)
    libc = ctypes.PyDLL(None)
    os.set_inheritable(CHANNEL, False)
    _ours = [sys.modules.pop(name) for name in set(sys.modules) - _PLAIN_MODULES - {"atexit"}]
    _ours.append(sys.modules["__main__"])
    _preload, sys.argv[:] = sys.argv[1:], [SCRIPT]
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[1:] = sys.argv
    _has_folder = sys.path[0] == ""
    del sys.path[:_has_folder]
    for _name in _preload:
        __import__(_name)
    sys.path[:0] = [FOLDER] * _has_folder
    _fork_calls()

    _failure = None
    _namespace = _new_main()
    try:
        _fd = os.open(SCRIPT, os.O_RDONLY)
        _source = os.read(_fd, os.fstat(_fd).st_size)
        os.close(_fd)
        exec(compile(_source, SCRIPT, "exec", dont_inherit=True), _namespace)
    except BaseException as caught:
        _failure = caught
    del _namespace
    _end(0 if _failure is None else _report(_failure))
