"""The usual way to run a container: pull and unpack each layer once, stack them, and start crun."""

import asyncio
import contextlib
import hashlib
import http.client
import json
import shutil
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from dsec.dsecd import _native
from dsec.tools.bench import peers
from dsec.tools.bench.remote import IMAGE, MEMORY_MB, Remote
from dsec.tools.bench.rounds import SLEEP
from libdsec import Unavailable

Shell = Callable[[str], Awaitable[tuple[int, str]]]
"""A function that runs shell text in a container, and returns its exit code and output."""

_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_PULLS_AT_ONCE = 3  # as in Docker


@contextlib.contextmanager
def _request(
    remote: Remote, method: str, path: str, body: bytes | None = None
) -> Iterator[http.client.HTTPResponse]:
    """Send the registry one request about the image, and yield the response."""
    host = urlsplit(remote.reference).netloc
    with contextlib.closing(http.client.HTTPConnection(host)) as connection:
        connection.request(method, f"/v2/{IMAGE}/{path}", body, {"Accept": _MANIFEST})
        response = connection.getresponse()
        if response.status >= 300:
            raise Unavailable(f"the registry answered {response.status} to {method} {path}")
        yield response


def base_layer(remote: Remote) -> str:
    """Return the digest of the large image's layer in the registry."""
    with _request(remote, "GET", "manifests/latest") as response:
        return str(json.load(response)["layers"][0]["digest"])


def push_layer(remote: Remote, tarball: Path) -> str:
    """Upload a layer to the registry, and return its digest."""
    data = tarball.read_bytes()
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    with _request(remote, "POST", "blobs/uploads/") as response:
        upload = response.headers["Location"].partition(f"/v2/{IMAGE}/")[2]
    with _request(remote, "PUT", f"{upload}&digest={digest}", data):
        return digest


class EagerNode:
    """A node that pulls and unpacks whole layers before it starts a container, as Docker does.

    It begins with no layers. It verifies no digest, which spares it some of Docker's work.
    """

    def __init__(self, remote: Remote, directory: Path) -> None:
        self._remote = remote
        self._directory = directory
        self._layers: dict[str, asyncio.Task[Path]] = {}
        self._pulls = asyncio.Semaphore(_PULLS_AT_ONCE)

    def _unpack(self, digest: str) -> Path:
        directory = self._directory / digest.partition(":")[2]
        directory.mkdir()
        with (
            _request(self._remote, "GET", f"blobs/{digest}") as response,
            subprocess.Popen(["tar", "-xzC", directory], stdin=subprocess.PIPE) as tar,
        ):
            assert tar.stdin
            shutil.copyfileobj(response, tar.stdin, 1 << 20)
        if tar.returncode:
            raise Unavailable(f"tar cannot unpack {digest}")
        return directory

    async def _pull(self, digest: str) -> Path:
        async with self._pulls:
            return await asyncio.to_thread(self._unpack, digest)

    @contextlib.asynccontextmanager
    async def container(self, name: str, layers: list[str]) -> AsyncIterator[Shell]:
        """Run a container on these layers, lowest first, and yield a way to run commands in it."""
        for digest in layers:
            if digest not in self._layers:
                self._layers[digest] = asyncio.create_task(self._pull(digest))
        lower = ":".join([str(await self._layers[digest]) for digest in reversed(layers)])
        upper, work, root = (self._directory / name / part for part in ("upper", "work", "root"))
        for each in (upper, work, root):
            each.mkdir(parents=True)
        options = f"lowerdir={lower},upperdir={upper},workdir={work},volatile"
        _native.mount(Path("overlay"), root, "overlay", 0, options.encode())
        try:
            program = shutil.which("crun") or ""
            bundle = self._directory / name / name
            crun = await asyncio.to_thread(peers.Runtime, program, root, bundle, SLEEP, MEMORY_MB)
            await asyncio.to_thread(crun.start)

            async def shell(script: str) -> tuple[int, str]:
                process = await asyncio.create_subprocess_exec(
                    *crun.exec_argv(["/bin/bash", "-c", script]),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                )
                output = (await process.communicate())[0]
                return await process.wait(), output.decode()

            try:
                yield shell
            finally:
                await asyncio.to_thread(crun.delete)
        finally:
            _native.unmount(root)
