"""Listing a store's names by pattern, and a page at a time."""

import shutil
import subprocess

import pytest

from dsec.tools.harness import servers
from libdsec import InvalidArgument
from support.nodes import BIN, wait_until

LONG = "registry.test/" + "long/" * 30
NAMES = ["a", "a-1", "a/b:1", "a/b:2", "a0", "b", f"{LONG}x", "z"]


def publish(client, directory, names):
    for name in names:
        client.build_layer(directory, name)


def names(listed):
    return [each.name for each in listed]


@pytest.mark.parametrize("kind", ["directory", "s3"])
def test_names_come_in_order_by_pattern_and_by_page(request, store_node, tmp_path, kind):
    settings = {}
    if kind == "s3":
        settings["store"] = servers.s3_url(request.getfixturevalue("s3_port"), "listing")
    node = store_node(**settings)
    client = node.client
    publish(client, tmp_path, NAMES[::-1])
    assert names(client.list_layers()) == NAMES and client.list_images() == []
    paged = []
    while page := names(client.list_layers(after=paged[-1] if paged else None, limit=3)):
        assert len(page) <= 3
        paged += page
    assert paged == NAMES
    assert names(client.list_layers("a")) == ["a"]
    assert names(client.list_layers("a/*", after="a/b:1")) == ["a/b:2"]
    assert names(client.list_layers("*[1x]", limit=3)) == ["a-1", "a/b:1", f"{LONG}x"]
    assert names(client.list_layers(f"{LONG}x")) == [f"{LONG}x"]
    assert client.list_layers(f"{LONG}y") == client.list_layers("é*") == []
    with pytest.raises(InvalidArgument, match="limit"):
        client.list_layers(limit=0)
    command = [BIN / "dsecctl", f"--address={node.address}", "layer", "ls", "a*", "-qn", "2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "a\na-1\n" and done.stderr.endswith("add --after a-1\n")


def test_what_a_node_of_the_first_release_changes_is_listed_right(store_node, own_store, tmp_path):
    """Such a node writes and removes the records of names, and knows nothing of the listing."""
    node = store_node()
    publish(node.client, tmp_path, ["a", "b"])
    shutil.rmtree(own_store / "listing")
    assert names(node.client.list_layers()) == ["a", "b"]

    shutil.rmtree(own_store / "listing/default")
    node.restart()
    wait_until(lambda: names(node.client.list_layers()) == ["a", "b"])

    [record] = [each for each in own_store.glob("names/*/*") if '"name": "a"' in each.read_text()]
    record.unlink()
    assert names(node.client.list_layers(limit=1)) == ["b"]
    node.client.gc_images()
    assert len([*own_store.glob("listing/default/*/*")]) == 1
