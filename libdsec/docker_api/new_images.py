"""The handlers that make images: pulls, imports, commits and builds."""

import codecs
import contextlib
import copy
import os
import posixpath
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import anyio
from anyio import to_thread

from libdsec._unpack import Unpacker
from libdsec.building import dockerfile
from libdsec.building.running import SANDBOXS_OWN, StepFailed
from libdsec.building.state import State
from libdsec.building.steps import Steps
from libdsec.building.trees import MAX_ENTRIES
from libdsec.client import DSecClient
from libdsec.docker_api import options, trees
from libdsec.docker_api.containers import Containers
from libdsec.docker_api.exchange import JSON, MAX_ARCHIVE_BYTES, Exchange
from libdsec.docker_api.images import COMMITTED_FROM, UNTAGGED_PREFIX, Images, name_of
from libdsec.docker_api.tasks import task_group
from libdsec.errors import DSecError, NotFound, Unauthorized
from libdsec.http_server import HttpError
from libdsec.image_directory import STEP_PREFIX
from libdsec.image_variables import set_variables
from libdsec.results import ImageInfo

_IMAGE_SETTINGS = (
    *("Cmd", "Entrypoint", "Env", "ExposedPorts", "Labels", "StopSignal", "User", "Volumes"),
    "WorkingDir",
)
_CHANGES = (
    *("CMD", "ENTRYPOINT", "ENV", "EXPOSE", "HEALTHCHECK", "LABEL", "ONBUILD", "STOPSIGNAL"),
    *("USER", "VOLUME", "WORKDIR"),
)
_REFUSED_IN_BUILDS = ("remote", "extrahosts", "outputs")
_MAX_UNSENT_PIECES = 4096


def _changed(config: Mapping[str, Any], changes: Iterable[str]) -> dict[str, Any]:
    """Return an image's settings after some instructions of a Dockerfile."""
    state = State("", copy.deepcopy(dict(config)), "\\")
    [stage, *others] = dockerfile.parse("\n".join(["FROM scratch", *changes])).stages
    for instruction in [*stage.instructions, *(each.start for each in others)]:
        if instruction.name not in _CHANGES:
            raise HttpError(400, f"{instruction.name} is not a valid change command")
        if instruction.name == "WORKDIR":
            path = posixpath.join(state.workdir, state.expand(instruction.text))
            state.config["WorkingDir"] = posixpath.normpath(path)
        else:
            state.apply(instruction)
    return state.config


def _new_name(exchange: Exchange) -> str:
    if repository := exchange.text("repo"):
        return name_of(repository, exchange.text("tag"))
    return UNTAGGED_PREFIX + os.urandom(16).hex()


def _temporary_name() -> str:
    """Return a name that no listing shows, and that `gc` removes."""
    return STEP_PREFIX + os.urandom(32).hex()


def _unpack_context(archive: IO[bytes], directory: str) -> None:
    stream = trees.TreeStream(trees.in_archive(archive))
    unpacker = Unpacker(os.fsencode(directory), MAX_ARCHIVE_BYTES, MAX_ENTRIES)
    with contextlib.closing(unpacker):
        for piece in stream.pieces():
            unpacker.feed(piece)
        unpacker.finish()


def _dockerfile_in(context: Path, name: str) -> Path:
    """Return the Dockerfile's path. A link must not make this server read one of its own files."""
    path = Path(os.path.realpath(context / name.lstrip("/")))
    if not (path.is_relative_to(context) and path.is_file()):
        raise HttpError(400, f"Cannot locate specified Dockerfile: {name}")
    return path


def _message_of(error: DSecError) -> str:
    if not isinstance(error, StepFailed):
        return str(error)
    command = " ".join(error.argv)
    return f"The command '{command}' returned a non-zero code: {error.exit_code}"


