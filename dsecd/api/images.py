"""Images and layers in the store, and in the node's cache."""

import contextlib
import posixpath

from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.core.call import Call
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes import common_checks
from dsec.lazyfs.build import MAX_LAYERS, Placement
from dsec.lazyfs.building.entries import LATEST_S, MAX_ID
from dsec.lazyfs.names import canonical_name
from dsec.lazyfs.store.catalog import Image
from libdsec import checks, wire
from libdsec.errors import InvalidArgument, NotFound, Unavailable


def _name(arguments: Arguments, field: str = "name") -> str:
    return canonical_name(checks.text(field, arguments.get(field)))


async def _images(node: Node, call: Call, arguments: Arguments) -> list[Image]:
    names = [_name(arguments), *common_checks.layer_names(arguments.get("layers"))]
    return await node.host.images.layers.catalog.get_all(names, call.caller.project)


@operation("pull_image", "reference", "name")
async def pull_image(node: Node, call: Call, arguments: Arguments) -> object:
    names = (_name(arguments, "reference"), _name(arguments), call.caller.project)
    image = await node.host.images.importer.pull(*names, call.report)
    return vars(image.info())


async def _receive(
    node: Node,
    call: Call,
    arguments: Arguments,
    sizes: list[int] | None,
    placement: Placement | None,
) -> object:
    if call.resumed[wire.INPUT]:
        raise Unavailable("the node restarted during the import")
    config = arguments.get("config")

    async def read() -> bytes:
        return b"".join(await call.read())

    image = await node.host.images.importer.receive(
        _name(arguments),
        call.caller.project,
        checks.text("source", arguments.get("source")),
        None if config is None else checks.data("config", config),
        sizes,
        placement,
        read,
        call.report,
    )
    return vars(image.info())


@operation("upload_image", "name", "source", "config", "sizes")
async def upload_image(node: Node, call: Call, arguments: Arguments) -> object:
    given = checks.items("the image's layers", arguments.get("sizes"), MAX_LAYERS)
    sizes = [checks.integer("a layer's size", size, 0, 1 << 62) for size in given]
    return await _receive(node, call, arguments, sizes, None)


def _owner(value: object) -> tuple[int, int] | None:
    if value is None:
        return None
    uid, colon, gid = checks.user("owner", value).partition(":")
    ids = (uid, gid if colon else uid)
    if not all(each.isascii() and each.isdigit() and int(each) <= MAX_ID for each in ids):
        raise InvalidArgument(
            f"owner must be UID or UID:GID, numbers up to {MAX_ID}, not {value!r}"
        )
    return int(ids[0]), int(ids[1])


@operation("upload_layer", "name", "source", "at", "owner", "mtime")
async def upload_layer(node: Node, call: Call, arguments: Arguments) -> object:
    at = checks.text("at", arguments.get("at", "/"))
    if not at.startswith("/"):
        raise InvalidArgument(f"at must be an absolute path, not {at!r}")
    at = posixpath.normpath("/" + at.lstrip("/"))
    if at.split("/")[1] in ("dev", "proc", "sys"):
        raise InvalidArgument(f"nothing at {at!r} could be seen, since a sandbox mounts over it")
    mtime = arguments.get("mtime")
    mtime = None if mtime is None else checks.integer("mtime", mtime, 0, LATEST_S)
    placement = Placement(at, _owner(arguments.get("owner")), mtime)
    return await _receive(node, call, arguments, None, placement)


@operation("list_images", "kind")
async def list_images(node: Node, call: Call, arguments: Arguments) -> None:
    kind = checks.choice("kind", arguments.get("kind", "image"), ("image", "layer"))
    images = await node.host.images.layers.catalog.images(call.caller.project)
    await call.write_rows(image.info() for image in images if image.kind == kind)


@operation("remove_image", "name")
async def remove_image(node: Node, call: Call, arguments: Arguments) -> None:
    with contextlib.suppress(*[NotFound] * call.is_repeated):  # the first try may have done it
        await node.host.images.layers.catalog.remove(_name(arguments), call.caller.project)


@operation("inspect_image", "name", "layers")
async def inspect_image(node: Node, call: Call, arguments: Arguments) -> object:
    images = await _images(node, call, arguments)
    layers = await node.host.images.layers.inspect(images)
    return {"image": vars(images[0].info()), "layers": [*map(vars, layers)]}


@operation("fetch_image", "name", "layers")
async def fetch_image(node: Node, call: Call, arguments: Arguments) -> None:
    await node.host.images.layers.fetch(images := await _images(node, call, arguments), call.report)
    node.host.images.note_warm(call.caller.project, [each.name for each in images])


@operation("forget_prefetch", "name", "layers")
async def forget_prefetch(node: Node, call: Call, arguments: Arguments) -> None:
    await node.host.images.layers.forget_prefetch(await _images(node, call, arguments))


@operation("gc_images", "dry_run")
async def gc_images(node: Node, call: Call, arguments: Arguments) -> object:
    dry_run = checks.flag("dry_run", arguments.get("dry_run", False))
    return vars(await node.host.images.layers.collect(dry_run=dry_run))
