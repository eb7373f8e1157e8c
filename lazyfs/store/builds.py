"""Records which cached steps a built image came from, and removes the steps that none needs."""

import time
from collections.abc import Sequence

from dsec.dsecd.common.tasks import for_each
from dsec.lazyfs.store.access import Store, encode_record
from dsec.lazyfs.store.catalog import Image, directory_of, name_key, parse_image
from libdsec.image_directory import STEP_PREFIX

BUILDS = "builds"
_STEP_LIFE_S = 86400
"""A younger step may belong to a build that is still running."""
_AT_ONCE = 16


def _key(image: Image) -> str:
    return f"{BUILDS}/{directory_of(image.project)}/{image.digest.removeprefix('sha256:')}"


async def remember(store: Store, image: Image, steps: Sequence[str]) -> None:
    await store.write(_key(image), encode_record(steps=[*steps]), durable=False)


async def remove_unneeded_steps(store: Store, listing_timeout_s: float) -> None:
    """Remove the names of old steps from which no image that has a name was built."""
    records = {each.key for each in await store.listing(BUILDS, listing_timeout_s)}
    old_steps: set[str] = set()
    needed: set[str] = set()
    oldest_kept = time.time() - _STEP_LIFE_S

    async def read(key: str) -> None:
        image = await store.record(key, parse_image, if_sound=True)
        if image and image.name.startswith(STEP_PREFIX):
            if image.created_at < oldest_kept:
                old_steps.add(key)
        elif image and _key(image) in records:
            steps = await store.record(_key(image), lambda it: [*it["steps"]], if_sound=True)
            needed.update(name_key(STEP_PREFIX + each, image.project) for each in steps or ())
            needed.add(_key(image))

    names = await store.listing("names", listing_timeout_s)
    await for_each([each.key for each in names], read, _AT_ONCE)
    await for_each((old_steps | records) - needed, store.remove, _AT_ONCE)
