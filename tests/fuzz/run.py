"""Builds the fuzzers, and runs each for the given seconds. Findings land in build/fuzz/NAME."""

import hashlib
import json
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dsec.dsecd._native import lib
from dsec.isolation import aether_frames as frames
from dsec.isolation import plan
from dsec.lazyfs.store.index import Index
from libdsec import tree_entries, wire

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from support import images  # noqa: E402

NATIVE = HERE.parents[1] / "dsecd/_native"
OUT = HERE.parents[1] / "build/fuzz"
WRAPPED = (
    *("epoll_wait", "clock_gettime", "connect", "bind", "pthread_create"),
    *("kill", "ptrace", "getrandom"),
)


def sources(directory, *without):
    """Return the C files of a directory, less those that the fuzzer replaces or cannot use."""
    return [file for file in (NATIVE / directory).glob("*.c") if file.stem not in without]


BUILDS = {
    "plan": sources("launcher", "main"),
    "frames": [
        *sources("aether", "main", "process", "cgroup", "cgroup_usage", "fifo"),
        NATIVE / "common/remove_tree.c",
        *(f"-Wl,--wrap={name}" for name in WRAPPED),
        "-DMAX_REMEMBERED=4",
    ],
    "files": [
        *(NATIVE / f"aether/{name}.c" for name in ("identity", "trees", "files", "entries")),
        *(NATIVE / name for name in ("aether/paths.c", "aether/loop.c", "common/remove_tree.c")),
    ],
}


def frame_seeds():
    """Return inputs that each start one kind of operation, and then act on it in every way."""
    a, b, c = (bytes([n]) * 16 for n in (1, 2, 3))
    program = frames.Program(b"", b"/" * 50, [b"0" * 16 + b"1 0 hB\n"], [b"A=b"])
    following = [
        frames.frame(lib.FRAME_JOIN, b, a),
        frames.write_head(b, 0, 2, True) + b"in",
        frames.read(b, 0, 0, 9),
        frames.session_exec(c, frames.Settings(0, 5, 4, 4), a, b"echo 'a'", b""),
        frames.control(b, lib.CONTROL_INTERRUPT, 0),
        *(frames.frame(kind, b) for kind in (lib.FRAME_WAIT, lib.FRAME_LIST, lib.FRAME_KILL)),
        frames.release(a, False),
    ]
    file = {"flags": 1, "action": 2, "argument": 0, "max_entries": 0, "user": b"", "input": b""}
    starts = [
        frames.setup(bytes(8), b"root", b"/"),
        frames.session(a, program),
        frames.connect(a, 80),
        frames.accept(a, 80, ends_with_daemon=True),
        frames.file(a, path=b"/a", **file),
        *(frames.run(a, frames.Settings(f, 9, 0, 8), program, b"x") for f in (3, 19, 35)),
    ]
    return [b"".join([start, *following]) for start in starts]


def tree_seed():
    def entry(kind, name, target=b""):
        return (
            tree_entries.HEADER.pack(kind | 0o755, 0, 0, len(name), len(target), 0, 0)
            + name
            + target
        )

    inside = entry(stat.S_IFREG, b"f") + b"\1\0\0\0x\0\0\0\0" + entry(stat.S_IFLNK, b"l", b"f")
    return entry(stat.S_IFDIR, b"") + inside + tree_entries.END_OF_DIRECTORY


def archive_seed():
    entries = [images.directory("d"), images.symlink("l", "d"), images.file("l/f")]
    entries += [images.hard_link("h", "d/f"), images.file("d/.wh.x")]
    return images.tar(*entries)[:3584]


def parser_seeds():
    """Return one valid input for each parser of `parsers.py`, after the byte that chooses it."""
    args = {"container_image": "a:1", "env": {"a": "b"}, "command": ["a"], "entrypoint": "b"}
    args |= {"labels": {"a": "b"}, "memory_limit_mb": 9, "network_rules": {"a": False}, "job": "a"}
    args |= {"cpu_cores_limit": 0.5, "init_user": "a", "healthcheck": "a", "workdir": "a"}
    image = {"Env": ["a=b"], "User": "a", "Cmd": ["a"], "Healthcheck": {"Test": ["CMD", "a"]}}
    document = {"config": image, "rootfs": {"diff_ids": []}, "os": "linux", "architecture": "amd64"}
    seeds = [
        wire.encode(wire.REQUEST, 1, args),
        frame_seeds()[0],
        b'group = "root"\nregistries = ["a"]\nmetrics_address = "a:1"\nstore = "/a"',
        json.dumps(document).encode(),
        b"docker.io/library/a:1@sha256:" + b"0" * 64,
        tree_seed(),
        Index().encode(),
        archive_seed(),
    ]
    return [bytes([number]) + seed for number, seed in enumerate(seeds)]


SEEDS = {
    "plan": [plan.encode([("open", 30, "-", "/", 0), ("mount", "a", "b", 1, "c"), ("setsid",)])],
    "frames": frame_seeds(),
    "files": [tree_seed(), b"a:b\na:x:1:2::/home:\nb:x:3:a,c\n"],
    "parsers": parser_seeds(),
}


def fuzz(name, seconds):
    """Build one fuzzer, run it, and return its exit code."""
    directory = OUT / name
    (directory / "corpus").mkdir(parents=True, exist_ok=True)
    (directory / "memory").mkdir(exist_ok=True)
    for seed in SEEDS[name]:
        (directory / "corpus" / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    command = [sys.executable, HERE / "parsers.py"]
    if name in BUILDS:
        command = [directory / name]
        flags = ["-g", "-O1", "-D_GNU_SOURCE", f"-I{NATIVE}", "-fno-sanitize-recover=all"]
        flags += ["-fsanitize=fuzzer,address,undefined", "-Wno-everything", "-o", *command]
        subprocess.run(["clang", *flags, HERE / f"{name}.c", *BUILDS[name]], check=True)
    command += [f"-max_total_time={seconds}", "-max_len=20000", "-timeout=20", "corpus"]
    in_memory = 'mount -t tmpfs -o size=64m none memory && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", in_memory, "sh", *command]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
    lines = (done.stderr + done.stdout).splitlines()
    print(f"{name}:", "\n".join(lines[-60:] if done.returncode else lines[-1:]), flush=True)
    return done.returncode


if __name__ == "__main__":
    seconds, *chosen = sys.argv[1:]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        exit_codes = list(pool.map(lambda name: fuzz(name, int(seconds)), chosen or SEEDS))
    sys.exit(any(exit_codes))
