"""From the names of an image and its layers to a mounted stack."""

from collections.abc import Sequence

import trio

from dsec.dsecd.common.single_flight import Report
from dsec.lazyfs.importer import Importer
from dsec.lazyfs.names import is_digest
from dsec.lazyfs.node_layers import NodeLayers
from dsec.lazyfs.stacks import Stack
from dsec.lazyfs.store.catalog import Image
from libdsec.errors import InvalidArgument, NotFound, Unavailable


async def find_root(
    layers: NodeLayers,
    importer: Importer,
    name: str,
    layer_names: list[str],
    project: str,
    deadline: float,
    report: Report,
    more: Sequence[Image] = (),
    *,
    may_pull: bool = True,
) -> tuple[list[Image], Stack]:
    """The caller releases the stack, which has `more` on top."""
    catalog = layers.catalog
    doing = "the store was being asked for its image and layers"
    with trio.move_on_at(deadline):
        catalog.expect([name, *layer_names], project)
        images = await catalog.get_all(layer_names, project)
        if (image := await catalog.find(name, project)) is None:
            if is_digest(name) or not may_pull:
                raise NotFound(f"there is no image {name} in the store")
            doing = f"{name} was being imported; the import goes on"
            image = await importer.pull(name, name, project, report)
        images.insert(0, image)
        for each in images:
            if each.saved_vm:
                raise InvalidArgument(f"{each.name} is a saved VM, which only `restore` can start")
        doing = "its layers were being fetched; that goes on"
        return images, await layers.stacks.acquire([*images, *more], report)
    raise Unavailable(f"the timeout passed while {doing}")
