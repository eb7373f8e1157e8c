"""What a node fetches, what it keeps, and what it mounts."""

import contextlib
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from libdsec import NoCapacity
from support.nodes import wait_until
from support.signals import thread_held
from support.stores import MIB, checksums, noise_layer

FETCHED = "dsec_layer_fetched_bytes_total"


@pytest.fixture
def data(importer, tmp_path):
    return noise_layer(importer, tmp_path, (MIB,) * 24)


def state_of(node, data):
    return node.client.inspect_image("debian", layers=[data.name]).layers[-1]


def is_in_page_cache(node, name):
    [path] = Path(f"/proc/{node.pid}/root{node.state}/layers").glob(f"*/data/{name}")
    return subprocess.check_output(["fincore", "-bnro", "RES", path]) == b"%d\n" % MIB


def file_of(node, data, storage):
    [path] = storage["cache_dir"].glob(f"{state_of(node, data).digest[7:]}.*")
    return path


def test_only_what_is_read_is_fetched(lazy_node, data):
    node = lazy_node()
    assert state_of(node, data).cached_bytes == 0
    sandbox = node.client.run_container(data.args)
    assert len(sandbox.list_dir("/data")) == 24 and node.metric(FETCHED) < 10_000
    assert checksums(sandbox, [7]) == [data.sums[7]]
    assert MIB < node.metric(FETCHED) < data.size / 3
    wait_until(lambda: MIB < state_of(node, data).cached_bytes < data.size / 3)
    assert state_of(node, data).mounted == "lazy"
    assert node.metric("dsec_layer_misses_total") and node.metric("dsec_layer_hits_total")
    assert node.metric("dsec_layer_fetch_seconds_count") > 1


def test_misses_share_a_fetch_and_neighbours_come_together(s3_node, s3_publisher, link, tmp_path):
    data = noise_layer(s3_publisher, tmp_path, (30_000,) * 400)
    link.delay_s = 0.02
    node = s3_node()
    sandboxes = node.client.create_many([data.args] * 8)
    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(checksums, sandboxes)] == [data.sums] * 8
    assert data.size < node.metric(FETCHED) < 1.1 * data.size
    assert node.metric("dsec_layer_fetch_seconds_count") < 50


def test_the_cache_survives_restarts_and_is_checked_again(lazy_node, data, storage):
    node = lazy_node()
    with node.client.run_container(data.args) as sandbox:
        checksums(sandbox, range(5))  # With the read-ahead, that is still under half of the layer.
    wait_until(lambda: state_of(node, data).cached_bytes > 9 * MIB)
    node.client.forget_prefetch("debian", layers=[data.name])
    path = file_of(node, data, storage)
    node.stop()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"damage", 2 * MIB + MIB // 2)
    node.start()
    with node.client.run_container(data.args) as sandbox:
        assert checksums(sandbox, range(4)) == data.sums[:4]
    assert 0 < node.metric(FETCHED) < MIB


def test_a_whole_layer_is_mounted_without_fuse(lazy_node, data, storage):
    node = lazy_node()
    stages = []
    node.client.fetch_image(data.name, on_progress=lambda now: stages.append(now.stage))
    assert "fetching" in stages
    with node.client.run_container(data.args) as sandbox:
        assert checksums(sandbox) == data.sums
        assert state_of(node, data).mounted == "whole"
    assert node.metric("dsec_layer_hits_total") == 0

    path = file_of(node, data, storage)
    node.stop()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"damage", 5 * MIB)
    node.start()
    assert checksums(node.client.run_container(data.args)) == data.sums
    assert 0 < node.metric(FETCHED) < MIB


def test_a_layer_that_has_all_been_read_becomes_whole(lazy_node, data):
    node = lazy_node(unmount_after_s=0)
    with node.client.run_container(data.args) as sandbox:
        checksums(sandbox)
    wait_until(lambda: (now := state_of(node, data)).cached_bytes == now.size_bytes)
    wait_until(lambda: state_of(node, data).mounted is None)
    assert checksums(node.client.run_container(data.args)) == data.sums
    assert state_of(node, data).mounted == "whole"


@pytest.mark.parametrize("shards", [1, 2])
def test_a_layer_that_becomes_whole_in_use_is_mounted_directly_for_new_sandboxes(
    lazy_node, data, shards
):
    node = lazy_node(shards=shards)
    earlier = node.client.create_many([data.args] * 4)
    node.client.fetch_image(data.name)
    unread = iter(range(1, len(data.sums)))

    def one_that_needs_no_server():
        time.sleep(1.1)  # the node looks once a second
        hits = node.metric("dsec_layer_hits_total")
        sandbox, number = node.client.run_container(data.args), next(unread)
        assert checksums(sandbox, [number]) == [data.sums[number]]
        return node.metric("dsec_layer_hits_total") == hits and sandbox

    later = wait_until(one_that_needs_no_server, timeout=60)
    assert state_of(node, data).mounted == "whole"
    assert checksums(earlier[0], [0]) == data.sums[:1]
    os.kill(node.layer_server(), signal.SIGKILL)
    wait_until(lambda: {each.info().reason for each in earlier} == {"layers_lost"})
    assert checksums(later) == data.sums


