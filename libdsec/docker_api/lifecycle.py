"""The handlers that make, list, start, stop, wait for and remove containers."""

import contextlib

from libdsec.docker_api import descriptions, options, streams
from libdsec.docker_api.container import Container, signal_of
from libdsec.docker_api.containers import Containers
from libdsec.docker_api.exchange import JSON, Exchange
from libdsec.docker_api.images import Images
from libdsec.errors import DSecError, SandboxEnded
from libdsec.http_server import HttpError

_KILL = (9, "KILL", "SIGKILL")


class Lifecycle:
    """The handlers that need more than one container."""

    def __init__(self, containers: Containers, images: Images) -> None:
        self._containers = containers
        self._images = images

    async def create(self, exchange: Exchange) -> None:
        given = await exchange.json()
        if not isinstance(given.get("Image"), str):
            raise HttpError(400, "a container needs an Image")
        await self._images.check_platform(exchange.text("platform"))
        image = await self._images.find(given["Image"])
        container, warnings = await self._containers.create(
            given, image, exchange.text("name"), exchange.peer.caller
        )
        await exchange.reply(201, {"Id": container.id, "Warnings": warnings})

    async def list(self, exchange: Exchange) -> None:
        filters = exchange.filters(*descriptions.FILTERS)
        for name in ("since", "before"):
            if exchange.text(name):
                options.refuse(f"the parameter {name}")
        if "ancestor" in filters:
            filters["ancestor"] = [await self._digest_of(each) for each in filters["ancestor"]]
        limit = int(exchange.number("limit") or 0)
        shows_all = exchange.flag("all") or limit > 0 or "status" in filters or "exited" in filters
        found = [
            descriptions.summary(each)
            for each in await self._containers.all()
            if (shows_all or each.last.is_running) and descriptions.is_selected(each, filters)
        ]
        await exchange.reply(200, found[:limit] if limit > 0 else found)

    async def _digest_of(self, image: str) -> str:
        with contextlib.suppress(HttpError):
            return (await self._images.find(image)).digest
        return ""

    async def prune(self, exchange: Exchange) -> None:
        filters = exchange.filters("label")
        removed = []
        size = 0
        for each in await self._containers.all():
            if not each.last.is_running and descriptions.is_selected(each, filters):
                with contextlib.suppress(SandboxEnded, HttpError):  # It has gone, or been started.
                    used = await each.sandbox.stats()
                    await each.remove(force=False)
                    removed.append(each.id)
                    size += used.disk_bytes or 0
        await exchange.reply(200, {"ContainersDeleted": removed, "SpaceReclaimed": size})

    async def start(self, exchange: Exchange, container: Container) -> None:
        try:
            self._containers.refuse_shared_binds(container)
            has_started = await container.start(exchange.peer.caller)
        except (DSecError, HttpError, OSError):
            # `docker run --rm` waits for this removal. After a run, the container sees to it.
            if container.host_config.get("AutoRemove") and not container.last.runs:
                with contextlib.suppress(DSecError, HttpError):
                    await container.remove(force=False)
            raise
        await exchange.reply(204 if has_started else 304)

    async def restart(self, exchange: Exchange, container: Container) -> None:
        self._containers.refuse_shared_binds(container)
        signal = signal_of(exchange.text("signal"))
        await container.restart(exchange.peer.caller, signal, exchange.number("t"))
        await exchange.reply(204)

    async def wait(self, exchange: Exchange, reference: str) -> None:
        container = await self._containers.find(reference, may_be_removed=True)
        condition = exchange.text("condition", "not-running")
        if condition not in ("not-running", "next-exit", "removed"):
            raise HttpError(400, f"there is no condition {condition[:64]!r}")
        async with exchange.while_connected(), container.in_use():
            # docker-py needs no early head, and so can be told of a fault by the status.
            if condition == "not-running" and exchange.is_from_docker_py:
                code = await container.wait_for_exit()
                await exchange.reply(200, {"StatusCode": code})
            else:
                await _wait_after_head(exchange, container, condition)


async def _wait_after_head(exchange: Exchange, container: Container, condition: str) -> None:
    """Wait after the response's head, since Docker's client goes on only once it has that."""
    status = container.last
    with contextlib.suppress(SandboxEnded):
        status = await container.status()
    container.check_trusted()
    await exchange.begin(JSON)
    try:
        if condition == "removed":
            code = await container.wait_for_removal()
        else:
            with container.being_read():
                if condition == "next-exit" and not status.is_running:
                    await container.next_run(status)
                code = await container.wait_for_exit()
    except (DSecError, HttpError) as error:
        # No client takes a body that is not JSON, and has no proper end, for an exit code.
        await exchange.write(str(error).encode(errors="replace"))
        raise
    await exchange.write_json({"StatusCode": code})
    await exchange.end()


async def inspect(exchange: Exchange, container: Container) -> None:
    if not container.is_brand_new:  # docker-py inspects each container as part of making it.
        await container.status()
    await exchange.reply(200, descriptions.inspection(container))


async def stop(exchange: Exchange, container: Container) -> None:
    was_running = await container.stop(signal_of(exchange.text("signal")), exchange.number("t"))
    await exchange.reply(204 if was_running else 304)


async def kill(exchange: Exchange, container: Container) -> None:
    signal = signal_of(exchange.text("signal").upper()) or "KILL"
    with container.being_read():
        await (await container.running_process()).send_signal(signal)
        if signal in _KILL:
            await container.status(wait=True)
    await exchange.reply(204)


async def pause(exchange: Exchange, container: Container) -> None:
    await container.running_process()
    if container.last.is_paused:
        raise HttpError(409, f"container {container.id} is already paused")
    await container.sandbox.pause()
    await container.status()
    await exchange.reply(204)


async def unpause(exchange: Exchange, container: Container) -> None:
    if not (await container.status()).is_paused:
        raise HttpError(409, f"container {container.id} is not paused")
    await container.sandbox.resume()
    await container.status()
    await exchange.reply(204)


async def resize(exchange: Exchange, container: Container) -> None:
    # A quick command has often ended by now, and Docker's client would complain of an error.
    status = await container.status()
    if not status.runs or status.is_paused:
        raise HttpError(409, f"container {container.id} is not running")
    await streams.resize(exchange, container.process_of(status.runs[-1]))


async def remove(exchange: Exchange, container: Container) -> None:
    if exchange.flag("link"):
        options.refuse("links")
    await container.remove(force=exchange.flag("force"))
    await exchange.reply(204)
