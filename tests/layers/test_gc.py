"""`image gc` removes all that nothing needs, and nothing else."""

import hashlib
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from dsec.lazyfs.store import gc, leases
from dsec.lazyfs.store.access import Store
from dsec.lazyfs.store.objects import SWEEPS
from dsec.tools.harness import servers
from libdsec import Collected, DSecContainerRunArgs, NotFound, Unavailable, Unsupported
from support.nodes import wait_until
from support.stores import MIB, noise_layer, stored_bytes


def is_whole(sandbox, data):
    sums = [hashlib.sha256(sandbox.read_file(line[66:-1])).hexdigest() for line in data.sums]
    return sums == [line[:64] for line in data.sums]


def alone(data):
    return DSecContainerRunArgs(data.name)


def test_all_that_has_no_name_goes(store_node, own_store, tmp_path):
    client = store_node(lazy_load=True).client
    kept, dropped = (noise_layer(client, tmp_path) for _ in range(2))
    with client.run_container(alone(dropped)) as sandbox:
        sandbox.read_file("/data/000")
    assert client.gc_images() == Collected(0, 0, 0)
    client.remove_image(dropped.name)
    (own_store / "packs/notes.txt").write_text("not ours")
    planned = client.gc_images(dry_run=True)
    assert stored_bytes(own_store) > 24 * MIB
    assert client.gc_images() == planned and (planned.layers, planned.packs) == (1, 1)
    with pytest.raises(NotFound):
        client.run_container(DSecContainerRunArgs(dropped.digest))
    with client.run_container(alone(kept)) as sandbox:
        assert is_whole(sandbox, kept)
    client.remove_image(kept.name)
    wait_until(lambda: client.gc_images().layers)
    left = sorted(path.name for path in own_store.rglob("*") if path.is_file())
    assert left == ["complete", "format", "notes.txt"]


@pytest.mark.parametrize("daemon", ["running", "killed", "restarted"])
def test_a_live_sandbox_on_another_node_keeps_its_layers(store_node, tmp_path, daemon):
    user, collector = store_node(lazy_load=True), store_node().client
    data = noise_layer(collector, tmp_path)
    sandbox_id = user.client.run_container(alone(data)).id
    if daemon != "running":
        user.stop(signal.SIGKILL)
    if daemon == "restarted":
        user.start()
    collector.remove_image(data.name)
    assert collector.gc_images().layers == 0
    if daemon == "killed":
        user.start()
    with user.client.attach(sandbox_id) as sandbox:
        assert is_whole(sandbox, data)
    wait_until(lambda: user.client.gc_images().layers)


@pytest.mark.slow
def test_a_publish_in_progress_keeps_its_packs(new_node, s3_port, link, tmp_path):
    def on(port):
        return new_node(store=servers.s3_url(port, tmp_path.name), cache_dir=None).client

    publisher, collector = on(link.to(s3_port)), on(s3_port)
    link.bytes_per_s, link.delay_s = 50e6, 0.05
    with ThreadPoolExecutor() as pool:
        publishing = pool.submit(noise_layer, publisher, tmp_path, (20 * MIB,) * 3)
        while not publishing.done():
            assert collector.gc_images() == Collected(0, 0, 0)
    data = publishing.result()
    assert is_whole(collector.run_container(alone(data)), data)


def test_a_create_waits_for_a_sweep_of_its_layer(store_node, own_store, tmp_path):
    client = store_node().client
    data = noise_layer(client, tmp_path, [10])
    key = f"layers/{client.inspect_image(data.name).layers[0].digest[7:]}"
    sweep = own_store / "sweeps/collector/1"
    sweep.parent.mkdir(parents=True)
    sweep.write_text(json.dumps({"format": 1, "expires_at": time.time() + 99, "keys": [key]}))
    with pytest.raises(Unavailable, match="timeout"):
        client.run_container(alone(data), timeout=1)
    sweep.unlink()
    assert is_whole(client.run_container(alone(data)), data)


def test_what_a_dead_writer_left_goes_when_its_lease_ends(store_node, own_store):
    client, writer = store_node().client, "ab" * 16
    pack, lease = own_store / f"packs/ab/{writer}-0", own_store / f"leases/{writer}/1"
    for path in (pack, lease):
        path.parent.mkdir(parents=True)
    pack.write_text("chunks")
    for seconds, packs in ((99, 0), (-1, 1)):
        lease.write_text(json.dumps({"format": 1, "expires_at": time.time() + seconds, "keys": []}))
        assert client.gc_images().packs == packs
    assert not pack.exists() and not lease.exists()


def test_nothing_goes_while_a_name_cannot_be_read(store_node, own_store, tmp_path):
    client = store_node(store_patience_s=3).client  # This limits the sound calls too.
    noise_layer(client, tmp_path, [MIB])
    [name] = own_store.glob("names/*/*")
    name.write_text("{")
    with pytest.raises(Unavailable, match=f"{name.name} is corrupt"):
        client.gc_images()
    assert stored_bytes(own_store) > MIB


def test_the_lease_of_a_writer_whose_clock_is_behind_holds(store_node, own_store):
    client, writer = store_node().client, "ab" * 16
    writers_time = time.time() - 86400
    pack = own_store / f"packs/ab/{writer}-0"
    lease = own_store / f"leases/{writer}/{int(writers_time * 1e9):020}"
    for path in (pack, lease):
        path.parent.mkdir(parents=True)
    pack.write_text("chunks")
    lease.write_text(json.dumps({"format": 1, "expires_at": writers_time + 3600, "keys": []}))
    assert client.gc_images().packs == 0
    os.utime(lease, (0, time.time() - 3601))
    assert client.gc_images().packs == 1


@pytest.mark.parametrize(("skew_s", "said"), [(7200, "ahead of"), (-7200, "behind")])
def test_a_node_whose_clock_is_wrong_removes_nothing_and_heeds_sweeps(
    store_node, own_store, tmp_path, monkeypatch, skew_s, said
):
    client = store_node().client
    client.remove_image(noise_layer(client, tmp_path, [MIB]).name)
    true_time = time.time

    async def with_a_wrong_clock():
        store = Store(f"file://{own_store}", 30)
        async with leases.leased(store, SWEEPS, "other", leases.SWEEP_LIFE_S):
            monkeypatch.setattr(time, "time", lambda: true_time() + skew_s)
            assert "other" in (await leases.read_all(store, SWEEPS))[0]
            with pytest.raises(Unsupported, match=rf"clock is 7\d+ s {said} the store's"):
                await gc.collect(store, dry_run=False)
            monkeypatch.undo()

    trio.run(with_a_wrong_clock)
    assert client.gc_images().packs == 1
