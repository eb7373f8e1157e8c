"""The fork server for Python calls. It runs in the image's Python, as `-c THIS MODULE...`.

It imports the modules, and then forks once for each call, as `_native/executor/forks.h` describes.
It never reads a call's code, input or output. Each page that it writes after a fork is copied, so
that loop is in C. Each child then runs the call's `main.py` as `python3 main.py` would.

This file can import nothing of DSec's, and old Pythons must be able to parse it.
"""

import os
import sys

_PLAIN_MODULES = set(sys.modules)

import atexit  # noqa: E402
import fcntl  # noqa: E402
import gc  # noqa: E402
from types import FunctionType  # noqa: E402

CHANNEL, LIBRARY = 3, 4
"""The inherited descriptors: the socket to the executor, and the library with the C loop."""
DIRECTORY = "/tmp/work"
SCRIPT = DIRECTORY + "/main.py"
CANNOT_FORK = "dsec: it has no ctypes, or is older than 3.7"
"""The server exits with this message to ask that each call start a Python of its own."""
_SCRATCH = ("/tmp", "/var/tmp", "/dev")
_THREAD_STACK_BYTES = 8 << 20
_HARMLESS = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")


def _shared_files() -> "list[int]":
    """Return the open descriptors, which each child has to open anew.

    Exit if a preloaded module has left a file or memory through which calls could reach each other.
    """
    with open("/proc/self/maps") as maps:
        for fields in map(str.split, maps):
            is_shared = fields[1].endswith("s")
            is_read_only = fields[1][1] == "-"
            is_of_the_image = len(fields) > 5 and not fields[5].startswith((*_SCRATCH, "/memfd"))
            if is_shared and not (is_read_only and is_of_the_image):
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
    """Give this process its own open file for a descriptor, so that it shares no offset."""
    own = os.open("/proc/self/fd/" + str(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE)
    os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, fd, os.get_inheritable(fd))
    os.close(own)


def _flush() -> bool:
    """Flush Python's standard streams, and return whether that succeeded."""
    try:
        for stream in (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__):
            if stream:
                stream.flush()
    except (OSError, ValueError, AttributeError):
        return False
    return True


def _reseed() -> None:
    """Give this child fresh seeds and keys. The module `random` reseeds itself after a fork."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "multiprocessing" in sys.modules:
        sys.modules["multiprocessing"].current_process().authkey = os.urandom(32)


def _keep_thread_stacks_usual() -> None:
    """Keep glibc from giving each thread a stack of the main one's size, which is large here."""
    if hasattr(libc, "pthread_setattr_default_np"):
        attributes = (ctypes.c_long * 32)()  # more than any pthread_attr_t takes
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_THREAD_STACK_BYTES))
        libc.pthread_setattr_default_np(attributes)


def _discount_own_frame() -> None:
    """Keep this module's frame, which lies below the script's, from counting as recursion.

    Python has no function for that. The counter is near the start of the thread's state, at a place
    that differs between versions, and it counts up in some and down in others. So this looks for
    the one number there that changes by one with each frame, and does nothing if there is none.
    """
    libc.PyThreadState_Get.restype = ctypes.c_void_p
    state = (ctypes.c_int * 20).from_address(libc.PyThreadState_Get())

    def state_below(frames: int) -> "list[int]":
        return state_below(frames - 1) if frames else state[:]

    here, deeper = state_below(0), state_below(7)
    counters = [index for index in range(len(state)) if abs(deeper[index] - here[index]) == 7]
    if len(counters) == 1:
        state[counters[0]] -= 1 if deeper[counters[0]] > here[counters[0]] else -1


def _rehearse() -> None:
    """Run an empty program, so that the pages which any call writes are copied before it comes."""
    FunctionType(compile(b"pass", SCRIPT, "exec", dont_inherit=True), {})()
    _needs_teardown()


