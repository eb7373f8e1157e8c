"""Pauses, forks with and without processes, snapshots and graders."""

import hashlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsec.tools.bench.cases.vms import ask, copy_of, keeper
from libdsec import DSecContainerRunArgs, SandboxEnded
from support import images
from support.nodes import matching, qemu_of, wait_until
from support.trees import shell, tree_of

CHANGES = """
    cd /w; mv a moved; rm -r gone; mkdir gone; echo more >>linked; rm plain; ln -s /etc soft
    head -c 3M /dev/urandom >new; truncate -s 9M new; ln new twin; mkfifo pipe; chown 7:8 new
    python3 -IBSc 'import os; os.setxattr("new", "user.a", b"1")'; echo residue >/tmp/left
    echo more >>pair; rm pair
"""


@pytest.fixture(scope="module")
def base(node, scratch):
    names = ("linked", "plain", "pair")
    files = (images.file(f"w/{name}", b"old") for name in ("a/b", "gone/c", *names))
    links = (
        images.hard_link(f"w/far/{name[-1]}", f"w/{name}") for name in ("linked", "pair", "a/b")
    )
    tar = images.tar(*files, *links)
    path = scratch() / "base.tar"
    path.write_bytes(tar)
    return node.client.build_layer(path, "vm-base").name


def test_a_pause_ends_qemu_and_any_call_brings_all_back(node, sandbox):
    process = keeper(sandbox, 32)
    total = ask(process, "sum")[1]
    for count in (1, 2):
        paused = sandbox.pause()
        assert qemu_of(node, sandbox) is None
        assert paused.freed_bytes > 32 << 20 > paused.resident_bytes
        assert ask(process, "sum") == (count, total)


@pytest.mark.slow
def test_a_pause_freezes_the_cgroups_that_the_guests_programs_have_made(node, sandbox):
    """Docker makes such cgroups, beside those that aether makes for commands."""

    def ticks(vm):
        return [float(word) for word in vm.read_file("/ticks").split()]

    def await_tick(vm):
        count = len(ticks(vm))
        wait_until(lambda: len(ticks(vm)) > count)

    script = """
        set -e; mkdir /sys/fs/cgroup/own; echo 0 >/sys/fs/cgroup/own/cgroup.procs; touch /ticks
        while read -r uptime _ </proc/uptime; do echo $uptime >>/ticks; sleep .1; done &>/dev/null &
    """
    shell(sandbox, script)
    await_tick(sandbox)

    # With a file in the way, the VM cannot be suspended, as when the node's disk is full.
    (node.state / "containers/sandboxes" / sandbox.id / "asleep").touch()
    sandbox.pause()
    assert qemu_of(node, sandbox)
    time.sleep(3)
    await_tick(sandbox)
    assert max(later - earlier for earlier, later in itertools.pairwise(ticks(sandbox))) > 2.5

    with sandbox.fork(1, processes=True)[0] as fork:
        await_tick(fork)
        await_tick(sandbox)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_forks_go_on_with_the_processes_and_leave_what_they_share_unchanged(node, create):
    def templates():
        files = matching(node.state, "vms/**/seeds/new-*/memory")
        return {path: hashlib.md5(path.read_bytes()).digest() for path in files}

    parent = create(command="echo $$ >>/started; sleep 900")
    process = keeper(parent, 48)
    total = ask(process, "sum")[1]
    before = templates()
    forks = parent.fork(8, processes=True)
    copies = [copy_of(process.id, each) for each in forks]
    assert [ask(copy)[0] for copy in copies] == [1] * 8

    used = forks[0].stats().memory_bytes
    ask(copies[1], "sum")
    ask(copies[0], "free")
    shell(forks[0], "head -c 200M /dev/zero >/dev/shm/a")
    wait_until(lambda: forks[0].stats().memory_bytes > used + (150 << 20))
    shell(forks[0], "rm /dev/shm/a")
    wait_until(lambda: forks[0].stats().memory_bytes < used + (100 << 20), 60)
    assert [ask(each, "sum")[1] for each in (process, *copies[-2:])] == [total] * 3
    assert templates() == before != {}

    began = time.time()
    facts = "od -An -N8 -tx8 /dev/urandom; uname -n; wc -l </started; date +%s.%N"
    said = [shell(each, facts).split() for each in forks]
    assert len({each[0] for each in said}) == 8
    assert [each[1:3] for each in said] == [[fork.info().hostname, "1"] for fork in forks]
    assert began - 1 < float(said[0][3]) < float(said[-1][3]) < time.time()
    for each in forks:
        each.stop()


@pytest.mark.thorough
def test_a_fork_of_a_paused_vm_has_its_disks_and_no_process(create, base):
    parent = create(layers=[base], data_disk_mb=16, data_disk_path="/w/data")
    shell(parent, f"{CHANGES}\necho kept >data/file; sleep 900 &")
    parent.pause()
    with parent.fork(1)[0] as fork:
        assert parent.info().state == "paused"
        assert tree_of(fork, "/w") == tree_of(parent, "/w")
        assert shell(fork, "echo own >/w/new; ! pgrep sleep") == ""
        assert parent.stat("/w/new").size == 9 << 20


@pytest.mark.slow
def test_a_snapshot_gives_the_same_tree_to_a_container_and_a_microvm(create, client, base):
    sandbox = create(layers=[base])
    shell(sandbox, CHANGES)
    snapshot = sandbox.pack_diff("from-a-vm")
    with client.run_container(DSecContainerRunArgs(snapshot.digest)) as container:
        for copy in (container, create(snapshot.digest)):
            assert tree_of(copy, "/w") == tree_of(sandbox, "/w")
            assert shell(copy, "ls /tmp") == ""


def test_a_grader_sees_only_the_changes_that_it_asks_for(create, client, base):
    sandbox = create(layers=[base])
    shell(sandbox, "echo new >/w/a/b; echo forged >/w/plain; cp /bin/true /bin/cat")
    verdict = sandbox.verify("cat /w/a/b /w/plain /t; exit 3", paths=["/w/a"], files={"/t": "!"})
    assert (verdict.exit_code, verdict.stdout) == (3, "new\nold!")
    assert client.inspect(verdict.grader_id).backend == "microvm"

    sandbox.write_file("/w/a/conftest.py", "a hook")
    required = {"required_tests": ["test_it"], "junit_report": "/tmp/report.xml"}
    verdict = sandbox.verify("test ! -e /w/a/conftest.py", paths=["/w/a"], **required)
    assert (verdict.outcome, verdict.left_out_hooks) == ("tests_failed", ["/w/a/conftest.py"])


@pytest.mark.thorough
def test_a_snapshot_amid_uploads_takes_a_file_of_many_names_once(sandbox):
    shell(sandbox, "head -c 8M /dev/urandom >/srv/0; for n in {1..300}; do ln /srv/0 /srv/$n; done")
    with ThreadPoolExecutor() as pool:
        packing = pool.submit(sandbox.pack_diff, "many-names")
        while not packing.done():
            sandbox.write_file("/dev/shm/file", bytes(2 << 20))
    assert 8 << 20 < packing.result().size_bytes < 9 << 20


@pytest.mark.thorough
def test_a_guest_that_spoils_its_disk_earns_no_retry_by_a_fork(sandbox):
    shell(sandbox, "sync; dd if=/dev/zero of=/dev/vda bs=4k seek=1 count=64 oflag=direct")
    with pytest.raises(SandboxEnded) as caught:
        sandbox.fork(1)
    assert (caught.value.fault, caught.value.retryable) == ("agent", False)
