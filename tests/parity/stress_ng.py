"""Runs stress-ng's stressors of files, memory, signals and sockets, each for a second."""

from parity.suites import FAILED, PASSED, SKIPPED, Output, Suite, Verdict

_CLASSES = ("filesystem", "io", "pipe", "memory", "vm", "interrupt", "network")
"""The stressors of signals are in the class `interrupt`, and those of sockets in `network`."""

_REASONS = {
    "It calls sync(), which under runc flushes every file system of the host": (
        "dentry dir dirdeep fanotify io iomix mcontend mknod open touch verity"
    ),
    "stress-ng calls it pathological, since it may hang a host": (
        "bind-mount mlockmany oom-pipe watchdog"
    ),
    "It takes memory until there is none left": "bigheap brk env mlock mmaphuge stack",
    "It takes a share of the host's memory that no option sets": "dev-shm mmapfork tmpfs",
    "It uses up processes, or a table that the whole host shares": (
        "aiol dirmany resources sleep sockmany"
    ),
    "It slows every core of the host, with locks of the bus or with interrupts": (
        "lockbus misaligned tlb-shootdown"
    ),
    "It works on the host's devices, swap or physical pages": "binderfs physpage rawdev swap",
    "It reads and writes every file in /proc, many of which are the host's": "procfs",
    "It floods with made-up packets": "icmp-flood udp-flood",
}

_SIZES = {
    **dict.fromkeys(
        (
            *("fallocate", "fiemap", "hdd", "memfd", "memrate", "mmap", "mremap", "msync"),
            *("readahead", "revio", "shm", "shm-sysv", "sync-file", "userfaultfd", "vm", "vm-rw"),
        ),
        "--{}-bytes 4M",
    ),
    "copy-file": "--copy-file-bytes 128M",  # it takes no less
    "epoll": "--epoll-sockets 64",
    "malloc": "--malloc-bytes 16K --malloc-max 1024",
    "ring-pipe": "--ring-pipe-num 16",
    "seek": "--seek-size 4M",
    "stream": "--stream-l3-size 1M",
    "timerfd": "--timerfd-fds 16",
    "prefetch": "--prefetch-l3-size 1M",
}
"""Options for the stressors whose default size is large."""

_NO_RESOURCE, _NOT_IMPLEMENTED = 3, 4


def _script(stressor: str) -> str:
    size = _SIZES.get(stressor, "").format(stressor)
    bounds = "--timeout 1 --max-fd 256"
    return f"stress-ng --{stressor} 1 {size} {bounds} --verify --temp-path /tmp 2>&1"


def _parse(stressor: str, output: Output) -> dict[str, Verdict]:
    """Return a stressor's verdict.

    stress-ng may exit with 0 after it has skipped a stressor, or has logged a failure.
    """
    said = output.stdout
    if output.exit_code not in (0, _NO_RESOURCE, _NOT_IMPLEMENTED) or " fail: " in said:
        status = FAILED
    elif output.exit_code or "will be skipped" in said or "skipping stressor" in said:
        status = SKIPPED
    else:
        status = PASSED
    return {stressor: Verdict(status, said)}


SUITE = Suite(
    name="stress-ng",
    list_script="; ".join(f"stress-ng --class {name}? 2>&1 | cut -d: -f2" for name in _CLASSES),
    script=_script,
    parse=_parse,
    timeout=60,
    short=("chattr", "rawsock", "sendfile", "sigq", "sock", "splice", "mmap", "xattr"),
    left_out={name: reason for reason, names in _REASONS.items() for name in names.split()},
)
