"""Pulls that fail. The node, the resolver and "Docker Hub" are on a private network."""

import contextlib
import json
import os
import tomllib

import pytest

from dsec.tools.harness.private_network import PrivateNetwork
from libdsec import DSecContainerRunArgs, InvalidArgument, NotFound, Unauthorized, Unavailable
from libdsec.registry_settings import registry_settings
from support import images
from support.nodes import BIN
from support.scripted_registry import ScriptedRegistry, corrupted, cut_short, page, refusal
from support.trees import write_files

HUB = "registry-1.docker.io"
UNKNOWN = refusal(404, "MANIFEST_UNKNOWN", "manifest unknown")
SETTINGS = '[[registry]]\nlocation = "docker.io"\ninsecure = true\n'


@pytest.fixture(scope="module")
def private_network(scratch):
    with contextlib.ExitStack() as stack:
        yield PrivateNetwork(scratch(), stack)


@pytest.fixture(scope="module")
def home(scratch):
    """skopeo reads its settings here, anew for each pull."""
    return scratch()


@pytest.fixture(scope="module")
def registry(private_network):
    return ScriptedRegistry(private_network)


@pytest.fixture(autouse=True)
def hub(private_network, registry, home, scratch):
    """Each test begins with a Docker Hub that works, and whose image no store has."""
    registry.publish(scratch(), images.tar(images.file("a", os.urandom(5000))))
    private_network.names[HUB] = ["127.0.0.1"]
    registry.faults = {}
    write_files(home, {".config/containers/registries.conf": SETTINGS, "auth.json": "{}"})
    return registry


@pytest.fixture(scope="module")
def node(start_node, private_network, home):
    variables = [f"HOME={home}", f"REGISTRY_AUTH_FILE={home}/auth.json"]
    command = [*private_network.on_the_host, "env", *variables, BIN / "dsecd"]
    with start_node(command=command, store=None, cache_dir=None, registries=None) as node:
        yield node


@pytest.fixture
def pull(client):
    """Ask for a name that the store has never had."""

    def pull(name="someone/image", **options):
        args = DSecContainerRunArgs(f"{name}:{os.urandom(4).hex()}")
        return client.run_container(args, **options)

    return pull


@pytest.mark.parametrize(
    ("addresses", "cause"),
    [([], "no such host"), (["198.51.100.1"], "network is unreachable")],
)
def test_a_hub_that_cannot_be_reached_is_the_platforms_fault(
    private_network, pull, addresses, cause
):
    private_network.names[HUB] = addresses
    with pytest.raises(Unavailable, match=f"{cause}.*image in the store, check its name"):
        pull("not-found")
    assert HUB in private_network.queries


@pytest.mark.parametrize(
    ("part", "fault", "kind"),
    [
        ("manifest", UNKNOWN, NotFound),
        ("manifest", refusal(401, "UNAUTHORIZED", "authentication required"), NotFound),
        ("ping", page(404, "not found"), Unavailable),
        ("ping", page(403, "Forbidden by the proxy"), Unavailable),
        ("layer", refusal(404, "BLOB_UNKNOWN", "blob not found"), Unavailable),
        ("layer", page(403, "AccessDenied"), Unavailable),
    ],
)
def test_only_an_answer_about_the_manifest_blames_the_name(hub, pull, part, fault, kind):
    hub.faults[part] = fault
    with pytest.raises(kind):
        pull("rate-limit/toomanyrequests")


@pytest.mark.parametrize(("realm", "kind"), [("127.0.0.1", Unauthorized), ("gone", Unavailable)])
def test_a_login_that_is_refused_and_one_that_cannot_be_tried(hub, pull, realm, kind):
    challenge = {"WWW-Authenticate": f'Bearer realm="http://{realm}/token"'}
    hub.faults["ping"] = lambda content: (401, challenge, b"")
    with pytest.raises(kind, match="token"):
        pull()


@pytest.mark.parametrize(("mirror", "addresses"), [("127.0.0.1:80", []), ("gone:1", ["127.0.0.1"])])
def test_an_image_is_not_missing_while_one_source_is_down(
    private_network, hub, home, pull, mirror, addresses
):
    more = f'[[registry.mirror]]\nlocation = "{mirror}"\ninsecure = true\n'
    write_files(home, {".config/containers/registries.conf": SETTINGS + more})
    private_network.names[HUB], hub.faults["manifest"] = addresses, UNKNOWN
    with pytest.raises(Unavailable, match="Mirrors also failed"):
        pull()


@pytest.mark.parametrize(("part", "fault"), [("config", corrupted), ("layer", cut_short)])
def test_a_damaged_download_is_made_again(hub, pull, part, fault):
    def once(content):
        del hub.faults[part]
        return fault(content)

    hub.faults[part] = once
    with pull() as sandbox:
        assert len(sandbox.read_file("/a")) == 5000 and not hub.faults


def test_a_download_that_is_always_corrupt_is_the_platforms_fault(hub, pull):
    hub.faults["layer"] = corrupted
    with pytest.raises(Unavailable, match="Digest did not match"):
        pull()


def test_a_missing_credential_helper_is_named(home, pull):
    helpers = dict.fromkeys(("docker.io", "index.docker.io"), "absent")
    write_files(home, {"auth.json": json.dumps({"credHelpers": helpers})})
    with pytest.raises(Unavailable, match="credential helper docker-credential-absent is missing"):
        pull()


@pytest.fixture
def build(client, tmp_path):
    return lambda text: client.build_image(write_files(tmp_path / "context", {"Dockerfile": text}))


def test_a_build_whose_registry_fails_is_the_platforms_fault(private_network, hub, build):
    hub.faults = {"layer": corrupted}
    with pytest.raises(Unavailable, match="Digest did not match"):
        build("FROM someone/to-build-on")
    hub.faults = {"manifest": UNKNOWN}
    with pytest.raises(InvalidArgument, match="manifest unknown"):
        build("FROM someone/to-build-on")
    private_network.names[HUB] = []
    with pytest.raises(Unavailable, match="no such host"):
        build("FROM someone/to-build-on")
    with pytest.raises(Unavailable, match="line 2: .*no such host"):
        build("FROM scratch\nCOPY --from=someone/tools /a /")
    with pytest.raises(InvalidArgument, match="must be lowercase"):
        build("FROM Someone/Base")


def test_a_node_pulls_from_its_mirror_where_the_hub_cannot_be_reached(
    start_node, private_network, home
):
    private_network.names[HUB] = []
    write_files(home, {".config/containers/registries.conf": ""})
    command = [*private_network.on_the_host, "env", f"HOME={home}", BIN / "dsecd"]
    settings = {"store": None, "cache_dir": None, "registries": None}
    with start_node(command=command, registry_mirrors=["http://127.0.0.1:80"], **settings) as node:
        assert len(node.run("someone/mirrored").read_file("/a")) == 5000


def test_the_nodes_unreadable_settings_are_not_the_callers_fault(home, pull):
    write_files(home, {".config/containers/registries.conf": "[["})
    with pytest.raises(Unavailable, match=r"cannot read .*registries\.conf"):
        pull()


def test_dockers_mirrors_are_the_default(tmp_path, monkeypatch):
    write_files(tmp_path, {"own": "", "docker": '{"registry-mirrors": ["http://m.test:5/"]}'})
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(tmp_path / "own"))
    monkeypatch.setattr("libdsec.registry_settings.DOCKER_SETTINGS", tmp_path / "docker")
    [added] = tomllib.loads(registry_settings())["registry"]
    assert added["mirror"] == [{"location": "m.test:5", "insecure": True}]
