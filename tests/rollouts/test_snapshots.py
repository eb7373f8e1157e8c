"""Tests the two ways to copy a sandbox's files: `pack_diff` and `fork`."""

import os
import random
import signal
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsec.dsecd.backends.base import Copy
from dsec.dsecd.core.call import OwnCall
from dsec.dsecd.lifecycle import copies
from dsec.dsecd.sandboxes.sandbox import Setup, as_ended
from libdsec import (
    DSecContainerRunArgs,
    InvalidArgument,
    NoCapacity,
    SandboxEnded,
    Unavailable,
    Unsupported,
)
from support import images
from support.nodes import BIN, node_cgroups, text_or_nothing, wait_until
from support.trees import shell, tree_of

CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0)
ACL = struct.pack("<I", 2) + b"".join(
    struct.pack("<HHi", *entry)
    for entry in ((1, 6, -1), (2, 4, 1234), (4, 4, -1), (0x10, 4, -1), (0x20, 0, -1))
)
CHANGES = f"""
rm /etc/debian_version; rm -r /etc/skel; mkdir /etc/skel; echo new > /etc/skel/only
mv /etc/apt /srv/apt; echo more > /srv/apt/added; rm -r /srv/apt/apt.conf.d
echo '#' >> /usr/bin/perl
cd /srv; echo one > a; ln a b; ln -s /nowhere c; mkfifo d; touch .wh.e $'\\xff\\n'
cp /bin/true f; chown 1000:2000 f; chmod 4751 f; truncate -s 5M sparse; echo end >> sparse
python3 -Bc 'import os
os.setxattr("a", "user.note", b"\\0kept"); os.setxattr("apt", "user.directory", b"1")
os.setxattr("f", "security.capability", bytes.fromhex("{CAPABILITY.hex()}"))
os.setxattr("sparse", "system.posix_acl_access", bytes.fromhex("{ACL.hex()}"))'
"""
TOPS = ("/srv", "/etc/skel", "/etc/apt", "/usr/bin")


@pytest.fixture(params=["pack_diff", "fork"])
def copy_of(request, create, name):
    forks = []

    def copy(sandbox):
        if request.param == "pack_diff":
            return create(sandbox.pack_diff(f"{name}:{sandbox.id}").digest)
        forks.extend(sandbox.fork(1))
        return forks[-1]

    yield copy
    for each in forks:
        each.stop()


@pytest.mark.parametrize("disk_limit_mb", [None, 64])
def test_a_copy_has_the_same_tree(create, copy_of, disk_limit_mb):
    sandbox = create(disk_limit_mb=disk_limit_mb)
    shell(sandbox, CHANGES)
    tree = tree_of(sandbox, *TOPS)
    assert tree["/usr/bin/perl"][-2] == 2 and "system.posix_acl_access" in tree["/srv/sparse"][4]
    copy = copy_of(sandbox)
    assert tree_of(copy, *TOPS) == tree
    assert shell(copy, "ls /etc | grep -c -e debian_version -e '^apt$' || true") == "0\n"


def test_a_copy_keeps_the_layers_and_the_metadata_of_their_directories(
    client, create, copy_of, name, tmp_path
):
    (tmp_path / "tool").write_text("tool")
    client.build_layer(tmp_path, f"{name}-tool", at="/tmp/tools")
    copy = copy_of(create(layers=[f"{name}-tool"]))
    assert shell(copy, "stat -c %a /tmp; cat /tmp/tools/tool") == "1777\ntool"


def test_a_copy_is_of_one_moment(sandbox, copy_of):
    shell(sandbox, "mkdir /srv/a; head -c 30M /dev/urandom > /srv/m")
    writer = "for ((n = 0; ; n++)); do echo $n >> /srv/a/count; echo $n >> /srv/z; done"
    with sandbox.spawn(["bash", "-c", writer]):
        wait_until(lambda: sandbox.run_shell("test -s /srv/z").exit_code == 0)
        copy = copy_of(sandbox)
        size = sandbox.stat("/srv/z").size
        wait_until(lambda: sandbox.stat("/srv/z").size > size)
    first, last = (copy.read_file(path).count(b"\n") for path in ("/srv/a/count", "/srv/z"))
    assert first - last in (0, 1)


def test_a_chain_can_be_longer_than_a_stack(create, copy_of, request):
    sandbox = create()
    rounds = 140 if request.config.getoption("thorough") else 20
    for number in range(rounds):
        shell(sandbox, f"cd /srv; echo {number} >> log; touch {number}; rm -f ./{number - 2}")
        if number == 1:
            shell(sandbox, "rm /etc/debian_version")
        earlier, sandbox = sandbox, copy_of(sandbox)
        earlier.stop()
    assert shell(sandbox, "ls /srv /etc/debian_v* 2>/dev/null || true").split() == [
        *("/srv:", str(rounds - 2), str(rounds - 1), "log")
    ]
    assert sandbox.read_file("/srv/log").split() == [b"%d" % n for n in range(rounds)]
    assert (
        1 < int(shell(sandbox, "grep '^overlay / ' /proc/mounts | grep -o /layers/ | wc -l")) <= 17
    )


