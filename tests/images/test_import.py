"""Imports from local sources, and the errors for bad archives."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import tarfile

import pytest
import zstandard

from dsec.lazyfs.names import canonical_name
from libdsec import DSecContainerRunArgs, InvalidArgument, NotFound, Unsupported
from support import images
from support.images import file, hard_link, symlink, tar
from support.nodes import Node, matching, wait_until

NOISE = tar(*(file(f"f{number}", os.urandom(20_000)) for number in range(5)))


@pytest.fixture(scope="module")
def node(scratch):
    with contextlib.closing(Node(scratch(), max_image_mb=4, max_image_files=100)) as node:
        yield node


@pytest.fixture
def import_bytes(client, tmp_path):
    def import_bytes(data, name="imported", **options):
        (tmp_path / "root.tar").write_bytes(data)
        return client.import_image(tmp_path / "root.tar", name, **options)

    return import_bytes


@pytest.fixture
def leaves_nothing(node):
    def stored():
        return node.footprint(), sorted(matching(node.state, "store/**/*"))

    before = stored()
    yield
    wait_until(lambda: stored() == before)


def says_hello(client, name):
    with client.run_container(DSecContainerRunArgs(name)) as sandbox:
        result = sandbox.exec(["/hello", "there"])
    return (result.stdout, result.exit_code) == ("hello there", 7)


@pytest.mark.parametrize(
    "pack", [bytes, gzip.compress, zstandard.compress, lzma.compress, bz2.compress]
)
def test_a_root_tarball_with_one_static_program(client, import_bytes, hello_layer, pack):
    stages = []
    stored = import_bytes(pack(hello_layer), on_progress=lambda now: stages.append(now.stage))
    assert stored in client.list_images() and says_hello(client, "imported:latest")
    assert [*dict.fromkeys(stages)] == ["sending", "unpacking", "packing", "publishing"]


def test_an_image_with_no_shell_or_directories_still_gets_a_machine(
    create, import_bytes, hello_layer
):
    import_bytes(hello_layer)
    sandbox = create("imported", init_user="1000")
    assert b"localhost" in sandbox.read_file("/etc/hosts")
    sandbox.write_file("/tmp/writable", "")
    result = sandbox.run_shell("true")
    assert result.exit_code == 127 and "bash or sh" in result.stderr


@pytest.mark.parametrize("transport", ["docker-archive", "oci-archive"])
def test_image_archives_are_imported(client, hello_layer, tmp_path, transport):
    source = images.oci_layout(tmp_path, [hello_layer], {"Env": ["A=b"]}, "+gzip")
    images.skopeo_copy(source, f"{transport}:{tmp_path}/saved.tar")
    assert client.import_image(f"{transport}:{tmp_path}/saved.tar", "saved").config["Env"] == [
        "A=b"
    ]
    assert says_hello(client, "saved")


def test_an_archive_cannot_write_outside_its_tree(create, import_bytes, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "kept").write_text("host's")
    up = "../" * 20
    import_bytes(
        tar(
            file(f"{up}{outside}/dots", b"1"),
            file(f"{outside}/absolute", b"2"),
            symlink("link", f"{up}{outside}"),
            file("link/through", b"3"),
            file("link/.wh.kept"),
            symlink("to-file", f"{outside}/kept"),
            file("to-file", b"4"),
        )
    )
    assert [(each.name, each.read_text()) for each in outside.iterdir()] == [("kept", "host's")]
    sandbox = create("imported")
    assert [sandbox.read_file(f"{outside}/{n}") for n in ("dots", "absolute", "through")] == [
        b"1",
        b"2",
        b"3",
    ]
    with pytest.raises(InvalidArgument, match="hard link to the missing"):
        import_bytes(tar(hard_link("stolen", f"{up}{outside}/kept")))


def test_links_in_place_of_mount_points_lead_nowhere(create, import_bytes):
    links = [symlink(name, "/../state") for name in ("proc", "sys", "dev", "real/hosts")]
    import_bytes(tar(*links, symlink("etc", "/../../real")))
    assert b"localhost" in create("imported").read_file("/real/hosts")
    import_bytes(tar(symlink("etc", "/proc/self/cwd")))
    with pytest.raises(InvalidArgument, match="/etc"):
        create("imported")


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :]


def second_header(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return archive.getmembers()[1].offset


BAD = {
    "empty": (b"", "not a tar"),
    "text": (b"hello\n" * 500, "not a tar"),
    "cut in a file": (NOISE[:30_000], "truncated"),
    "cut between files": (NOISE[: second_header(NOISE)], "truncated"),
    "cut in a header": (NOISE[: second_header(NOISE) + 100], "truncated"),
    "bad header": (flip(NOISE, second_header(NOISE) + 5), "corrupt"),
    "zeroed header": (
        NOISE[: second_header(NOISE)] + bytes(512) + NOISE[second_header(NOISE) + 512 :],
        "end marker",
    ),
    "saved image": (tar(file("manifest.json", b"[]")), "docker-archive:"),
    "cut gzip": (gzip.compress(NOISE)[:-4], "truncated"),
    "flipped gzip": (flip(gzip.compress(NOISE), 50_000), "corrupt"),
    "cut zstd": (zstandard.compress(NOISE)[:50_000], "truncated"),
    "large": (tar(file("big", bytes(5 << 20))), "max_image_mb"),
    "bomb": (gzip.compress(tar(file("big", bytes(50 << 20)))), "max_image_mb"),
    "many files": (tar(*(file(str(number)) for number in range(101))), "max_image_files"),
    "deep": (tar(file("d/" * 300 + "f")), "deep"),
    "long name": (tar(file("n" * 300)), "too long"),
    "below a file": (tar(file("a"), file("a/b")), "not a directory"),
    "link loop": (tar(symlink("a", "a"), file("a/b")), "cannot unpack 'a/b'"),
    "nameless whiteout": (tar(file("d/.wh...")), "names no file"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_archive_gets_a_clear_error(import_bytes, leaves_nothing, case):
    with pytest.raises(InvalidArgument, match=BAD[case][1]):
        import_bytes(BAD[case][0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"diff_ids": [images.digest(b"other")]}, "digest"),
        ({"config": {"Env": ["A=\0"]}}, "malformed"),
        ({"config": {"Huge": 2**70}}, "malformed"),
    ],
)
def test_a_bad_image_gets_a_clear_error(client, tmp_path, leaves_nothing, options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        client.import_image(images.oci_layout(tmp_path, [NOISE], **options), "bad")


def test_an_image_for_another_processor_is_refused(client, tmp_path):
    with pytest.raises(Unsupported, match="s390x"):
        client.import_image(images.oci_layout(tmp_path, [NOISE], architecture="s390x"), "foreign")


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("library/debian", "debian"),
        ("index.docker.io/library/debian:latest", "debian"),
        ("docker.io/team/app:v1", "team/app:v1"),
        ("docker.io/docker.io/app", "docker.io/docker.io/app"),
        ("localhost:5000/library/app", "localhost:5000/library/app"),
        (f"host:5000/app:v1@sha256:{'0' * 64}", f"host:5000/app@sha256:{'0' * 64}"),
    ],
)
def test_spellings_of_a_name(spelling, name):
    assert canonical_name(spelling) == name


def test_bad_sources_and_names_are_refused(client, import_bytes, tmp_path, leaves_nothing):
    for source in ("/no/such.tar", "oci:/no/such:v1", "ftp://host/x", tmp_path):
        with pytest.raises(NotFound):
            client.import_image(source, "x")
    with pytest.raises(InvalidArgument, match="cannot read oci"):
        client.import_image(f"oci:{tmp_path}:v1", "x")
    for name in ("", "../up", "-flag", "a b", "x" * 600):
        with pytest.raises(InvalidArgument, match="not an image name"):
            import_bytes(NOISE, name)
    with pytest.raises(NotFound, match="no image"):
        client.remove_image("never-imported")


def test_an_upload_that_is_given_up_leaves_nothing(import_bytes, leaves_nothing):
    def give_up(progress):
        if progress.stage == "unpacking":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        import_bytes(NOISE, "given-up", on_progress=give_up)


def test_an_emptied_entry_point_and_the_images_shell(
    client, create, hello_layer, scratch, tmp_path
):
    source = """#include <stdio.h>
        int main(int n, char **v) { return fputs(v[1], fopen("/asked", "w")) < 0; }"""
    shell = tar(file("shell", images.static_program(scratch(), source), mode=0o755))
    config = {"Entrypoint": [""], "Cmd": ["/hello", "there"], "Shell": ["/shell"]}
    config["Healthcheck"] = {"Test": ["CMD-SHELL", "check"]}
    client.import_image(
        images.oci_layout(tmp_path, [hello_layer, shell], config), name := "emptied"
    )
    for given in ({"entrypoint": True}, {"entrypoint": [""], "command": config["Cmd"]}):
        assert create(name, **given).attach_process("main").wait().stdout == "hello there"
    assert create(name, healthcheck=True).read_file("/asked") == b"check"
