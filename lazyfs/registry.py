"""Pulls from a registry with skopeo, and waits out its rate limit."""

import ipaddress
import random
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import trio

from dsec.dsecd.common.oom_score import without_oom_protection
from dsec.dsecd.common.single_flight import Report
from dsec.lazyfs.names import registry_of
from libdsec.errors import (
    DSecError,
    InvalidArgument,
    NotFound,
    Unauthorized,
    Unavailable,
    Unsupported,
)
from libdsec.image_directory import (
    DOCKER_HUB,
    ImageFiles,
    directory_size,
    read_image_directory,
    skopeo_complaint,
    skopeo_copy,
)
from libdsec.registry_errors import is_busy, is_corrupt, pull_error
from libdsec.registry_settings import registry_settings
from libdsec.results import Progress

STALL_LIMIT_S = 300.0
_FIRST_DELAY_S = 1.0
_LONGEST_DELAY_S = 60.0
_MAX_CORRUPT_DOWNLOADS = 3
_INVALID_NAME = re.compile(r"invalid (reference|image name|source name)", re.IGNORECASE)


@dataclass(frozen=True)
class Registries:
    """Pulls images from the registries that the node's configuration allows."""

    allowed: list[str] | None
    """The hosts that may be pulled from, with or without a port. None allows all."""
    insecure: list[str]
    auth_file: Path | None
    timeout_s: float
    """How long to keep trying a registry that is busy."""
    mirrors: list[str] | None
    """The URLs of Docker Hub's mirrors. With None, they are those of the host's Docker."""

    async def pull(self, name: str, directory: Path, max_bytes: int, report: Report) -> ImageFiles:
        registry = registry_of(name)
        host = urlsplit(f"//{registry}").hostname or ""
        if self.allowed is not None and not {registry, host} & {*self.allowed}:
            raise NotFound(f"it is not in the store, and this node does not pull from {registry}")
        options = ["--src-authfile", str(self.auth_file)] if self.auth_file else []
        if {registry, host} & {*self.insecure} or _is_loopback(host):
            options.append("--src-tls-verify=false")
        settings = directory.with_name("registries.conf")
        try:
            settings.write_text(registry_settings(self.mirrors))
        except InvalidArgument as error:  # That file is the node's, and not the caller's.
            raise Unavailable(str(error)) from None
        program, *arguments = skopeo_copy(f"docker://{name}", directory, *options)
        command = [program, f"--registries-conf={settings}", *arguments]

        deadline = trio.current_time() + self.timeout_s
        delay = _FIRST_DELAY_S
        corrupt_downloads = 0
        while complaint := await _copy(command, directory, max_bytes, report):
            if is_corrupt(complaint):
                corrupt_downloads += 1
                is_worth_retrying = corrupt_downloads < _MAX_CORRUPT_DOWNLOADS
                stage = f"the download from {registry} was corrupt; trying again"
            else:
                is_worth_retrying = is_busy(complaint)
                stage = f"waiting for {registry}, which is busy"
            if not is_worth_retrying or trio.current_time() + delay > deadline:
                raise _error(complaint, registry)
            report(Progress(stage))
            await trio.sleep(delay * random.uniform(0.5, 1))
            delay = min(delay * 2, _LONGEST_DELAY_S)
        return read_image_directory(directory)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _error(complaint: str, registry: str) -> DSecError:
    if "no image found" in complaint:  # for this platform, in an index
        return Unsupported(complaint)
    if _INVALID_NAME.match(complaint):
        return InvalidArgument(complaint)
    error = pull_error(complaint)
    if registry != DOCKER_HUB:
        return error
    # A name with no registry leads to Docker Hub, and so does a mistyped name of a stored image.
    if isinstance(error, Unavailable):
        return Unavailable(f"{error}. If you meant an image in the store, check its name")
    # Docker Hub denies access to what it lacks. A login that it refuses is another matter.
    if isinstance(error, Unauthorized) and "reading manifest" in complaint:
        return NotFound(complaint)
    return error


async def _copy(command: list[str], directory: Path, max_bytes: int, report: Report) -> str | None:
    """Run skopeo once, and return its error message if it failed."""
    size = 0

    async def watch() -> None:
        nonlocal size
        while size <= max_bytes:
            report(Progress("downloading", size))
            await trio.sleep(0.2)
            previous = size
            size = directory_size(directory)
            if size != previous:
                nursery.cancel_scope.deadline = trio.current_time() + STALL_LIMIT_S
        nursery.cancel_scope.cancel()

    done = None
    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.deadline = trio.current_time() + STALL_LIMIT_S
        nursery.start_soon(watch)
        done = await trio.run_process(
            without_oom_protection(command), capture_stdout=True, capture_stderr=True, check=False
        )
        nursery.cancel_scope.cancel()
    if size > max_bytes:
        raise InvalidArgument(f"it is over {max_bytes >> 20} MiB (max_image_mb)")
    if done is None:
        raise Unavailable(f"the registry sent nothing for {STALL_LIMIT_S:.0f} s")
    return skopeo_complaint(done.stderr) if done.returncode else None