def times_open(node, digest):
    """Count the layer server's descriptors of a layer's file."""
    count = 0
    for file in Path(f"/proc/{node.layer_server()}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += digest in os.readlink(file)
    return count


def test_unused_layers_are_unmounted(lazy_node, data):
    def held():
        return node.metric("dsec_layers_mounted"), times_open(node, digest)

    node = lazy_node(unmount_after_s=0)
    digest = state_of(node, data).digest[7:]
    first, second = node.client.create_many([data.args] * 2)
    first.stop()
    assert checksums(second, [0]) == data.sums[:1] and held() == (2, 1)
    second.stop()
    wait_until(lambda: held() == (0, 0))
    # The metric stops counting a layer before that has been unmounted.
    wait_until(lambda: " erofs " not in Path(f"/proc/{node.pid}/mountinfo").read_text())


def test_the_least_recently_used_layer_makes_room(store_node, hello_layer, tmp_path):
    node = store_node(lazy_load=True, cache_mb=30)
    layers = [noise_layer(node.client, tmp_path, (10 * MIB,)) for _ in range(3)]
    for layer in layers:
        node.client.fetch_image(layer.name)
    found = [node.client.inspect_image(layer.name).layers[0] for layer in layers]
    assert [each.cached_bytes // each.size_bytes for each in found] == [0, 1, 1]
    with pytest.raises(NoCapacity, match="cache_mb"):
        node.client.fetch_image(layers[0].name, layers=[each.name for each in layers[1:]])


def test_a_first_run_is_recorded_and_fetched_ahead_on_another_node(lazy_node, data, scratch):
    first = lazy_node()
    assert state_of(first, data).prefetch_chunks is None
    with first.client.run_container(data.args) as sandbox:
        checksums(sandbox, [3, 20, 11])
    assert 12 <= wait_until(lambda: state_of(first, data).prefetch_chunks) < 24

    second = lazy_node(cache_dir=None)
    sandbox = second.client.run_container(data.args)
    wait_until(lambda: state_of(second, data).cached_bytes > 3 * MIB)
    wait_until(lambda: is_in_page_cache(second, "011"))
    assert state_of(second, data).cached_bytes < 7 * MIB and not is_in_page_cache(second, "000")
    assert checksums(sandbox, [3, 20, 11, 0]) == [data.sums[n] for n in (3, 20, 11, 0)]

    second.client.forget_prefetch("debian", layers=[data.name])
    assert state_of(first, data).prefetch_chunks is None


def test_a_cached_chunk_is_read_while_the_servers_python_stands_still(lazy_node, data):
    node = lazy_node(unmount_after_s=0)
    with node.client.run_container(data.args) as sandbox:
        checksums(sandbox, [0, 1])
    wait_until(lambda: not times_open(node, state_of(node, data).digest[7:]))
    node.stop()  # What was verified in this boot need not be verified again.
    node.start()
    sandbox = node.client.run_container(data.args)
    sandbox.run_shell("stat /data/*; sha256sum /dev/null")
    with thread_held(node.layer_server()):
        assert checksums(sandbox, [0], timeout=20) == data.sums[:1]


def test_a_write_to_a_partial_file_in_use_is_not_sealed_in(lazy_node, data, storage):
    node = lazy_node()
    sandbox = node.client.run_container(data.args)
    checksums(sandbox, [0])
    wait_until(lambda: state_of(node, data).cached_bytes > 3.5 * MIB)
    time.sleep(0.5)  # until the chunks that are fetched ahead have been written too
    with file_of(node, data, storage).open("r+b") as file:
        os.pwrite(file.fileno(), b"damage", MIB // 2)
    node.client.fetch_image(data.name)
    node.stop()
    node.start()
    assert checksums(node.client.run_container(data.args)) == data.sums
    assert state_of(node, data).mounted == "whole"


def test_a_layer_that_is_mostly_read_is_completed(lazy_node, data):
    node = lazy_node()
    sandbox = node.client.run_container(data.args)
    checksums(sandbox, range(13, 0, -1))  # backwards, so that little is fetched ahead
    wait_until(lambda: (now := state_of(node, data)).cached_bytes == now.size_bytes)
    assert node.metric(FETCHED) < 1.1 * data.size