def test_what_cannot_be_copied_is_refused_and_the_sandbox_goes_on(sandbox, copy_of):
    shell(sandbox, "truncate -s 1T /srv/huge")
    with pytest.raises(InvalidArgument, match="/srv/huge.*max_image_mb"):
        copy_of(sandbox)
    shell(sandbox, "rm /srv/huge; mkdir -p /srv/$(printf 'd/%.0s' {1..300})")
    with pytest.raises(InvalidArgument, match="256 directories deep"):
        copy_of(sandbox)
    sandbox.stop()
    with pytest.raises(SandboxEnded):
        copy_of(sandbox)


def test_residue_is_dropped_and_reported(sandbox, create, name):
    files = {
        "/tmp/build/answer": None,
        "/root/.bash_history": "history",
        "/home/ann/.ssh/id_ed25519": "credentials",
        "/root/.netrc": "credentials",
        "/solution/patch": None,
        "/srv/app/x.pyc": "exclude",
        "/etc/issue": "exclude",
    }
    kept = ("/srv/app/x.py", "/home/ann/.ssh/config", "/var/tmp/model/weights", "/srv/.npmrc")
    for path in (*files, *kept, "/var/tmp/model/other"):
        sandbox.write_file(path, "builder")
    shell(
        sandbox,
        "rm /etc/issue.net; python3 -Bc 'from socket import *; socket(AF_UNIX).bind(\"/srv/s\")'",
    )
    exclude = ["/solution", "*.pyc", "/etc/issue*"]
    snapshot = sandbox.pack_diff(name, exclude=exclude, keep=["/var/tmp/**/weights"])
    assert snapshot.dropped == {path: why for path, why in files.items() if why} | {
        "/tmp/build": "temporary",
        "/solution": "exclude",
        "/srv/s": "socket",
        "/var/tmp/model/other": "temporary",
    }
    copy = create(name)
    found = shell(copy, "grep -rlx builder /tmp /var/tmp /root /home /srv /etc")
    assert sorted(found.split()) == sorted(kept)
    assert shell(copy, "ls -A /tmp; ls /etc/issue*; test ! -e /solution") == "/etc/issue\n"
    [fork] = sandbox.fork(1)
    with fork:
        assert fork.read_file("/tmp/build/answer") == b"builder"
        assert fork.pack_diff(name, exclude=exclude).dropped_count == snapshot.dropped_count - 1


def test_a_dropped_directory_does_not_bring_back_what_was_deleted(sandbox, create, name):
    shell(sandbox, "rm -r /etc/skel; mkdir /etc/skel; touch /etc/skel/x; rm /etc/pam.d/su")
    sandbox.pack_diff(name, exclude=["/etc/skel", "pam.d"])
    shell(create(name), "test ! -e /etc/skel; test ! -e /etc/pam.d/su; test -e /etc/pam.d/other")


def test_later_snapshots_store_only_what_is_new_and_run_on_other_nodes(sandbox, name, new_node):
    sandbox.write_file("/srv/large", data := random.randbytes(8 << 20))
    first = sandbox.pack_diff(f"{name}:1")
    sandbox.write_file("/srv/small", random.randbytes(100_000))
    second = sandbox.pack_diff(f"{name}:2")
    assert first.stored_bytes > 8 << 20 and 100_000 < second.stored_bytes < 120_000
    assert sandbox.pack_diff(f"{name}:3").stored_bytes == 0
    sandbox.stop()
    other = new_node(cache_dir=None, lazy_load=True).client
    with other.run_container(DSecContainerRunArgs(f"{name}:2")) as copy:
        assert copy.read_file("/srv/large") == data


def test_a_snapshot_keeps_the_images_settings_and_not_the_sandboxs(client, create, name, tmp_path):
    source = images.oci_layout(tmp_path, [images.tar(images.file("a"))], {"WorkingDir": "/w"})
    client.import_image(source, name)
    sandbox = create(name, env={"TOKEN": "private"})
    client.remove_image(name)
    snapshot = sandbox.pack_diff(name)
    assert client.inspect_image(snapshot.digest).image.config == {"WorkingDir": "/w"}


@pytest.mark.parametrize(
    "given", [{"name": "no good"}, {"exclude": "/a"}, {"exclude": [""]}, {"keep": ["../x"]}]
)
def test_bad_arguments(sandbox, given):
    with pytest.raises(InvalidArgument):
        sandbox.pack_diff(**{"name": "fine"} | given)


