"""A layer with the node's own copy of the SDK, so that a worker's image needs only Python."""

import hashlib
import importlib.util
import io
import tarfile
from pathlib import Path

import trio

from dsec.lazyfs.build import Placement
from dsec.lazyfs.importer import Importer
from dsec.lazyfs.store.catalog import Catalog
from libdsec.projects import ROOT

FOLDER = "/.dsec-sdk"
_DEPENDENCIES = ("anyio", "msgpack", "idna", "sniffio", "typing_extensions")
# Last on the path, so that they never take the place of the image's own.
_PREAMBLE = f'import sys; sys.path.append("{FOLDER}/dependencies")\n'.encode()


def _archive() -> bytes:
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as archive:
        for name in ("libdsec", *_DEPENDENCIES):
            if not ((spec := importlib.util.find_spec(name)) and spec.origin):
                continue
            top = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
            files = [top, *top.rglob("*"), *top.parent.glob(f"__pycache__/{name}.*")]
            for path in sorted(filter(Path.is_file, files)):
                inner = str(path.relative_to(top.parent))
                data = _PREAMBLE * (inner == "libdsec/__init__.py") + path.read_bytes()
                entry = tarfile.TarInfo(inner if name == "libdsec" else f"dependencies/{inner}")
                entry.size, entry.mtime = len(data), int(path.stat().st_mtime)
                archive.addfile(entry, io.BytesIO(data))
    return output.getvalue()


class SdkLayer:
    def __init__(self) -> None:
        self._name: str | None = None
        self._turn = trio.Lock()

    async def name(self, catalog: Catalog, importer: Importer) -> str:
        """It is put in the store if it is not there."""
        async with self._turn:
            if self._name and await catalog.find(self._name):
                return self._name
            pieces = [b"", await trio.to_thread.run_sync(_archive)]
            name = f"dsec-worker-sdk:{hashlib.sha256(pieces[1]).hexdigest()[:12]}"

            async def read() -> bytes:
                return pieces.pop() if pieces else b""

            if not await catalog.find(name):
                placement = Placement(FOLDER, None, None)
                await importer.receive(
                    name, ROOT, "dsecd", None, None, placement, read, lambda _: None
                )
            self._name = name
            return name
