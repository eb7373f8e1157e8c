"""From the names of an image and its layers to a mounted stack."""

import trio

from dsec.lazyfs.importer import Importer
from dsec.lazyfs.joint_work import Report
from dsec.lazyfs.names import is_digest
from dsec.lazyfs.node_layers import NodeLayers
from dsec.lazyfs.stacks import Stack
from dsec.lazyfs.store.catalog import Image
from libdsec.errors import NotFound, Unavailable


async def find_root(
    layers: NodeLayers,
    importer: Importer,
    name: str,
    layer_names: list[str],
    deadline: float,
    report: Report,
) -> tuple[list[Image], Stack]:
    """The caller releases the stack."""
    catalog = layers.catalog
    doing = "the store was being asked for its image and layers"
    with trio.move_on_at(deadline):
        catalog.expect([name, *layer_names])
        images = await catalog.get_all(layer_names)
        if (image := await catalog.find(name)) is None:
            if is_digest(name):
                raise NotFound(f"there is no image {name} in the store")
            doing = f"{name} was being imported; the import goes on"
            image = await importer.pull(name, name, report)
        images.insert(0, image)
        doing = "its layers were being fetched; that goes on"
        return images, await layers.stacks.acquire(images, report)
    raise Unavailable(f"the timeout passed while {doing}")
