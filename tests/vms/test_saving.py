"""VMs that outlive their daemon, and go on under another."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsec.tools.bench.cases.vms import ask, copy_of, keeper
from libdsec import DSecMicroVMRunArgs, InvalidArgument, SandboxLost
from libdsec.sync import DSecClient
from support.nodes import free_address, qemu_of, wait_until
from support.trees import shell


@pytest.mark.timeout(240)
@pytest.mark.slow
def test_a_new_daemon_takes_over_running_and_paused_vms(new_node):
    node = new_node()
    args = DSecMicroVMRunArgs("debian", key="kept")
    with DSecClient(node.address) as client, ThreadPoolExecutor() as pool:
        busy, paused = client.create_many([args, DSecMicroVMRunArgs("debian")])
        process = keeper(paused, 8)
        total = ask(process, "sum")[1]
        paused.pause()
        script = "echo ran >>/runs; until [ -e /go ]; do sleep .05; done; cat /runs -; exit 5"
        data = os.urandom(3 << 20)
        running = pool.submit(busy.run_shell, script, stdin=data)
        wait_until(lambda: busy.exec(["test", "-e", "/runs"]).exit_code == 0)
        node.restart()
        busy.write_file("/go", "")
        assert (running.result().exit_code, running.result().stdout_bytes) == (5, b"ran\n" + data)
        assert (paused.info().state, qemu_of(node, paused)) == ("paused", None)
        assert ask(process, "sum") == (1, total)
        assert any(script in str(step.arguments) for step in client.trajectory(busy.id))


@pytest.fixture(scope="module")
def saved(node):
    with node.microvm(memory_limit_mb=512) as sandbox:
        process = keeper(sandbox, 160)
        total = ask(process, "sum")[1]
        shell(sandbox, "echo kept >/note")
        sandbox.pause()
        sandbox.save("halfway")
        assert sandbox.info().state == "paused"
    return process.id, total


def restored(node, saved):
    sandbox = node.client.restore("halfway")
    process = copy_of(saved[0], sandbox)
    assert ask(process)[0] == 1
    return sandbox, process


@pytest.mark.timeout(240)
def test_another_daemon_goes_on_before_the_memory_has_arrived(new_node, saved):
    node = new_node(cache_dir=None, lazy_load=True, metrics_address=free_address())
    sandbox, process = restored(node, saved)
    assert node.metric("dsec_layer_fetched_bytes_total") < 80 << 20
    sandbox.pause()
    assert ask(process, "sum") == (2, saved[1])
    assert node.metric("dsec_layer_fetched_bytes_total") > 160 << 20
    assert shell(sandbox, "cat /note; uname -n").split() == ["kept", sandbox.info().hostname]
    with pytest.raises(InvalidArgument, match="saved VM"):
        node.microvm("halfway")


@pytest.mark.timeout(240)
@pytest.mark.thorough
def test_memory_that_cannot_be_read_loses_the_vm(new_node, saved, store, scratch):
    own = scratch() / "store"
    shutil.copytree(store, own, copy_function=os.link)
    node = new_node(store=own, cache_dir=None, lazy_load=True, store_patience_s=0.5)
    sandbox, process = restored(node, saved)
    shutil.rmtree(own / "packs")
    with pytest.raises(SandboxLost) as caught:
        ask(process, "sum")
    assert (caught.value.reason, sandbox.info().fault) == ("vm_lost", "platform")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_restored_vms_disk_is_read_on_demand_and_its_copies_have_all_of_it(node, new_node):
    with node.microvm(memory_limit_mb=128) as sandbox:
        shell(sandbox, "head -c 1M /dev/urandom >/piece; echo old >/changed; echo gone >/deleted")
        pieces = "for n in {1..120}; do echo $n; cat /piece; done"  # so that no chunk is repeated
        total = shell(sandbox, f"({pieces}) | tee /large | cksum")
        shell(sandbox, "sync; echo 3 >/proc/sys/vm/drop_caches")
        sandbox.save("with-a-disk")
    other = new_node(cache_dir=None, lazy_load=True)
    sandbox = other.client.restore("with-a-disk")
    shell(sandbox, "echo new >/changed; rm /deleted; sync")
    [disk] = other.state.glob(f"containers/sandboxes/{sandbox.id}/disk-0.qcow2")
    assert disk.stat().st_blocks * 512 < 10 << 20
    sandbox.pause()
    other.restart()
    sandbox = other.client.attach(sandbox.id)
    [fork] = sandbox.fork(1)
    sandbox.pause()
    sandbox.save("saved-again")
    check = "echo 3 >/proc/sys/vm/drop_caches; test ! -e /deleted; cat /changed; cksum </large"
    for copy in (fork, other.client.restore("saved-again")):
        assert shell(copy, check) == f"new\n{total}"
