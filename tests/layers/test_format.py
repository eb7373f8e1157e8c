"""The store's format, as docs/layers.md gives it."""

import hashlib
import json
import random
import struct
import subprocess
import tarfile
from pathlib import Path

import pytest
import zstandard

from dsec.lazyfs.building.erofs_reader import files_of, read_tree
from libdsec import DSecContainerRunArgs, Unsupported
from support.images import directory, file, hard_link, symlink, tar

TEXT = bytes(random.Random(0).choices(b"ab", k=900)) * 700
SAMPLE = tar(
    directory("d", uid=1000, mode=0o750, xattrs={"user.a": "b"}),
    file("d/text", TEXT, mode=0o4755),
    hard_link("same", "d/text"),
    file("zeros", bytes(300_000)),
    symlink("link", "d/text"),
    *(file(f"many/{number:0100}", b"%d" % number) for number in range(100)),
)
DIGEST = "sha256:4476a1df3c751fd13d23c273ab889c01ec881740ade1121428fc48fcf1dd95e1"


def sha256(data):
    return hashlib.sha256(data).digest()


def assemble(store, name):
    """A reader that shares no code with the product."""
    record = json.loads((store / "names/default" / sha256(name.encode()).hex()).read_text())
    [digest] = record["layers"]
    index = (store / "layers" / digest[7:]).read_bytes()
    magic, version, packs, count, metadata = struct.unpack_from("<8s4I", index)
    assert (magic, version, sha256(index[:-32])) == (b"DSECLAYR", 1, index[-32:])
    names = [*struct.iter_unpack("<16sI", index[24 : 24 + 20 * packs])]
    columns = [f"{32 * count}s", *(f"{count * size}s" for size in (4, 4, 8, 4))]
    hashes, *rest = struct.unpack_from("".join(columns), index, 24 + 20 * packs + 32)
    assert sha256(struct.pack("<I", metadata) + hashes + rest[0]).hex() == digest[7:]
    image = b""
    rows = (struct.unpack(f"<{count}{kind}", each) for kind, each in zip("IIQI", rest, strict=True))
    for number, (size, pack, offset, length) in enumerate(zip(*rows, strict=True)):
        writer, serial = names[pack][0].hex(), names[pack][1]
        stored = (store / f"packs/{writer[:2]}/{writer}-{serial}").read_bytes()[offset:][:length]
        image += (chunk := zstandard.decompress(stored) if length else bytes(size))
        assert sha256(chunk) == hashes[32 * number :][:32]
    return image


@pytest.fixture
def sample(store_node, tmp_path):
    (tmp_path / "sample.tar").write_bytes(SAMPLE)
    node = store_node()
    return node, node.client.build_layer(tmp_path / "sample.tar", "sample")


def test_the_digest_is_pinned_and_other_programs_read_the_layer(sample, own_store, tmp_path):
    assert sample[1].digest == DIGEST
    (tmp_path / "layer").write_bytes(data := assemble(own_store, "sample"))
    subprocess.run(["fsck.erofs", f"--extract={tmp_path}/out", tmp_path / "layer"], check=True)
    found = {
        path: data[file.source :][: file.size] for file, path in files_of(read_tree(data)).items()
    }
    assert len(found) == 102 and found[b"same"] == TEXT
    assert (tmp_path / "out/link").read_bytes() == TEXT
    assert (tmp_path / f"out/many/{99:0100}").read_text() == "99"


def test_a_store_of_format_1_opens(store_node, own_store):
    with tarfile.open(Path(__file__).with_name("store-format-1.tar.gz")) as archive:
        archive.extractall(own_store)
    client = store_node().client
    assert [(each.name, each.digest) for each in client.list_layers()] == [("sample", DIGEST)]
    assert client.gc_images().bytes == 0
    with client.run_container(DSecContainerRunArgs("sample")) as sandbox:
        assert sandbox.read_file("/same") == TEXT and sandbox.stat("/d").uid == 1000


def test_what_a_newer_release_wrote_is_refused(sample, own_store):
    node, _ = sample
    [name] = own_store.glob("names/*/*")
    name.write_text('{"format": 2}')
    for call in (node.client.list_layers, node.client.gc_images):
        with pytest.raises(Unsupported, match="newer release"):
            call()
    node.stop()
    (own_store / "format").write_text("2\n")
    node.launch()
    assert node.process.wait(60) and "has format '2'; upgrade" in node.log.read_text()
