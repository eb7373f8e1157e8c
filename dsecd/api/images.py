"""The handlers for images and layers, in the store and in the node's cache."""

from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.lazyfs.build import Placement
from dsec.lazyfs.names import canonical_name
from dsec.lazyfs.store.catalog import Image
from dsec.lazyfs.uploads import Upload
from libdsec import wire
from libdsec.errors import NotFound, Unavailable
from libdsec.protocol import operations, requests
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
    if call.resumed[wire.INPUT]:
        raise Unavailable("the node restarted during the import")

    async def read() -> bytes:
        return b"".join(await call.read())

    image = await context.node.host.images.importer.receive(
        canonical_name(request.name),
        call.caller.project,
        request.source,
        Upload(config=config, sizes=sizes, skipped=skipped, read=read),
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
async def inspect_image(context: Context, request: requests.OnStack) -> ImageDetails:
    images = await _stack(context, request)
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
