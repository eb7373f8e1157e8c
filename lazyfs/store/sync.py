"""Copies images from one store to another, and sends only the chunks that it lacks."""

from collections.abc import Callable

from dsec.dsecd.common.tasks import task_group
from dsec.lazyfs.store.access import Store
from dsec.lazyfs.store.catalog import Catalog, Image
from dsec.lazyfs.store.index import Index
from dsec.lazyfs.store.publish import publishing
from libdsec.errors import Unavailable
from libdsec.results import Progress


async def _copy(
    source: Store, target: Store, catalog: Catalog, image: Image, report: Callable[[Progress], None]
) -> int:
    def gather(index: Index, numbers: list[int]) -> bytes:
        runs: list[list[int]] = []
        for pack, at, length in map(index.place, numbers):
            if runs and runs[-1][0] == pack and sum(runs[-1][1:]) == at:
                runs[-1][2] += length
            else:
                runs.append([pack, at, length])
        data = b"".join(source.objects.read(index.packs[pack], at, size) for pack, at, size in runs)
        if len(data) != sum(size for _, _, size in runs):
            raise OSError("a pack is cut short")
        return data

    async def read(index: Index, numbers: list[int]) -> bytes:
        try:
            return await source.call(lambda: gather(index, numbers))
        except FileNotFoundError:
            raise Unavailable(f"{source.url} has lost a part of {image.name}") from None

    indexes = [await source.index(digest) for digest in image.layers]
    if not all(each is not None for each in indexes):
        raise Unavailable(f"{source.url} has lost a layer of {image.name}")
    layers = [each for each in indexes if each is not None]
    async with publishing(target, report) as publisher:
        await publisher.publish(catalog, image, layers, read)
    return publisher.sent


async def sync(
    source: Store, target: Store, names: list[str], project: str, report: Callable[[Progress], None]
) -> int:
    """Copy the named images, and return the bytes sent. Each stays in the project that has it."""
    sent = 0
    async with task_group() as nursery:
        catalog = Catalog(target, nursery)
        for image in await Catalog(source, nursery).get_all(names, project):
            sent += await _copy(source, target, catalog, image, report)
    return sent
