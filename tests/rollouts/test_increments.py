"""Tests that a further copy of a sandbox costs only what has changed, and is still exact."""

import os
import random

import pytest

from dsec.lazyfs.snapshots.history import layers_to_keep
from libdsec import DSecContainerRunArgs, InvalidArgument
from support.nodes import file_sizes, wait_until
from support.trees import shell, tree_of

MIB = 1 << 20
WRITE_ON_EACH_LINE = """
import ctypes, os, sys
mmap = ctypes.CDLL(None).mmap
mmap.restype = ctypes.POINTER(ctypes.c_ubyte)
fd = os.open(sys.argv[1], os.O_RDWR)
memory = mmap(None, 1, 3, 1, fd, 0)
os.close(fd)
while True:
    memory[0] = open("/dev/shm/in", "rb").read()[0]
    open("/dev/shm/out", "w").close()
"""


@pytest.fixture(params=["pack_diff", "fork", "verify"])
def output_in_a_copy(request, create, name):
    """Return a function that copies a sandbox, and runs shell text in the copy."""

    def output(sandbox, text):
        if request.param == "verify":
            return sandbox.verify(text, paths=["/srv", "/etc/skel", "/usr/bin"]).stdout
        if request.param == "fork":
            [copy] = sandbox.fork(1)
        else:
            copy = create(sandbox.pack_diff(f"{name}:{random.getrandbits(64)}").digest)
        with copy:
            return copy.run_shell(text).stdout

    return output


def size_of_local_layers(node):
    return sum(file_sizes(node.state / "forks").values())


def test_a_change_that_keeps_the_size_and_the_times_is_copied(sandbox, output_in_a_copy):
    for text in "abcdef":
        shell(sandbox, f"printf {text} 1<> /srv/file; touch -d @5 /srv/file /srv")
        assert output_in_a_copy(sandbox, "cat /srv/file") == text


@pytest.mark.parametrize(
    ("prepare", "path"),
    [
        ("echo . > /srv/file", "/srv/file"),
        ("echo . > /srv/other; ln /srv/other /srv/file", "/srv/file"),
        ("mv /etc/skel /srv/moved", "/srv/moved/.bashrc"),
        ("true", "/usr/bin/perl"),
    ],
    ids=["plain", "linked", "in a renamed directory", "linked in the image"],
)
def test_writes_through_a_lasting_mapping_are_copied(sandbox, output_in_a_copy, prepare, path):
    shell(sandbox, f"mkfifo /dev/shm/in /dev/shm/out; {prepare}")
    with sandbox.spawn(["python3", "-IBSc", WRITE_ON_EACH_LINE, path]):
        for text in "abc":
            shell(sandbox, f"printf {text} > /dev/shm/in; cat /dev/shm/out")
            assert output_in_a_copy(sandbox, f"head -c1 {path}") == text


def test_a_checkpoint_at_each_step_copies_the_large_file_once(new_node):
    node = new_node()
    sandbox = node.client.run_container(DSecContainerRunArgs("debian"))
    shell(sandbox, "mkdir /srv/data; head -c 20M /dev/urandom > /srv/data/large")
    forks = []
    for step in range(12):
        shell(sandbox, f"echo {step} >> /srv/log; touch /srv/{step}; rm -f /srv/{step - 2}")
        forks += sandbox.fork(1)
        assert tree_of(forks[-1], "/srv") == tree_of(sandbox, "/srv")
    assert 20 * MIB < size_of_local_layers(node) < 21 * MIB
    for _ in range(12):  # a path down a tree of forks
        shell(forks[-1], "echo deeper >> /srv/log")
        forks += forks[-1].fork(1)
    assert tree_of(forks[-1], "/srv") == tree_of(forks[-2], "/srv")
    assert size_of_local_layers(node) < 22 * MIB
    for each in (sandbox, *forks):
        each.stop()
    wait_until(lambda: not os.listdir(node.state / "forks"))


def test_a_further_verify_copies_only_what_is_new(new_node):
    node = new_node()
    sandbox = node.client.run_container(DSecContainerRunArgs("debian"))
    shell(sandbox, "head -c 20M /dev/urandom > /srv/large; echo 1 > /srv/small")
    sandbox.verify("true", paths=["/srv"])
    [large] = [path for path, size in file_sizes(node.state / "forks").items() if size > MIB]
    shell(sandbox, "echo 2 > /srv/small")
    assert sandbox.verify("cat /srv/small", paths=["/srv"]).stdout == "2\n"
    assert large.exists() and size_of_local_layers(node) < 21 * MIB
    narrower = sandbox.verify("ls /srv", paths=["/srv"], exclude=["large"])
    assert narrower.stdout == "small\n"


