"""A drain moves paused VMs to other nodes, and creates overflow to a pool of extra nodes."""

import contextlib
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsec.tools.bench.cases.vms import ask, keeper
from libdsec import DSecContainerRunArgs, DSecMicroVMRunArgs, NoCapacity
from support.capacity import create_briefly
from support.clusters import Cluster
from support.nodes import BIN, wait_until


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_drain_moves_a_paused_vm_with_its_id_its_key_and_its_log(cluster, client, guest_kernel):
    args = DSecMicroVMRunArgs("debian", memory_limit_mb=256, key="moves", replay=True)
    sandbox = client.run_microvm(args)
    plain = client.attach(sandbox.id)
    old = cluster.node_of(sandbox)
    process = keeper(plain, 4)
    total = ask(process, "sum")[1]
    script = "echo >>/n; until [ -e /go ]; do sleep .1; done; wc -l </n"
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as on_failure:
        on_failure.callback(plain.stop)  # Otherwise the pool would wait for ever.
        waiting = pool.submit(sandbox.run_shell, script)
        wait_until(lambda: plain.exec(["test", "-e", "/n"]).exit_code == 0)
        plain.record_reward(0.5)
        plain.pause()
        try:
            assert client.drain_node(old.id) == 1
            assert cluster.node_of(plain) is not old  # The call in flight resumes it there.
            assert old.client.inspect(sandbox.id).reason == "moved"
        finally:
            client.drain_node(old.id, False)
        plain.write_file("/go", "")
        on_failure.pop_all()
    assert waiting.result().stdout == "1\n" and ask(process, "sum") == (1, total)
    with cluster.client(through=1) as other:
        again = other.run_microvm(args)
        assert (again.id, again.run_shell(script).stdout) == (sandbox.id, "1\n")
        assert [each.id for each in other.list(include_ended=True)].count(sandbox.id) == 1
        assert [each.reward for each in other.summaries() if each.id == sandbox.id] == [0.5]
    cluster.await_nodes()


@pytest.mark.timeout(240)
@pytest.mark.slow
def test_eligible_creates_overflow(scratch, storage, importer, tmp_path):
    cloud = {"store": scratch() / "store", "labels": {"overflow": "cloud"}}
    (tmp_path / "file").write_text("x")
    importer.build_layer(tmp_path, "only-at-home")
    with contextlib.ExitStack() as stack:
        nodes = [storage | {"max_sandboxes": 5}, storage | cloud]
        cluster = Cluster(scratch(), stack, nodes, coordinators=1)
        stack.enter_context(cluster.entered())
        client = stack.enter_context(cluster.client())
        sync = ["image", "sync", "--from", storage["store"], "--to", cloud["store"], "debian"]
        subprocess.run([BIN / "dsecctl", *sync], check=True, capture_output=True)

        def place(**args):
            client.list_nodes()  # Until fresh reports come, the last create may count twice.
            sandbox = client.run_container(DSecContainerRunArgs("debian", **args), timeout=60)
            assert sandbox.run_shell("echo on").stdout == "on\n"
            return cluster.nodes.index(cluster.node_of(sandbox))

        assert [place() for _ in range(7)] == [0] * 4 + [1] * 3
        assert place(layers=["only-at-home"]) == 0
        client.list_nodes()
        with pytest.raises(NoCapacity):
            create_briefly(client, DSecContainerRunArgs("debian", layers=["only-at-home"]))
        client.list_nodes()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open("http://127.0.0.1:9000") as page:
            [demand] = (x.split()[1] for x in page if x.startswith(b"dsec_cluster_overflow_demand"))
        assert float(demand) == pytest.approx(4)
