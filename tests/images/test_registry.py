import contextlib
import threading
import time

import pytest

from dsec.tools.harness.ports import reserve_ports
from libdsec import DSecContainerRunArgs, NotFound, Unauthorized, Unavailable
from support import images
from support.nodes import wait_until
from support.registry import Proxy, Registry


@pytest.fixture(scope="module")
def registry(scratch, hello_layer):
    with contextlib.closing(Registry(scratch())) as registry:
        source = images.oci_layout(scratch(), [hello_layer], compression="+gzip")
        for tag in range(6):
            registry.push(source, f"hello:{tag}")
        yield registry


@pytest.fixture
def node(new_node):
    return new_node(store=None, import_concurrency=2, registry_patience_s=20)


def test_a_real_image_runs_by_its_reference(create, registry, starter_tarball, scratch):
    top = images.tar(images.file("usr/bin/.wh.git"), images.file("app/main.py", b"print(6 * 7)"))
    source = images.oci_layout(
        scratch(), [starter_tarball.read_bytes(), top], {"WorkingDir": "/app"}, "+zstd"
    )
    sandbox = create(registry.push(source, "team/app:v1"))
    assert sandbox.run_shell("python3 main.py; command -v git").stdout == "42\n"


def test_an_image_with_one_static_program_runs_by_its_reference(client, create, registry):
    assert create(f"127.0.0.1:{registry.port}/hello:0").exec(["/hello", "a"]).stdout == "hello a"
    client.import_image(f"docker://127.0.0.1:{registry.port}/hello:1", "renamed")
    assert create("renamed").exec(["/hello", "b"]).stdout == "hello b"


def test_many_creates_share_one_pull(client, registry):
    asked = []
    with Proxy(registry, asked.append) as proxy:
        sandboxes = client.create_many([DSecContainerRunArgs(f"{proxy.host}/hello:0")] * 30)
    assert [each.exec(["/hello", ""]).exit_code for each in sandboxes] == [7] * 30
    assert [path.partition(":")[0][20:] for path in asked] == ["0", "sha256"]


def test_pulls_are_bounded_and_outlive_their_waiters(client, registry, hello_layer, tmp_path):
    asked, go_on = [], threading.Event()

    def hold(path):
        asked.append(path)
        go_on.wait(60)

    with Proxy(registry, hold) as proxy:
        all_args = [DSecContainerRunArgs(f"{proxy.host}/hello:{tag}") for tag in range(6)]
        # On a busy host, a short timeout can pass before the node has begun the import.
        for timeout in (0.2, 1, 5):
            errors = client.create_many(all_args, timeout=timeout)
            if not any("the store was being asked" in str(each) for each in errors):
                break
        for error in errors:
            assert isinstance(error, Unavailable) and "import goes on" in str(error)
        wait_until(lambda: len(asked) >= 2)
        time.sleep(1)  # for any that would wrongly start
        assert len(asked) == 2
        (tmp_path / "local.tar").write_bytes(hello_layer)
        client.import_image(tmp_path / "local.tar", "not-held-up")
        go_on.set()
        wait_until(lambda: len(client.list_images()) == 7)
    assert client.list() == []


@pytest.mark.parametrize("status", [429, 503, "hang up"])
def test_a_busy_registry_is_waited_for(client, registry, status):
    waits = set()

    def refuse_until_the_node_has_backed_off(path):
        return None if waits else status

    with Proxy(registry, refuse_until_the_node_has_backed_off) as proxy:
        client.run_container(
            DSecContainerRunArgs(f"{proxy.host}/hello:0"),
            on_progress=lambda now: "busy" in now.stage and waits.add(now.stage),
        ).stop()
    assert waits == {f"waiting for {proxy.host}, which is busy"}


def test_a_registry_that_stays_busy_is_the_platforms_fault(new_node, registry):
    client = new_node(store=None, registry_patience_s=0).client
    with Proxy(registry, lambda path: 503) as proxy, pytest.raises(Unavailable):
        client.run_container(DSecContainerRunArgs(f"{proxy.host}/hello:0"))


def test_errors_say_whose_fault_it_is(create, registry, node):
    for name in ("hello:none", "rate-limit-toomanyrequests"):
        with pytest.raises(NotFound):
            create(f"127.0.0.1:{registry.port}/{name}")
    with pytest.raises(Unavailable, match="refused"):
        create(f"127.0.0.1:{reserve_ports()}/not-found")
    with Proxy(registry, lambda path: 403) as proxy, pytest.raises(Unauthorized):
        create(f"{proxy.host}/hello:0")
    with pytest.raises(NotFound, match=r"does not pull from docker\.io.*image bootstrap"):
        create("debian")
    assert node.footprint()["files"] == []
