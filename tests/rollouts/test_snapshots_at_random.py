"""Tests that a tree of files survives random changes, packs and forks."""

import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from libdsec import DSecContainerRunArgs
from support import images
from support.trees import tree_of

pytestmark = pytest.mark.slow

PATHS = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join)
VERBS = (
    *("rm -rf {0}", "mv -T {0} {1}", "mkdir -p {0}", "rm -rf {0}; mkdir {0}", "ln -f {0} {1}"),
    *("test -p {0} || echo {1} >> {0}", "rm -rf {0}; echo {1} > {0}", "ln -sfT /w/{0} {1}"),
    *("rm -rf {0}; mkfifo {0}", "chown -h 1000:7 {0}", "chmod 2750 {0}", "touch -hcd @5.25 {0}"),
    "test -f {0} && truncate -s 70K {0}",
    """python3 -IBSc 'import os; os.setxattr("{0}", "user.x", b"{1}")'""",
    # A change that keeps the file's size and its modification time.
    "test -s {0} && test -f {0} && touch -r {0} /dev/shm/t && printf {1} | head -c1 1<> {0}"
    " && touch -r /dev/shm/t {0}",
    "echo {0} > /dev/shm/to-map; cat /dev/shm/mapped",
    "echo > /dev/shm/to-map; cat /dev/shm/mapped",
)
# For each line, this maps the file that it names, and then writes through all its mappings. It
# closes the descriptors, as mmap.mmap would not.
MAPPER = """
import ctypes, os
mmap = ctypes.CDLL(None).mmap
mmap.restype = ctypes.POINTER(ctypes.c_ubyte)
mapped = []
while True:
    path = open("/dev/shm/to-map").read().strip()
    if os.path.isfile(path) and os.path.getsize(path) and os.path.realpath(path).startswith("/w/"):
        fd = os.open(path, os.O_RDWR)
        mapped.append(mmap(None, 1, 3, 1, fd, 0))
        os.close(fd)
    for memory in mapped:
        memory[0] += 1
    open("/dev/shm/mapped", "w").close()
"""
CHANGES = st.lists(
    st.builds(str.format, st.sampled_from(VERBS), PATHS, PATHS), min_size=1, max_size=7
)
# Most rounds stay in the same sandbox, and copy it in the same way, so that they make increments.
ROUNDS = st.lists(
    st.tuples(CHANGES, st.sampled_from([0, 0, 0, 1]), st.sampled_from([False, False, False, True])),
    min_size=2,
    max_size=7,
)
WAYS = st.permutations(["pack", "fork"])


def start_mapper(sandbox):
    sandbox.run_shell("mkfifo /dev/shm/to-map /dev/shm/mapped")
    sandbox.spawn(["python3", "-IBSc", MAPPER], cwd="/w")


@pytest.fixture(scope="module")
def base(node, scratch):
    """Return the digest of a layer that has directories to rename and hard links to change."""
    tar = images.tar(
        *(images.directory(path, uid=5) for path in ("w", "w/a", "w/a/a", "w/b", "w/b/c")),
        *(images.file(path, path.encode()) for path in ("w/c", "w/a/a/a", "w/a/c", "w/b/c/b")),
        *(images.hard_link(path, "w/c") for path in ("w/a/b", "w/b/a")),
        images.hard_link("w/b/c/c", "w/a/a/a"),
        images.symlink("w/b/b", "../a"),
    )
    (file := scratch() / "base.tar").write_bytes(tar)
    return node.client.build_layer(file, "random-base").digest


@pytest.fixture(scope="module")
def deep(node, base):
    """Return a sandbox whose stack is so deep that two more packs or forks have layers merged."""
    client = node.client
    sandbox = client.run_container(DSecContainerRunArgs("debian", layers=[base], job="deep"))
    for number in range(16):
        sandbox.write_file(f"/w/{'ab'[number % 2]}/{number}", "x")
        if number < 11:
            digest = sandbox.pack_diff(f"deep:{number}").digest
            sandbox = client.run_container(DSecContainerRunArgs(digest, job="deep"))
        else:
            [sandbox] = sandbox.fork(1)
    yield sandbox
    client.stop_job("deep")


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "backend", ["container", pytest.param("microvm", marks=pytest.mark.thorough)]
)
def test_the_tree_survives_any_chain_of_packs_and_forks(node, base, deep, request, backend):
    start, examples = node.run, 600 if request.config.getoption("thorough") else 30
    if backend == "microvm":
        request.getfixturevalue("guest_kernel")
        start, examples = node.microvm, 30

    @settings(
        max_examples=examples,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(ROUNDS, WAYS, st.booleans())
    def check(rounds, ways, is_deep):
        is_deep &= backend == "container"
        made = [sandbox := deep.fork(1)[0] if is_deep else start(layers=[base])]
        try:
            start_mapper(sandbox)
            for changes, way, goes_on_in_copy in rounds:
                sandbox.run_shell("\n".join(changes), cwd="/w", timeout=60)
                if ways[way] == "fork":
                    [copy] = sandbox.fork(1)
                else:
                    digest = sandbox.pack_diff(f"random:{sandbox.id}-{next(serial)}").digest
                    copy = start(digest)
                made.append(copy)
                assert tree_of(copy, "/w") == tree_of(sandbox, "/w")
                if goes_on_in_copy:
                    start_mapper(sandbox := copy)
        finally:
            for each in made:
                each.stop()

    serial = itertools.count()
    check()
