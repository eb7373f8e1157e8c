"""Pulls from a registry with skopeo, and tries again after any failure that may pass."""

import ipaddress
import json
import os
import random
import re
from collections.abc import Mapping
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
    copy_arguments,
    directory_size,
    leave_out,
    read_layout,
    skopeo,
    skopeo_complaint,
)
from libdsec.protocol import fields
from libdsec.registry_errors import is_away, is_busy, is_corrupt, pull_error
from libdsec.registry_settings import registry_settings
from libdsec.results import Progress

STALL_LIMIT_S = 300.0
_FIRST_DELAY_S = 1.0
_LONGEST_DELAY_S = 60.0
_MAX_CORRUPT_DOWNLOADS = 3
_SETTINGS = "registries.conf"
_INVALID_NAME = re.compile(
    r"(error parsing image name \S+ )?invalid (reference|image name|source name)", re.IGNORECASE
)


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
    proxy_variables: Mapping[str, str]

    def start_pull(self, name: str, scratch: Path, max_bytes: int, report: Report) -> "Pull":
        """Prepare to pull an image into the directory `scratch`."""
        registry = registry_of(name)
        host = urlsplit(f"//{registry}").hostname or ""
        if self.allowed is not None and not {registry, host} & {*self.allowed}:
            raise NotFound(f"it is not in the store, and this node does not pull from {registry}")
        options = [f"authfile={self.auth_file}"] if self.auth_file else []
        if {registry, host} & {*self.insecure} or _is_loopback(host):
            options.append("tls-verify=false")
        try:
            (scratch / _SETTINGS).write_text(registry_settings(self.mirrors))
        except InvalidArgument as error:  # That file is the node's, and not the caller's.
            raise Unavailable(str(error)) from None
        return Pull(name, options, scratch, max_bytes, self, report)


class Pull:
    """One pull of an image. What it has downloaded is kept when it has to try again."""

    def __init__(
        self,
        name: str,
        options: list[str],
        scratch: Path,
        max_bytes: int,
        registries: Registries,
        report: Report,
    ) -> None:
        self._name = name
        self._registry = registry_of(name)
        self._options = options
        self._scratch = scratch
        self._max_bytes = max_bytes
        self._timeout_s = registries.timeout_s
        self._environment = {**os.environ, **registries.proxy_variables}
        self._report = report
        self._archives: list[str] | None = None

    async def list_archives(self) -> list[str]:
        """Return the digests of the image's archives. From now on its tag may move."""
        options = [f"--{each}" for each in self._options]
        arguments = ["inspect", "--no-tags", *options, "--", f"docker://{self._name}"]
        about = json.loads(await self._run(arguments, self._scratch))
        repository = re.sub(r"(:[\w.-]+)?(@.*)?$", "", self._name)
        self._name = f"{repository}@{about['Digest']}"
        self._archives = about["Layers"] or []
        return self._archives[: fields.MAX_IMAGE_LAYERS]

    async def download(self, *, skipped: int) -> ImageFiles:
        """Download the image that `list_archives` found, but for its `skipped` lowest archives."""
        assert self._archives is not None
        layout = self._scratch / f"without-{skipped}"
        leave_out(layout, self._archives, skipped)
        options = [f"--src-{each}" for each in self._options]
        await self._run(copy_arguments(f"docker://{self._name}", layout, *options), layout)
        return read_layout(layout, skipped)

    async def _run(self, arguments: list[str], directory: Path) -> bytes:
        """Run skopeo until it succeeds or is not worth another try, and return its output."""
        settings = f"--registries-conf={self._scratch / _SETTINGS}"
        command = [*skopeo(self._scratch), settings, *arguments]
        deadline = trio.current_time() + self._timeout_s
        delay = _FIRST_DELAY_S
        corrupt_downloads = 0
        while True:
            output, complaint = await _run_once(
                command, self._environment, directory, self._max_bytes, self._report
            )
            if complaint is None:
                return output
            if is_corrupt(complaint):
                corrupt_downloads += 1
                is_worth_retrying = corrupt_downloads < _MAX_CORRUPT_DOWNLOADS
                stage = f"the download from {self._registry} was corrupt; trying again"
            else:
                # A registry that has never answered is more likely misnamed than restarting.
                has_answered = self._archives is not None
                is_worth_retrying = is_busy(complaint) or (has_answered and is_away(complaint))
                stage = f"waiting for {self._registry}, which is busy"
            if not is_worth_retrying or trio.current_time() + delay > deadline:
                raise _error(complaint, self._registry)
            self._report(Progress(stage))
            await trio.sleep(delay * random.uniform(0.5, 1))
            delay = min(delay * 2, _LONGEST_DELAY_S)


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


async def _run_once(
    command: list[str], environment: dict[str, str], directory: Path, max_bytes: int, report: Report
) -> tuple[bytes, str | None]:
    """Run skopeo, and return its output, and its error message if it failed."""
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
            without_oom_protection(command),
            capture_stdout=True,
            capture_stderr=True,
            check=False,
            env=environment,
        )
        nursery.cancel_scope.cancel()
    if size > max_bytes:
        raise InvalidArgument(f"it is over {max_bytes >> 20} MiB (max_image_mb)")
    if done is None:
        for unfinished in directory.glob("oci-put-blob*"):
            unfinished.unlink()
        return b"", f"the registry sent nothing for {STALL_LIMIT_S:.0f} s"
    return done.stdout, skopeo_complaint(done.stderr) if done.returncode else None
