"""What goes into the store: shared chunks, shared bases, and many writers at once."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from libdsec import DSecContainerRunArgs
from support import images
from support.images import file, tar
from support.stores import MIB, stored_bytes


def read(client, name, path):
    with client.run_container(DSecContainerRunArgs(name)) as sandbox:
        return sandbox.read_file(path)


def test_a_new_version_stores_only_what_changed(store_node, own_store, tmp_path):
    client = store_node().client
    chance = random.Random(0)
    for number in range(600):
        (tmp_path / str(number)).write_bytes(chance.randbytes(chance.choice([900, 9000, 200_000])))
    client.build_layer(tmp_path, "work:v1")
    first = stored_bytes(own_store)
    assert len([*own_store.glob("packs/*/*")]) == 2 and first > 35 * MIB
    client.build_layer(tmp_path, "again")
    assert stored_bytes(own_store) == first
    (tmp_path / "300").write_bytes(b"changed")
    (tmp_path / "0-new").write_bytes(b"added")
    client.build_layer(tmp_path, "unrelated-name", at="/moved")
    assert stored_bytes(own_store) - first < MIB
    client.remove_image("work:v1")
    client.remove_image("again")
    client.gc_images()
    for name in ("0-new", "299", "300", "599"):
        assert read(client, "unrelated-name", f"/moved/{name}") == (tmp_path / name).read_bytes()


def test_zeros_and_repeats_take_no_room(store_node, own_store, tmp_path):
    client = store_node().client
    files = {"a": (same := os.urandom(MIB)), "b": same, "zeros": bytes(20 * MIB) + b"end"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    client.build_layer(tmp_path, "sparse")
    assert stored_bytes(own_store) < 1.1 * MIB
    assert {name: read(client, "sparse", f"/{name}") for name in files} == files


@pytest.mark.slow
def test_small_layers_merge_and_a_base_stays_shared(store_node, own_store, tmp_path):
    client = store_node().client
    base = [tar(file("small")), tar(file("base", os.urandom(9 * MIB)))]
    base += [tar(file("runtime", os.urandom(9 * MIB)), file(".wh.small"))]
    digests = []
    for name in "ab":
        steps = [tar(file(f"steps/{n}", name.encode())) for n in range(150)]
        client.import_image(images.oci_layout(tmp_path / name, base + steps), name)
        digests.append([layer.digest for layer in client.inspect_image(name).layers])
    assert len(digests[0]) == 4 and digests[0][:3] == digests[1][:3] != digests[1][1:]
    assert stored_bytes(own_store) < 19 * MIB
    with client.run_container(DSecContainerRunArgs("b")) as sandbox:
        assert len(sandbox.list_dir("/steps")) == 150 and sandbox.read_file("/steps/0") == b"b"
        assert {"base", "small"} & {each.name for each in sandbox.list_dir("/")} == {"base"}


@pytest.mark.slow
def test_many_writers_and_collectors_leave_every_name_whole(store_node, tmp_path):
    clients = [store_node().client for _ in range(3)]
    shared = os.urandom(MIB)

    def publish(number):
        client = clients[number % 3]
        for version in range(3):
            source = tmp_path / f"{number}.tar"
            source.write_bytes(tar(file("shared", shared), file("own", b"%d" % version * 99)))
            for name in (f"own-{number}", "contested"):
                client.build_layer(source, name)
            assert read(clients[version], f"own-{number}", "/own") == b"%d" % version * 99

    with ThreadPoolExecutor(5) as pool:
        writers = [pool.submit(publish, number) for number in range(4)]
        while not all(each.done() for each in writers):
            random.choice(clients).gc_images()
        for each in writers:
            each.result()
    fresh = store_node().client
    fresh.gc_images()
    assert [read(fresh, each.name, "/shared") for each in fresh.list_layers()] == [shared] * 5