class NewImages:
    """Stores images on behalf of Docker's clients."""

    def __init__(self, client: DSecClient, images: Images, containers: Containers) -> None:
        self._client = client
        self._images = images
        self._containers = containers

    async def _store(
        self, name: str, digest: str, config: dict[str, Any], source: str
    ) -> ImageInfo:
        return self._images.remember(
            await Steps(self._client).name_image(name, digest, config, source)
        )

    async def create(self, exchange: Exchange) -> None:
        """Pull or import an image. The response waits for the end, so that its status is true."""
        await self._images.check_platform(exchange.text("platform"))
        if exchange.text("fromImage"):
            lines = await self._pull(exchange)
        elif exchange.text("fromSrc") == "-":
            lines = [await self._import(exchange)]
        else:
            options.refuse("an import from a URL")
        await exchange.begin(JSON)
        for line in lines:
            await exchange.write_json({"status": line})
        await exchange.end()

    async def _pull(self, exchange: Exchange) -> list[str]:
        repository, tag = exchange.text("fromImage"), exchange.text("tag")
        if not tag and ":" not in repository.rpartition("/")[2]:
            options.refuse("a pull of all tags")
        name = name_of(repository, tag)
        try:
            async with exchange.while_connected():
                image = await self._client.import_image(f"docker://{name}", name)
        except (NotFound, Unauthorized) as error:
            raise HttpError(404, f"pull access denied, or No such image: {error}") from None
        self._images.remember(image)
        return [f"Digest: {image.digest}", f"Status: Downloaded newer image for {name}"]

    async def _import(self, exchange: Exchange) -> str:
        config = _changed({}, exchange.texts("changes"))
        async with exchange.body_in_file() as archive:
            files = await self._client.import_image(archive.name, _temporary_name())
        return (await self._store(_new_name(exchange), files.digest, config, "import")).digest

    async def commit(self, exchange: Exchange) -> None:
        given = await exchange.json()
        container = await self._containers.find(exchange.text("container"))
        base = await self._images.find((await container.status()).info.image_digest)
        container.check_no_fault()
        config = dict(base.config)
        for key in _IMAGE_SETTINGS:
            config[key] = given.get(key) or container.config.get(key)
        config["Env"] = [each for each in container.config.get("Env") or () if "=" in each]
        set_variables(config, options.variables(given.get("Env")))
        config = _changed({k: v for k, v in config.items() if v}, exchange.texts("changes"))
        bound = [each.real_target for each in container.record.binds] if container.record else []
        files = await Steps(self._client).pack(
            container.sandbox, _temporary_name(), without=[*bound, *SANDBOXS_OWN]
        )
        image = await self._store(_new_name(exchange), files, config, COMMITTED_FROM + base.digest)
        await exchange.reply(201, {"Id": image.digest})

    async def build(self, exchange: Exchange) -> None:
        for name in _REFUSED_IN_BUILDS:
            if exchange.text(name) not in ("", "null"):
                options.refuse(f"a build's parameter {name}")
        if exchange.text("version", "1") != "1":
            options.refuse("BuildKit; set DOCKER_BUILDKIT=0")
        await self._images.check_platform(exchange.text("platform"))
        with tempfile.TemporaryDirectory(prefix="dsec-docker-") as scratch:
            context = Path(os.path.realpath(scratch), "context")
            async with exchange.body_in_file() as archive:
                await to_thread.run_sync(_unpack_context, archive, str(context))
            file = _dockerfile_in(context, exchange.text("dockerfile", "Dockerfile"))
            await exchange.begin(JSON)
            async with exchange.while_connected():
                await self._report_build(exchange, context, file)
        await exchange.end()

    async def _report_build(self, exchange: Exchange, context: Path, file: Path) -> None:
        is_quiet = exchange.flag("q")
        sender, receiver = anyio.create_memory_object_stream[bytes](_MAX_UNSENT_PIECES)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")

        def on_output(data: bytes) -> None:
            with contextlib.suppress(anyio.WouldBlock):  # A client that reads nothing misses some.
                sender.send_nowait(data)

        async def pass_output_on() -> None:
            with receiver:
                async for data in receiver:
                    if not is_quiet:
                        await exchange.write_json({"stream": decoder.decode(data)})

        failure = None
        async with task_group() as tasks:
            tasks.start_soon(pass_output_on)
            with sender:
                try:
                    image = await self._build(exchange, context, file, on_output)
                except DSecError as error:
                    failure = _message_of(error).replace(f"{context}/", "")
        if failure:
            await exchange.write_json({"errorDetail": {"message": failure}, "error": failure})
            return
        await exchange.write_json({"aux": {"ID": image.digest}})
        lines = [f"Successfully built {image.digest.removeprefix('sha256:')}"]
        lines += (f"Successfully tagged {each}" for each in exchange.texts("t"))
        for line in [image.digest] if is_quiet else lines:
            await exchange.write_json({"stream": f"{line}\n"})

    async def _build(
        self, exchange: Exchange, context: Path, file: Path, on_output: Callable[[bytes], None]
    ) -> ImageInfo:
        names = exchange.texts("t")
        labels = exchange.map("labels")
        arguments = {k: v for k, v in exchange.map("buildargs").items() if v is not None}
        image = await self._client.build_image(
            context,
            names[0] if names and not labels else None,
            dockerfile=file,
            build_args=arguments,
            target=exchange.text("target") or None,
            network=exchange.text("networkmode") or None,
            force=exchange.flag("nocache") or exchange.flag("pull"),
            on_output=on_output,
        )
        if labels:
            config = image.config | {"Labels": (image.config.get("Labels") or {}) | labels}
            name = names[0] if names else UNTAGGED_PREFIX + os.urandom(16).hex()
            image = await self._store(name, image.digest, config, image.source)
        for name in names[1:]:
            await self._images.add_name(image, name)
        return self._images.remember(image)
