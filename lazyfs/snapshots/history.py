"""Remembers a sandbox's earlier copies, so that the next one need hold only what has changed."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import trio

from dsec.lazyfs.local_layers import LocalLayers

MAX_CHAIN_LAYERS = 4
"""The most layers that one copy of a sandbox's changes is made of."""


def layers_to_keep(sizes: Sequence[int], most: int) -> int:
    """Return how many of some layers to keep, lowest first, when the rest become one new layer.

    A layer is merged too unless it is much larger than all that is above it. So a large layer is
    seldom copied again, however many small ones follow it.
    """
    kept = min(len(sizes), most)
    while 0 < kept < len(sizes) and sizes[kept - 1] <= 2 * sum(sizes[kept:]):
        kept -= 1
    return kept


class EarlierCopy(NamedTuple):
    """A copy that has been made of a sandbox's changes."""

    layers: list[str]
    """Its layers, lowest first: the names of local ones, or the digests of stored ones."""
    sizes: list[int]
    manifest: str | None
    """The name of its manifest among the local layers. With none, it cannot be built on."""
    folded: Sequence[str]
    """The layer into which it has merged some of the sandbox's own, if it has."""


class History:
    """The copies of one kind that were made of one sandbox, each with a layer more than the last.

    It keeps their manifests on the node's disk, and their layers too if `is_local`.
    """

    def __init__(self, local: LocalLayers, *, is_local: bool) -> None:
        self.lock = trio.Lock()
        """This is held from choosing a base until the copy that was made on it has been added."""
        self._local = local
        self._is_local = is_local
        self._copies: list[EarlierCopy] = []
        self._is_closed = False

    def files_of(self, copy: EarlierCopy | None) -> list[str]:
        """Return the names of the node's files that it takes to build on a copy."""
        if copy is None or copy.manifest is None:
            return []
        return [copy.manifest, *copy.layers] if self._is_local else [copy.manifest]

    @property
    def latest(self) -> EarlierCopy | None:
        return self._copies[-1] if self._copies else None

    def base(self, most_layers: int) -> EarlierCopy | None:
        """Return the copy on which to make the next, which may have `most_layers` in all."""
        if self.latest is None or self.latest.manifest is None:
            return None
        kept = layers_to_keep(self.latest.sizes, most_layers - 1)
        return next((each for each in self._copies if len(each.layers) == kept), None)

    def add(
        self,
        layers: list[str],
        sizes: list[int],
        manifest: Path | None,
        base: EarlierCopy | None,
        folded: Sequence[str] = (),
    ) -> None:
        """Record a copy that was made on `base`, and forget those that it does not lie on.

        This moves the file `manifest`. Local layers must still be held by the caller.
        """
        if self._is_closed:
            return
        name = secrets.token_hex(16) if manifest else None
        copy = EarlierCopy(layers, sizes, name, folded)
        self._local.hold(self.files_of(copy))
        self._forget_from(len(layers) if base else 0)
        self._copies.append(copy)
        if name and manifest:
            self._local.add(name, manifest)

    def _forget_from(self, layer_count: int) -> None:
        while self._copies and len(self._copies[-1].layers) >= layer_count:
            self._local.release(self.files_of(self._copies.pop()))

    def close(self) -> None:
        """Let go of all the files, and of those of any copy that is still being made."""
        self._is_closed = True
        self._forget_from(0)