def test_a_further_snapshot_has_no_trace_of_deleted_content(node, sandbox, name):
    def raw_layers(snapshot):
        node.client.fetch_image(snapshot.name)
        added = node.client.inspect_image(snapshot.name).layers[1:]
        return [(node.state / f"cache/{each.digest[7:]}.erofs").read_bytes() for each in added]

    shell(sandbox, "cd /srv; head -c 4M /dev/urandom > bulk; echo kept > kept; echo answer > small")
    shell(sandbox, "cd /srv; yes answer | head -c 700K > large; ln large link")
    shell(sandbox, "ln -s secret /srv/gone-for-good")
    [first] = raw_layers(sandbox.pack_diff(f"{name}:1"))
    assert b"answer" in first and b"secret" in first
    shell(sandbox, "cd /srv; echo bug > small; echo bug > large")
    lower, upper = raw_layers(second := sandbox.pack_diff(f"{name}:2"))
    assert b"answer" not in lower + upper and b"kept\n" in lower and second.stored_bytes < MIB
    with node.client.run_container(DSecContainerRunArgs(second.name)) as copy:
        assert tree_of(copy, "/srv") == tree_of(sandbox, "/srv")
    shell(sandbox, "rm /srv/gone-for-good")
    [third] = raw_layers(sandbox.pack_diff(f"{name}:3"))
    assert b"secret" not in third and b"gone-for-good" not in third


def test_paths_of_any_length_can_be_copied_again(sandbox):
    down = "cd /srv; for n in {1..20}; do mkdir -p $(printf %0250d 0); cd $(printf %0250d 0); done"
    shell(sandbox, down)
    with sandbox.fork(1)[0] as child:
        for change, left in (("touch file", "file\n"), ("rm file", "")):
            shell(child, f"{down}; {change}")
            with child.fork(1)[0] as copy:
                assert shell(copy, f"{down}; ls") == left


def test_a_further_snapshot_reports_all_that_it_drops(sandbox, name):
    shell(sandbox, "mkdir -p /srv/a/b; touch /srv/a/b/x.pyc /srv/a/y /root/.netrc")
    first = sandbox.pack_diff(f"{name}:1", exclude=["*.pyc"])
    shell(sandbox, "touch /srv/z.pyc")
    second = sandbox.pack_diff(f"{name}:2", exclude=["*.pyc"])
    assert second.dropped == first.dropped | {"/srv/z.pyc": "exclude"} and len(second.dropped) == 3
    assert sandbox.pack_diff(f"{name}:3").dropped == {"/root/.netrc": "credentials"}


def test_a_snapshot_is_whole_again_once_gc_has_removed_the_last(new_node, scratch, starter_tarball):
    node = new_node(store=scratch() / "store", cache_dir=None)
    node.client.import_image(starter_tarball, "debian")
    sandbox = node.client.run_container(DSecContainerRunArgs("debian"))
    shell(sandbox, "echo 1 > /srv/first")
    sandbox.pack_diff("step")
    node.client.remove_image("step")
    assert node.client.gc_images().layers == 1
    shell(sandbox, "echo 2 > /srv/second")
    sandbox.pack_diff("step")
    assert shell(node.client.run_container(DSecContainerRunArgs("step")), "cat /srv/*") == "1\n2\n"


@pytest.mark.parametrize(
    ("setting", "grow"),
    [
        ({"max_image_mb": 30}, "mkdir /srv/{0}; truncate -s 20M /srv/{0}/file"),
        ({"max_image_files": 150}, "mkdir /srv/{0}; touch /srv/{0}/{{1..100}}"),
    ],
)
def test_the_limits_apply_to_all_the_increments_together(new_node, setting, grow):
    sandbox = new_node(**setting).client.run_container(DSecContainerRunArgs("debian"))
    shell(sandbox, grow.format("a"))
    sandbox.fork(1)
    shell(sandbox, grow.format("b"))
    with pytest.raises(InvalidArgument, match=next(iter(setting))):
        sandbox.fork(1)


@pytest.mark.parametrize(
    ("sizes", "kept"),
    [([500, 1], 2), ([500, 1, 1, 1], 1), ([500, 50, 5, 1], 3), ([5, 1, 1, 1], 0), ([], 0)],
)
def test_small_layers_are_merged_and_large_ones_kept(sizes, kept):
    assert layers_to_keep(sizes, 3) == kept