def test_forks_are_independent_and_have_the_parents_settings(node, client, create, name):
    health = {"command": "cp /srv/note /srv/seen; touch /dev/up", "healthcheck": "test -e /dev/up"}
    parent = create(job=name, env={"A": "b"}, memory_limit_mb=99, **health)
    parent.write_file("/srv/note", "parent")
    parent.pause()
    forks = parent.fork(3)
    assert parent.info().state == "paused"
    parent.stop()
    for number, fork in enumerate(forks):
        shell(fork, f"echo {number} >> /srv/note")
    for number, fork in enumerate(forks):
        info = fork.info()
        assert (info.parent, info.memory_limit_mb, info.state) == (parent.id, 99, "running")
        said = shell(fork, "cat /srv/seen /srv/note; echo $A $HOSTNAME")
        assert said == f"parentparent{number}\nb {fork.info().hostname}\n"
    assert client.stop_job(name) == 3
    wait_until(lambda: not os.listdir(node.state / "forks"))


def test_a_fork_that_cannot_be_whole_leaves_nothing(new_node):
    node = new_node(max_sandboxes=3)
    parent = node.client.run_container(DSecContainerRunArgs("debian"))
    with pytest.raises(Unsupported, match="processes"):
        parent.fork(1, processes=True)
    with pytest.raises(InvalidArgument, match="count"):
        parent.fork(0)
    with pytest.raises(NoCapacity, match="no room"):
        parent.fork(3, timeout=5)  # long enough to copy the changes, also on a busy host
    assert [each.id for each in node.client.list()] == [parent.id]
    wait_until(lambda: not os.listdir(node.state / "forks"))


def test_a_fork_does_not_inherit_the_end_of_its_parent(sandbox):
    """The parent is thawed, and so can end, while its copy is still being made into a layer."""
    ended = as_ended(sandbox.info(), "disk_full", "agent", "it wrote too much")
    call = OwnCall(bytes(16))
    spec = copies.for_fork(ended, Setup({}, "", None, None), Copy(), call, bytes(16), "f" * 32)
    assert (spec.info.state, spec.info.ended_at) == ("running", None)
    assert (spec.info.reason, spec.info.fault, spec.info.detail) == (None, None, None)


def test_forks_can_be_copied_after_a_restart(new_node, name):
    node = new_node(cache_dir=None, lazy_load=True)
    parent = node.client.run_container(DSecContainerRunArgs("debian", disk_limit_mb=32))
    shell(parent, "echo 1 > /srv/first")
    [fork] = parent.fork(1)
    shell(fork, "echo 2 > /srv/second")
    parent.stop()
    node.restart()
    fork = node.client.attach(fork.id)
    with ThreadPoolExecutor() as pool:
        packing, [grandchild] = pool.submit(fork.pack_diff, name), fork.fork(1)
    for each in (
        grandchild,
        node.client.run_container(DSecContainerRunArgs(packing.result().name)),
    ):
        assert shell(each, "cat /srv/*") == "1\n2\n"


def test_what_was_scrubbed_or_deleted_stays_away_and_patterns_follow_links(sandbox, create, name):
    shell(sandbox, "echo secret > /root/.netrc; mkdir /srv/d; touch /srv/d/x /srv/gone")
    parent = create(sandbox.pack_diff(f"{name}:1", keep=["*"]).name)
    shell(parent, "rm /srv/gone")
    with parent.fork(1)[0] as fork:
        shell(fork, ": > /root/.netrc; rm -r /srv/d; touch /srv/d /srv/gone /bin/solver")
        fork.pack_diff(name, exclude=["/srv/*", "/bin/solver"])
    shell(create(name), "for p in /root/.netrc /srv/{d,gone} /bin/solver; do test ! -e $p; done")


def test_a_restart_in_the_middle_of_a_copy_leaves_the_sandbox_running(new_node):
    node = new_node()
    sandbox = node.client.run_container(DSecContainerRunArgs("debian"))
    shell(sandbox, "truncate -s 1 /srv/{1..20000}; sleep 600 &")
    [freeze] = [
        f"{each}/cgroup.freeze"
        for each in node_cgroups(node.id)
        if each.endswith(sandbox.id) and os.path.exists(f"{each}/cgroup.freeze")
    ]
    command = [BIN / "dsecctl", f"--address={node.address}", "fork", sandbox.id]
    with subprocess.Popen(command) as trainer:
        wait_until(lambda: text_or_nothing(freeze) == "1\n")
        node.stop(signal.SIGKILL)
        trainer.kill()
    node.start()
    sandbox = node.client.attach(sandbox.id)
    assert sandbox.info().state == "running"
    with pytest.raises(Unavailable, match="left frozen"):  # for its background process
        sandbox.run_shell("true")
    assert sandbox.run_shell("sleep 9", timeout=0.1).outcome == "timed_out"
