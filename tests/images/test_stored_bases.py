"""Imports of images whose lower layers the store has already."""

import contextlib
import gzip
import http.server
import os
import random
import shutil
import socketserver
import threading

import pytest

from libdsec import DSecContainerRunArgs, InvalidArgument
from support import images
from support.images import directory, file, hard_link, symlink, tar
from support.registry import Proxy, Registry
from support.stores import MIB, new_name


def large(name):
    """Return a file that is large enough for its archive to be a layer of its own."""
    return file(name, os.urandom(4096) + bytes(9 * MIB))


@pytest.fixture(scope="module")
def registry(scratch):
    with contextlib.closing(Registry(scratch())) as registry:
        yield registry


@pytest.fixture
def push(registry, scratch):
    """Return a function that pushes archives, and returns the image's name and their blobs."""

    def push(*archives, **options):
        source = images.oci_layout(path := scratch(), archives, compression="+gzip", **options)
        registry.push(source, name := new_name())
        blobs = {}
        for blob in (path / "blobs/sha256").iterdir():
            with contextlib.suppress(gzip.BadGzipFile):
                blobs[gzip.decompress(blob.read_bytes())] = blob.name
        return name, [blobs[archive] for archive in archives]

    return push


@pytest.fixture
def client(new_node):
    """A client of a node with an empty store, which loads layers on demand."""
    return new_node(store=None, cache_dir=None, lazy_load=True).client


def pull(client, registry, name, on_blob=lambda path: None):
    """Import an image, and return it with the blobs that were asked for."""
    asked = []

    def note(path):
        asked.append(path.rpartition(":")[2])
        return on_blob(asked[-1])

    with Proxy(registry, lambda path: None, note) as proxy:
        return client.import_image(f"docker://{proxy.host}/{name}", name), asked


def test_a_pull_downloads_only_the_images_own_layers(client, registry, push):
    base = [tar(large("system"), file("etc/gone")), tar(large("python"), file("shared", b"old"))]
    pull(client, registry, push(*base, tar(large("first")))[0])
    own = tar(large("second"), file("etc/.wh.gone"), hard_link("link", "shared"))
    name, blobs = push(*base, own)
    image, asked = pull(client, registry, name)
    assert [blob in asked for blob in blobs] == [False, False, True]
    with client.run_container(DSecContainerRunArgs(name)) as sandbox:
        assert sandbox.read_file("/link") == b"old" and sandbox.stat("/system").size > 9 * MIB
        assert "gone" not in [each.name for each in sandbox.list_dir("/etc")]
    again, asked = pull(client, registry, name)
    assert again.digest == image.digest and not {*asked} & {*blobs}


def test_a_base_that_gc_has_removed_is_downloaded_again(client, registry, push):
    name, blobs = push(tar(large("system")), tar(large("own")))
    first, _ = pull(client, registry, name)
    client.remove_image(name)
    assert client.gc_images().layers == 2
    second, asked = pull(client, registry, name)
    assert second.digest == first.digest and {*blobs} <= {*asked}


def test_an_archive_that_an_image_has_twice_is_still_downloaded(client, registry, push):
    repeated = tar(large("system"), file("state", b"first"))
    pull(client, registry, push(repeated)[0])
    name, _ = push(repeated, tar(large("other"), file("state", b"second")), repeated)
    pull(client, registry, name)
    assert client.run_container(DSecContainerRunArgs(name)).read_file("/state") == b"first"


def test_a_configuration_that_lies_about_a_stored_layer_is_refused(client, registry, push):
    base = tar(large("system"))
    pull(client, registry, push(base)[0])
    name, _ = push(base, diff_ids=[images.digest(b"another")])
    with pytest.raises(InvalidArgument, match="corrupt"):
        pull(client, registry, name)


@pytest.mark.parametrize("fault", ["hang up", 408, 502])
def test_a_broken_pull_keeps_the_layers_that_it_has(client, registry, push, fault):
    name, [lower, upper] = push(tar(large("lower")), tar(large("upper")))
    faults = [fault]
    _, asked = pull(
        client, registry, name, lambda blob: faults.pop() if blob == upper and faults else None
    )
    assert (asked.count(lower), asked.count(upper)) == (1, 2)


def test_a_local_image_is_read_without_its_stored_base(client, scratch):
    base = tar(large("system"))
    client.import_image(images.oci_layout(scratch(), [base]), "base")
    source = images.oci_layout(path := scratch(), [base, tar(file("own", b"own"))])
    (path / "blobs" / images.digest(base).replace(":", "/")).unlink()
    client.import_image(source, "derived")
    sandbox = client.run_container(DSecContainerRunArgs("derived"))
    assert sandbox.read_file("/own") == b"own" and sandbox.stat("/system").size > 9 * MIB


