"""Builds a layer with the node's copy of the SDK, so that a worker's image needs only Python."""

import hashlib
import importlib.util
import io
import tarfile
from pathlib import Path

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.lazyfs.build import Placement
from dsec.lazyfs.importer import Importer
from dsec.lazyfs.store.catalog import Catalog
from dsec.lazyfs.uploads import Upload
from libdsec.projects import ROOT

DIRECTORY = "/.dsec-sdk"
_DEPENDENCIES = ("anyio", "msgpack", "idna", "sniffio", "typing_extensions")
# The dependencies go last on the path, so that they never take the place of the image's own.
_PREAMBLE = f'import sys; sys.path.append("{DIRECTORY}/dependencies")\n'.encode()


def _archive() -> bytes:
    """Return a tar archive of the SDK and its dependencies. This blocks."""
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as archive:
        for name in ("libdsec", *_DEPENDENCIES):
            spec = importlib.util.find_spec(name)
            if not (spec and spec.origin):
                continue
            top = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
            files = [top, *top.rglob("*"), *top.parent.glob(f"__pycache__/{name}.*")]
            for path in sorted(filter(Path.is_file, files)):
                inner = str(path.relative_to(top.parent))
                data = path.read_bytes()
                if inner == "libdsec/__init__.py":
                    data = _PREAMBLE + data
                entry = tarfile.TarInfo(inner if name == "libdsec" else f"dependencies/{inner}")
                entry.size = len(data)
                entry.mtime = int(path.stat().st_mtime)
                archive.addfile(entry, io.BytesIO(data))
    return output.getvalue()


class SdkLayer:
    """The layer that is added to each rollout's worker. It is built when it is first needed."""

    def __init__(self) -> None:
        self._name: str | None = None
        self._lock = trio.Lock()

    async def name(self, catalog: Catalog, importer: Importer) -> str:
        """Return the layer's name, after importing it if the store lacks it."""
        async with self._lock:
            if self._name and await catalog.find(self._name):
                return self._name
            archive = await run_blocking(_archive)
            name = f"dsec-worker-sdk:{hashlib.sha256(archive).hexdigest()[:12]}"
            pieces = iter([archive])

            async def read() -> bytes:
                return next(pieces, b"")

            if not await catalog.find(name):
                await importer.receive(
                    name,
                    project=ROOT,
                    source="dsecd",
                    upload=Upload(config=None, sizes=None, skipped=0, read=read),
                    placement=Placement(at=DIRECTORY, owner=None, mtime=None),
                    report=lambda _: None,
                )
            self._name = name
            return name
