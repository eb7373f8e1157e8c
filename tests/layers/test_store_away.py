"""While the store is away, images that are wholly cached go on being used."""

import signal

import pytest
import requests

from libdsec import DSecContainerRunArgs, DSecFnCallArgs, Unavailable
from support.nodes import free_address, wait_until
from support.stores import new_name, noise_layer

TIMEOUT_S = 30
"""Half of the default `store_patience_s`, so that a create which waits for the store fails."""


def publish(client, directory, name, text):
    (directory / "version").write_text(text)
    client.build_layer(directory, name, at="/data")


def version_in_sandbox(node, name):
    args = DSecContainerRunArgs("debian", layers=[name])
    with node.client.run_container(args, timeout=TIMEOUT_S) as sandbox:
        return sandbox.run_shell("cat /data/version").stdout


def outages(node):
    """Return how many outages of the store have begun, and how many have ended."""
    events = [line["event"] for line in node.events()]
    return sum("the store is away" in each for each in events), events.count("the store is back")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "number"), [("cut", signal.SIGKILL), ("stalled", signal.SIGTERM)]
)
def test_cached_images_run_with_the_name_as_last_known(
    s3_node, s3_publisher, link, tmp_path, monkeypatch, fault, number
):
    monkeypatch.setenv("no_proxy", "*")
    publish(s3_publisher, tmp_path, name := new_name(), "old")
    table = {"container_image": "debian", "layers": [name], "address": free_address()}
    node = s3_node(run_code=table)
    node.client.fetch_image("debian", layers=[name])

    def versions():
        code = "print(open('/data/version').read(), end='')"
        call = DSecFnCallArgs("debian", code, layers=[name], queue_timeout=TIMEOUT_S)
        body = {"code": code, "language": "python"}
        return {
            version_in_sandbox(node, name),
            node.client.run_fncall(call).stdout,
            requests.post(f"http://{table['address']}/run_code", json=body, timeout=30).json()[
                "run_result"
            ]["stdout"],
        }

    link.set(fault)
    publish(s3_publisher, tmp_path, name, "new")
    assert versions() == {"old"}
    assert outages(node) == (1, 0)
    node.restart(number)
    assert versions() == {"old"}

    link.set(None)
    wait_until(lambda: outages(node) == (2, 1))
    assert versions() == {"new"}


def test_what_is_not_wholly_cached_or_has_been_removed_is_not_used(
    s3_node, s3_publisher, link, tmp_path
):
    partly_cached = noise_layer(s3_publisher, tmp_path / "noise")
    (directory := tmp_path / "small").mkdir()
    publish(s3_publisher, directory, removed := new_name(), "removed")
    node = s3_node()
    node.client.fetch_image("debian", layers=[removed])
    node.client.run_container(partly_cached.args).stop()
    node.client.remove_image(removed)

    link.set("cut")
    wait_until(lambda: node.run().stop() or outages(node) == (1, 0))
    for name in (partly_cached.name, removed):
        with pytest.raises(Unavailable, match="the store"):
            node.client.run_container(DSecContainerRunArgs("debian", layers=[name]), timeout=1)


@pytest.mark.slow
def test_a_directory_that_is_unmounted(store_node, own_store, starter_tarball, tmp_path):
    """A sandbox made meanwhile is an ordinary one, whose layers `gc` keeps."""
    node = store_node()
    node.client.import_image(starter_tarball, "debian")
    publish(node.client, tmp_path, "data", "cached")
    node.client.fetch_image("debian", layers=["data"])
    own_store.rename(away := own_store.with_name("away"))
    own_store.mkdir()
    node.restart()
    args = DSecContainerRunArgs("debian", layers=["data"])
    with node.client.run_container(args, timeout=TIMEOUT_S) as sandbox:
        assert sandbox.read_file("/data/version") == b"cached"
        assert not any(own_store.iterdir())

        away.rename(own_store)
        node.client.remove_image("data")
        assert node.client.gc_images().layers == 0
    assert node.client.gc_images().layers == 1