def test_a_stored_base_counts_toward_the_limits(new_node, scratch):
    client = new_node(store=None, max_image_mb=15).client
    base = tar(large("system"))
    client.import_image(images.oci_layout(scratch(), [base], compression="+gzip"), "base")
    source = images.oci_layout(scratch(), [base, tar(large("own"))], compression="+gzip")
    with pytest.raises(InvalidArgument, match="layer 2 of 2.*max_image_mb"):
        client.import_image(source, "derived")


def random_archive(rng, number):
    def path():
        return "/".join(rng.choices("abc", k=rng.randint(1, 2)))

    def whiteout():
        parent, slash, name = path().rpartition("/")
        return file(f"{parent}{slash}.wh.{rng.choice([name, name, '.wh..opq'])}")

    makers = [
        lambda: file(f"{rng.choice('abc')}/f{rng.randrange(2)}", rng.randbytes(rng.randrange(9))),
        lambda: directory(path(), uid=rng.randrange(3), xattrs={"user.a": str(number)}),
        lambda: hard_link(f"{rng.choice('abc')}/link{rng.randrange(2)}", "target"),
        lambda: symlink(f"{rng.choice('abc')}/f0", "../b"),
        whiteout,
    ]
    entries = [file("target", b"linked")] if number == 0 else []
    entries += [each for _ in range(6) if (each := rng.choice(makers)())[0].name != ".wh..wh..opq"]
    return tar(*entries, *([file(f"large{number}", bytes(9 * MIB))] if rng.random() < 0.4 else []))


@pytest.mark.slow
def test_an_image_has_the_same_digest_with_or_without_a_stored_base(client, new_node, scratch):
    other = new_node(store=None).client
    for seed in range(5):
        rng = random.Random(seed)
        archives = [random_archive(rng, number) for number in range(4)]
        sources = [
            images.oci_layout(scratch(), archives[:count], compression="+zstd")
            for count in (1, 2, 3, 4)
        ]
        for source in sources:
            step_by_step = client.import_image(source, new_name())
        at_once = other.import_image(sources[-1], new_name())
        assert (step_by_step.digest, step_by_step.size_bytes) == (
            at_once.digest,
            at_once.size_bytes,
        )


class CurrentDocker(http.server.BaseHTTPRequestHandler):
    """Simulates the part of a Docker 29 daemon that exports an image, and refuses old clients."""

    def do_GET(self):
        version = self.path.split("/")[1].removeprefix("v")
        status, body = 200, b"OK"
        if version != "_ping" and version < "1.44":
            status, body = 400, b'{"message": "client version is too old"}'
        elif self.path.endswith("/images/get?names=local%3Av1"):
            body = self.server.saved
        elif version != "_ping":
            status, body = 404, b'{"message": "No such image"}'
        self.send_response(status)
        self.send_header("Api-Version", "1.52")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def test_an_image_is_read_from_a_current_docker(client, scratch, monkeypatch):
    if not shutil.which("docker") and not os.environ.get("CI"):
        pytest.skip("the `docker` command is not installed; tools/dev gets it with micromamba")
    path = scratch()
    source = images.oci_layout(path / "layout", [tar(file("a", b"saved"))])
    images.skopeo_copy(source, f"docker-archive:{path}/saved.tar")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{path}/socket")
    monkeypatch.setenv("DOCKER_CONFIG", str(path))
    with socketserver.ThreadingUnixStreamServer(f"{path}/socket", CurrentDocker) as server:
        server.saved = (path / "saved.tar").read_bytes()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            client.import_image("docker-daemon:local:v1", "local")
            with pytest.raises(InvalidArgument, match="No such image"):
                client.import_image("docker-daemon:absent:v1", "absent")
        finally:
            server.shutdown()
    assert client.run_container(DSecContainerRunArgs("local")).read_file("/a") == b"saved"


@pytest.mark.parametrize("claimed", ["", "two words", "md5:0"])
def test_an_archive_whose_digest_cannot_be_checked_is_refused(client, scratch, claimed):
    source = images.oci_layout(scratch(), [tar(file("a"))], diff_ids=[claimed])
    with pytest.raises(InvalidArgument):
        client.import_image(source, "unchecked")


def test_a_lie_about_one_image_does_not_spoil_the_pull_of_another(client, registry, push):
    stored, honest = tar(large("stored")), tar(large("honest"))
    pull(client, registry, push(stored)[0])
    with pytest.raises(InvalidArgument, match="corrupt"):
        pull(client, registry, push(honest, diff_ids=[images.digest(stored)])[0])
    pull(client, registry, name := push(honest)[0])
    assert client.run_container(DSecContainerRunArgs(name)).stat("/honest").size > 9 * MIB


def test_importing_again_replaces_a_pack_that_was_lost(new_node, scratch):
    client = new_node(store=(store := scratch() / "store"), cache_dir=None).client
    source = images.oci_layout(scratch(), [tar(file("a", b"found again"))])
    client.import_image(source, "image")
    for pack in store.glob("packs/*/*"):
        pack.unlink()
    client.import_image(source, "image")
    assert client.run_container(DSecContainerRunArgs("image")).read_file("/a") == b"found again"
