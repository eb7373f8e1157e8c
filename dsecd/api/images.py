"""The handlers for images and layers, in the store and in the node's cache."""

import contextlib
import errno
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.core.call import Call
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.lazyfs import build, exporting
from dsec.lazyfs.build import Placement
from dsec.lazyfs.names import canonical_name
from dsec.lazyfs.stacks import Stack
from dsec.lazyfs.store import builds
from dsec.lazyfs.store.catalog import Image
from dsec.lazyfs.uploads import Upload
from libdsec import wire
from libdsec.errors import InvalidArgument, NotFound, Unavailable
from libdsec.protocol import operations, replies, requests
from libdsec.results import Collected, ImageDetails, ImageInfo


async def _stack(context: Context, request: requests.OnStack) -> list[Image]:
    """Return the image that a request names, and then its layers."""
    names = [canonical_name(each) for each in (request.name, *request.layers)]
    return await context.node.host.images.layers.catalog.get_all(names, context.call.caller.project)


@handles(operations.PULL_IMAGE)
async def pull_image(context: Context, request: requests.PullImage) -> ImageInfo:
    image = await context.node.host.images.importer.pull(
        canonical_name(request.reference),
        canonical_name(request.name),
        context.call.caller.project,
        context.call.report,
    )
    return image.info()


def _input_of(call: Call) -> Callable[[], Awaitable[bytes]]:
    if call.resumed[wire.INPUT]:
        raise Unavailable("the node restarted during the import")

    async def read() -> bytes:
        return b"".join(await call.read())

    return read


async def _receive(
    context: Context,
    request: requests.UploadImage | requests.UploadLayer,
    *,
    config: bytes | None = None,
    sizes: list[int] | None = None,
    skipped: int = 0,
    placement: Placement | None = None,
) -> ImageInfo:
    """Import the archives that come on the call's input."""
    call = context.call
    image = await context.node.host.images.importer.receive(
        canonical_name(request.name),
        call.caller.project,
        request.source,
        Upload(config=config, sizes=sizes, skipped=skipped, read=_input_of(call)),
        placement,
        call.report,
    )
    return image.info()


@handles(operations.STORED_ARCHIVES)
async def stored_archives(context: Context, request: requests.StoredArchives) -> int:
    importer = context.node.host.images.importer
    return await importer.stored_archives(request.config, context.call.caller.project)


@handles(operations.UPLOAD_IMAGE)
async def upload_image(context: Context, request: requests.UploadImage) -> ImageInfo:
    return await _receive(
        context, request, config=request.config, sizes=request.sizes, skipped=request.skipped
    )


@handles(operations.UPLOAD_LAYER)
async def upload_layer(context: Context, request: requests.UploadLayer) -> ImageInfo:
    placement = Placement(request.at, request.owner, request.mtime)
    return await _receive(context, request, placement=placement)


async def _with_files(context: Context, name: str) -> Image:
    """Return an image that can be built on or read."""
    catalog = context.node.host.images.layers.catalog
    [image] = await catalog.get_all([canonical_name(name)], context.call.caller.project)
    if image.saved_vm:
        raise InvalidArgument(f"{image.name} is a saved VM, which only `restore` can use")
    return image


@handles(operations.EXTEND_IMAGE)
async def extend_image(context: Context, request: requests.ExtendImage) -> ImageInfo:
    call = context.call
    base = await _with_files(context, request.base) if request.base else None
    config = base.config if base else {}
    if request.config is not None:
        try:
            config = build.checked_settings(json.loads(request.config))
        except (ValueError, RecursionError):
            raise InvalidArgument("config must be JSON") from None
    upload = None
    if request.has_archive:
        upload = Upload(config=None, sizes=None, skipped=0, read=_input_of(call))
    draft = Image(
        name=canonical_name(request.name),
        digest="",
        layers=base.layers if base else [],
        config=config,
        size_bytes=base.size_bytes if base else 0,
        created_at=time.time(),
        source=request.source,
        # A finished image is a base for its snapshots, whose layers they never merge.
        base_layers=(base.base_layers or len(base.layers)) if base and upload else None,
        project=call.caller.project,
    )
    images = context.node.host.images
    image = await images.importer.extend(draft, upload, call.report)
    if request.steps:
        await builds.remember(images.layers.store, image, request.steps)
    return image.info()


@contextlib.asynccontextmanager
async def _mounted(context: Context, name: str) -> AsyncIterator[Stack]:
    stacks = context.node.host.images.layers.stacks
    stack = await stacks.acquire([await _with_files(context, name)], context.call.report)
    try:
        yield stack
    except OSError as error:
        kind = InvalidArgument if error.errno == errno.ENAMETOOLONG else Unavailable
        raise kind(f"cannot read {name}: {error.strerror}") from None
    finally:
        stacks.release(stack, has_run=False)


@handles(operations.LOCATE_IN_IMAGE)
async def locate_in_image(context: Context, request: requests.LocateInImage) -> replies.Place:
    async with _mounted(context, request.name) as stack:
        threads = context.node.host.images.reading_threads
        return await run_blocking(
            exporting.locate, stack.directories, request.path, limiter=threads
        )


@handles(operations.READ_IMAGE)
async def read_image(context: Context, request: requests.ReadImage) -> None:
    async with _mounted(context, request.name) as stack:
        if stack.users == 1:  # These reads are no typical first run, and must not be recorded.
            stack.prefetching.cancel()
        threads = context.node.host.images.reading_threads
        with contextlib.closing(exporting.archive_of(stack.directories, request.pattern)) as pieces:
            while piece := await run_blocking(lambda: next(pieces, b""), limiter=threads):
                await context.call.write(wire.STDOUT, piece)


@handles(operations.ARCHITECTURE)
async def architecture(context: Context, request: requests.NoArguments) -> str:
    return build.ARCHITECTURE


@handles(operations.LIST_IMAGES)
async def list_images(context: Context, request: requests.ListImages) -> None:
    call = context.call
    images = await context.node.host.images.layers.catalog.page(
        call.caller.project, request.kind, request.pattern, request.after, request.limit
    )
    await call.write_rows(image.info() for image in images)


@handles(operations.REMOVE_IMAGE)
async def remove_image(context: Context, request: requests.OnImage) -> None:
    catalog = context.node.host.images.layers.catalog
    try:
        await catalog.remove(canonical_name(request.name), context.call.caller.project)
    except NotFound:
        if not context.call.is_repeated:  # Otherwise the first try may have removed it.
            raise


@handles(operations.INSPECT_IMAGE)
async def inspect_image(context: Context, request: requests.InspectImage) -> ImageDetails:
    images = await _stack(context, request)
    if not request.with_layers:
        return ImageDetails(images[0].info(), [])
    layers = await context.node.host.images.layers.inspect(images)
    return ImageDetails(images[0].info(), layers)


@handles(operations.FETCH_IMAGE)
async def fetch_image(context: Context, request: requests.OnStack) -> None:
    host, call = context.node.host, context.call
    images = await _stack(context, request)
    await host.images.layers.fetch(images, call.report)
    host.images.note_warm(call.caller.project, [each.name for each in images])


@handles(operations.FORGET_PREFETCH)
async def forget_prefetch(context: Context, request: requests.OnStack) -> None:
    await context.node.host.images.layers.forget_prefetch(await _stack(context, request))


@handles(operations.GC_IMAGES)
async def gc_images(context: Context, request: requests.CollectGarbage) -> Collected:
    return await context.node.host.images.layers.collect(dry_run=request.dry_run)
