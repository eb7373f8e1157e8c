"""Builds a Dockerfile with buildah, here and with the caller's rights, and stores the image."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from libdsec._build_key import build_key, ignore_file
from libdsec._exchange import ProgressHandler
from libdsec._image_upload import send_image
from libdsec._programs import run_program
from libdsec._requester import Requester
from libdsec.errors import DSecError, InvalidArgument, NotFound, Unavailable, Unsupported
from libdsec.image_directory import directory_size, read_image_directory
from libdsec.protocol import operations
from libdsec.registry_errors import pull_error
from libdsec.registry_settings import registry_settings
from libdsec.results import ImageInfo, Progress

NAME_PREFIX = "dsec-build:"
_SHOWN_BYTES = 4000
# buildah can reuse a step though what it mounts, or its here-document, has changed.
_MISLEADS_THE_CACHE = re.compile(rb"--mount=(?!\S*type=(?:cache|secret|ssh|tmpfs))|<<")
_FAILED_PULL = re.compile(
    r"creating build container: .*(initializing|(reading|writing) (config )?blob|not match)",
    re.DOTALL,
)
# Here buildah keeps the cause to itself. Only an image's name, and no stage's, has a / or a :.
_FAILED_PULL_TO_COPY_FROM = re.compile(r"COPY --from=\S*[/:]\S*: no stage or image found")


@dataclass(frozen=True)
class Build:
    """The arguments of `DSecClient.build_image`."""

    context: Path
    dockerfile: Path | None
    build_args: Mapping[str, str]
    target: str | None
    network: str | None
    force: bool
    on_output: Callable[[bytes], object]
    on_progress: ProgressHandler

    def options(self) -> list[str]:
        """Return those of buildah's options that decide what is built."""
        words = [f"--target={self.target}"] if self.target else []
        for name, value in sorted(self.build_args.items()):
            is_text = isinstance(name, str) and isinstance(value, str) and "\0" not in name + value
            if not is_text or not name or "=" in name:
                raise InvalidArgument(f"build_args must map names to text, unlike {name!r}")
            words.append(f"--build-arg={name}={value}")
        return words

    def file(self) -> Path:
        if not self.context.is_dir():
            raise NotFound(f"{str(self.context)!r} is not a directory")
        usual = [self.context / name for name in ("Dockerfile", "Containerfile")]
        candidates = [self.dockerfile] if self.dockerfile else usual
        if found := next(filter(Path.is_file, candidates), None):
            return found.absolute()
        raise NotFound(f"there is no file {str(candidates[0])!r} to build from")

    def key(self) -> str:
        try:
            return build_key(self.context, self.file(), self.options())
        except OSError as error:
            raise InvalidArgument(f"cannot read {error.filename!r}: {error.strerror}") from None


@contextlib.asynccontextmanager
async def _build_lock(
    requester: Requester, key: str, on_progress: ProgressHandler
) -> AsyncIterator[None]:
    """Hold a lock file, so that tasks and processes that want the same image build it once."""
    import fcntl  # It is imported here because only Linux gets this far.

    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dsec/builds")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # without a lock it is only slower
            directory.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((directory / key).open("a"))
            stack.callback((directory / key).unlink, missing_ok=True)
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                on_progress(Progress("waiting for another build"))
                await requester.transport.sleep(0.2)
        yield


def _build_error(build: Build, output: str) -> DSecError:
    """Blame the platform if the build failed for want of a registry, and else the Dockerfile."""
    message = f"cannot build {build.file()}; buildah ended with:\n{output}"
    complaint = f"\n{output}".rpartition("\nError: ")[2]
    if _FAILED_PULL.match(complaint) and "no image found" not in complaint:
        if pull_error(complaint).retryable:
            return Unavailable(message)
    elif _FAILED_PULL_TO_COPY_FROM.match(complaint):
        return Unavailable(f"{message}\nIts registry has failed, or the name is wrong")
    return InvalidArgument(message)


async def _run_buildah(requester: Requester, build: Build, program: str, scratch: Path) -> Path:
    """Build the image, and return the directory that holds it."""
    log, image, id_file = scratch / "log", scratch / "image", scratch / "id"
    settings = scratch / "registries.conf"
    settings.write_text(registry_settings())
    env = os.environ | {"CONTAINERS_REGISTRIES_CONF": str(settings)}
    # Docker's format keeps HEALTHCHECK and SHELL.
    command = [program, "build", "--force-rm", "--format=docker", *build.options()]
    command.append(f"--layers={not _MISLEADS_THE_CACHE.search(build.file().read_bytes())}".lower())
    command += [f"--file={build.file()}", f"--iidfile={id_file}"]
    if build.force:
        command += ["--no-cache", "--pull-always"]
    if build.network:
        command.append(f"--network={build.network}")
    if ignores := ignore_file(build.context, build.file()):
        command.append(f"--ignorefile={ignores.absolute()}")
    log.touch()
    with log.open("rb") as output:

        def pass_on() -> None:
            while piece := output.read(1 << 20):
                build.on_output(piece)

        code = await run_program(
            requester, [*command, str(build.context.absolute())], log, pass_on, env
        )
        pass_on()

        def report_size() -> None:
            build.on_progress(Progress("reading", directory_size(image)))

        if code == 0:
            built = id_file.read_text().strip().removeprefix("sha256:")
            command = [program, "push", "--quiet", "--disable-compression", built, f"dir:{image}"]
            code = await run_program(requester, command, log, report_size, env)
        if code != 0:
            output.seek(max(0, log.stat().st_size - _SHOWN_BYTES))
            last = output.read().decode(errors="replace").strip()
            raise _build_error(build, last)
    return image


async def build_image(requester: Requester, build: Build, name: str | None) -> ImageInfo:
    key = await requester.transport.blocking(build.key)

    async def stored() -> ImageInfo | None:
        """Return the image if the store has it. The node also checks the name, before any work."""
        with contextlib.suppress(NotFound):
            found = await requester.call(
                operations.INSPECT_IMAGE, {"name": name or NAME_PREFIX + key}
            )
            if not build.force and found.image.source == NAME_PREFIX + key:
                return found.image
        return None

    if image := await stored():
        return image
    if (program := shutil.which("buildah")) is None:
        raise Unsupported("building a Dockerfile needs buildah: install the `buildah` package")
    async with _build_lock(requester, key, build.on_progress):
        if image := await stored():
            return image
        # Images are large, and /tmp may be in memory.
        top = os.environ.get("TMPDIR") or next(filter(os.path.isdir, ["/var/tmp"]), None)
        with tempfile.TemporaryDirectory(prefix="dsec-build-", dir=top) as scratch:
            directory = await _run_buildah(requester, build, program, Path(scratch))
            if await requester.transport.blocking(build.key) != key:
                key = os.urandom(16).hex()  # it is not known which of the files went in
            source = NAME_PREFIX + key
            files = read_image_directory(directory)
            return await send_image(requester, files, source, name or source, build.on_progress)