def _fork_calls() -> None:
    """Run the fork loop. This returns only in each child, when its call is to start."""
    files = _shared_files()
    _flush()
    _fflush(None)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for number in (1, 2):  # or what it still writes would wait in the buffer, for each child
        os.dup2(nowhere, number)
    os.close(nowhere)
    compile("print(1)", SCRIPT, "exec")  # the first use sets much up, so do that only once
    gc.collect()
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
    fork_calls = forks.fork_calls
    gc.freeze()
    _before_fork()
    line = fork_calls()
    _after_fork()
    for fd in files:
        _reopen(fd)
    _reseed()
    _rehearse()
    os.write(line, b"!")  # say that this child is ready, and wait for its call
    if not os.read(line, 64):
        os._exit(1)
    os.close(line)


def _new_main() -> "dict[str, object]":
    """Put an empty `__main__` in this module's place, and return its namespace.

    This module's functions keep its own namespace alive.
    """
    module = type(sys)("__main__")
    namespace = vars(module)
    loader = sys.modules["_frozen_importlib_external"].SourceFileLoader("__main__", SCRIPT)
    namespace.update(__loader__=loader, __builtins__=__builtins__, __file__=SCRIPT)
    if sys.version_info < (3, 15):
        namespace["__cached__"] = None
    if "__annotations__" in globals():
        namespace["__annotations__"] = {}
    for name in ("__main__", "__mp_main__"):
        if name in sys.modules:
            sys.modules[name] = module
    return namespace


def _report(error: BaseException) -> int:
    """Report an uncaught exception as Python does, and return the exit code, or minus a signal."""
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
    """Return whether Python's slow teardown has work: a file, a generator or any `__del__`."""
    for kind in set(map(type, gc.get_objects())):
        if hasattr(kind, "__del__"):
            return True
    return not _flush()


def _end(code: int) -> None:
    """Exit as Python does, but skip its teardown if that would change nothing."""
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()
    if _needs_teardown() and code >= 0:
        gc.unfreeze()
        sys.exit(code)
    _fflush(None)
    if code < 0:
        libc.signal(-code, 0)
        os.kill(os.getpid(), -code)
    os._exit(code)


if __name__ == "__main__":
    try:
        import ctypes

        libc = ctypes.PyDLL(None)
        forks = ctypes.PyDLL("/proc/self/fd/" + str(LIBRARY))
        _fflush = libc.fflush
        _before_fork = libc.PyOS_BeforeFork
        _after_fork = libc.PyOS_AfterFork_Child
    except (ImportError, OSError, AttributeError):
        sys.exit(CANNOT_FORK)
    os.close(LIBRARY)
    _keep_thread_stacks_usual()
    _discount_own_frame()
    os.set_inheritable(CHANNEL, False)

    # Hide this program's own imports and arguments from the calls. The list keeps them alive.
    _ours = [sys.modules.pop(name) for name in set(sys.modules) - _PLAIN_MODULES - {"atexit"}]
    _ours.append(sys.modules["__main__"])
    _preload = sys.argv[1:]
    sys.argv[:] = [SCRIPT]
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[1:] = sys.argv

    # `-c` puts the working directory on the path, where a script would have its own directory.
    _has_directory = sys.path[0] == ""
    if _has_directory:
        del sys.path[0]
    for _name in _preload:
        __import__(_name)
    if _has_directory:
        sys.path.insert(0, DIRECTORY)
    for _name in list(sys.path_importer_cache):
        if _name.startswith(_SCRATCH) or not _name.startswith("/"):
            del sys.path_importer_cache[_name]  # each call has other files there
    _failure = None
    _namespace = _new_main()
    _fork_calls()

    # From here on, this is one call's process.
    try:
        _fd = os.open(SCRIPT, os.O_RDONLY)
        _source = os.read(_fd, os.fstat(_fd).st_size)
        os.close(_fd)
        # As a function and not by `exec`, which in some versions counts as one more level.
        FunctionType(compile(_source, SCRIPT, "exec", dont_inherit=True), _namespace)()
    except BaseException as caught:
        _failure = caught
    _flush()
    _code = 0 if _failure is None else _report(_failure)
    del _namespace, _failure  # or they would keep the program's files open
    _end(_code)
