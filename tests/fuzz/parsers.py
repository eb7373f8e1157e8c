"""The Python parsers, under atheris. The first byte chooses one."""

import contextlib
import io
import sys
import tempfile

import atheris

with atheris.instrument_imports(include=["libdsec", "dsec", "tomllib"]):
    from dsec.dsecd.config import node_config
    from dsec.dsecd.lifecycle.run_args import to_spec
    from dsec.isolation import aether_frames
    from dsec.lazyfs import build, names
    from dsec.lazyfs.building.archives import BadArchive, read_archive
    from dsec.lazyfs.building.entries import to_entry
    from dsec.lazyfs.building.erofs import Layout
    from dsec.lazyfs.building.tree import Tree
    from dsec.lazyfs.snapshots import guest_changes
    from dsec.lazyfs.snapshots.inodes import DiskQuota, Refused, Spool
    from dsec.lazyfs.store.catalog import Image
    from dsec.lazyfs.store.index import Corrupt, Index
    from libdsec import DSecError, tree_entries, wire
    from libdsec._unpack import Unpacker
    from libdsec.errors import error_to_wire
    from libdsec.image_directory import ImageFiles


@contextlib.contextmanager
def refusal():
    try:
        yield
    except DSecError as error:
        wire.encode(wire.ERROR, 1, error_to_wire(error))


def resolve(args, image_config):
    image = Image(
        name="image",
        digest="sha256:0",
        layers=[],
        config=image_config,
        size_bytes=0,
        created_at=0,
        source="",
    )
    spec = to_spec(args, sandbox_id="0" * 32)
    resolved = spec.overrides.resolve(image, spec.info.hostname, has_fixed_layout=False)
    wire.encode(wire.REPLY, 1, [vars(spec.info), resolved.user, resolved.workdir])


def client_frames(data):
    with contextlib.suppress(wire.ProtocolError), refusal():
        reader = wire.FrameReader()
        for _, _, body in reader.feed(data[:9]) + reader.feed(data[9:]):
            resolve(body, {})


def channel_frames(data):
    with contextlib.suppress(aether_frames.BadFrame):
        aether_frames.FrameReader().feed(data)
    for name, parse in vars(aether_frames).items():
        if name.startswith("parse_"):
            with contextlib.suppress(aether_frames.BadFrame):
                parse(data)


def configuration(data):
    with refusal():
        node_config.parse(data)


def image_configuration(data):
    with refusal():
        args = {"container_image": "image", "entrypoint": True, "healthcheck": len(data) % 2 == 0}
        resolve(args, build.parse_config(ImageFiles(data, []))[0])


def image_name(data):
    with refusal():
        name = names.canonical_name(data.decode(errors="surrogateescape"))
        assert names.canonical_name(name) == name


def tree(data):
    with contextlib.suppress(OSError):
        tree_entries.decode_listing(data)
    with (
        tempfile.TemporaryDirectory(dir="memory") as directory,
        contextlib.suppress(OSError),
        contextlib.closing(Unpacker(f"{directory}/copy".encode(), 1000, 20)) as unpacker,
    ):
        unpacker.feed(data)


def layer_index(data):
    with contextlib.suppress(Corrupt, DSecError):
        Index.decode(data, None)


def layer_archive(data):
    tree = Tree(b"/at" if len(data) % 2 else None)
    with contextlib.suppress(BadArchive):
        for info, _ in read_archive(io.BufferedReader(io.BytesIO(data)), None):
            with contextlib.suppress(ValueError, ArithmeticError):
                tree.add(to_entry(info, 0)) if info.size < 1 << 30 else None
    Layout(tree.take_changes()).metadata()


def guests_changes(data):
    with contextlib.suppress(Refused):
        spool = Spool(io.BytesIO(), 1 << 20, DiskQuota(".", 0))
        Layout(guest_changes.read(io.BytesIO(data), spool, 100)).metadata()


PARSERS = (
    *(client_frames, channel_frames, configuration, image_configuration, image_name, tree),
    *(layer_index, layer_archive, guests_changes),
)


def try_one(data):
    if data:
        PARSERS[data[0] % len(PARSERS)](data[1:])


if __name__ == "__main__":
    atheris.Setup(sys.argv, try_one)
    atheris.Fuzz()
