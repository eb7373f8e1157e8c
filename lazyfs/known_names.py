"""A record of what each image name last resolved to, for use in an outage of the store.

Each name is a file, `names/STORE/NAME` in the cache, where STORE and NAME are digests of the
store's URL, and of the project and the name. It holds the store's own record. Like the rest of the
cache, it is not synced, and the daemons of a host may share it.
"""

import contextlib
import hashlib
import json
import time
from pathlib import Path

from dsec.lazyfs.cache import CacheDirectory
from dsec.lazyfs.store.access import FORMAT
from dsec.lazyfs.store.catalog import Image, parse_image
from libdsec.atomic_files import replace_file

_KEPT_WITHOUT_LAYERS_S = 86400


def _digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class KnownNames:
    """The names of one store that have been looked up on this host. All its methods block."""

    def __init__(self, cache: CacheDirectory, store_url: str) -> None:
        self._cache = cache
        self._directory = cache.path / "names" / _digest(store_url)

    def note(self, project: str, name: str, image: Image | None) -> None:
        """Record what the store has just said of a name. None means that it has no such name."""
        file = self._directory / _digest(project, name)
        record = image.encode() if image else None
        with contextlib.suppress(OSError):
            if file.read_bytes() == record:
                return
        # On a full disk the new record may not be written, and the old one must not stay.
        if record is None or not self._write(file, record):
            with contextlib.suppress(OSError):
                file.unlink()

    def _write(self, file: Path, record: bytes) -> bool:
        try:
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            replace_file(file, record, durable=False, is_shared=True)
        except OSError:
            return False
        return True

    def _read_if_cached(self, file: Path) -> Image | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            record = json.loads(file.read_bytes())
            if record.pop("format") <= FORMAT:
                image = parse_image(record)
                if all(map(self._cache.has_sealed, image.layers)):
                    return image
        return None

    def find_cached(self, project: str, name: str) -> Image | None:
        """Return what the name last stood for, if all of that is in the cache."""
        return self._read_if_cached(self._directory / _digest(project, name))

    def has_any_cached(self) -> bool:
        return any(map(self._read_if_cached, self._directory.glob("*")))

    def prune(self) -> None:
        """Remove old records, of any store, whose layers are not all in the cache."""
        for file in self._directory.parent.glob("*/*"):
            with contextlib.suppress(OSError):
                is_old = file.stat().st_mtime < time.time() - _KEPT_WITHOUT_LAYERS_S
                if is_old and not self._read_if_cached(file):
                    file.unlink()
