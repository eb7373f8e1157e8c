"""The node's images and layers: finding them by name, mounting them, and making new ones."""

from collections.abc import Iterable, Sequence

import trio

from dsec.dsecd.common.single_flight import Report
from dsec.lazyfs.importer import Importer
from dsec.lazyfs.names import is_digest
from dsec.lazyfs.node_layers import NodeLayers
from dsec.lazyfs.snapshots.taking import Snapshots
from dsec.lazyfs.stacks import Stack
from dsec.lazyfs.store.catalog import Image
from libdsec.errors import InvalidArgument, NotFound, Unavailable

_MAX_WARM = 256
_READING_THREADS = 8


class Images:
    """The node's access to `lazyfs`. All sandboxes share its mounts, and so one page cache."""

    def __init__(
        self,
        layers: NodeLayers,
        importer: Importer,
        puller: Importer,
        cores: int,
        nursery: trio.Nursery,
    ) -> None:
        """`puller` is the supervisor's importer, so that all shards' creates share one pull."""
        self._puller = puller
        self.layers = layers
        self.importer = importer
        self.snapshots = Snapshots(layers, importer, cores, nursery)
        self.reading_threads = trio.CapacityLimiter(_READING_THREADS)
        """The threads that read images for clients. They may wait long for the store."""
        self.warm: dict[str, None] = {}
        """The project and the name of each image and layer that has lately been used."""

    def note_warm(self, project: str, names: Iterable[str]) -> None:
        """Record that these are in the cache, so that a coordinator sends their users here."""
        for name in names:
            key = f"{project} {name}"
            self.warm.pop(key, None)
            self.warm[key] = None
        while len(self.warm) > _MAX_WARM:
            del self.warm[next(iter(self.warm))]

    async def mount_by_name(
        self,
        name: str,
        layer_names: list[str],
        project: str,
        deadline: float,
        report: Report,
        *,
        extra: Sequence[Image] = (),
        may_pull: bool = True,
    ) -> tuple[list[Image], Stack]:
        """Find an image and its layers, and mount them with `extra` on top.

        Returns the image followed by the layers, and the stack, which the caller has to release.
        """
        catalog = self.layers.catalog
        doing = "the store was being asked for its image and layers"
        with trio.move_on_at(deadline):
            catalog.expect([name, *layer_names], project)
            images = await catalog.get_all(layer_names, project)
            image = await catalog.find(name, project)
            if image is None:
                if is_digest(name) or not may_pull:
                    raise NotFound(f"there is no image {name} in the store")
                doing = f"{name} was being imported; the import goes on"
                image = await self._puller.pull(name, name, project, report)
            images.insert(0, image)
            for each in images:
                if each.saved_vm:
                    raise InvalidArgument(
                        f"{each.name} is a saved VM, which only `restore` can start"
                    )
            doing = "its layers were being fetched; that goes on"
            return images, await self.layers.stacks.acquire([*images, *extra], report)
        raise Unavailable(f"the timeout passed while {doing}")
