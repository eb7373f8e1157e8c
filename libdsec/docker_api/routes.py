"""The table of the routes that are served."""

import contextlib
import re
from collections.abc import Awaitable, Callable

from anyio.abc import TaskGroup

from libdsec.client import DSecClient
from libdsec.docker_api import archives, lifecycle, logs, options, stats, system
from libdsec.docker_api.container import Container
from libdsec.docker_api.containers import Containers, no_such_container
from libdsec.docker_api.exchange import Exchange
from libdsec.docker_api.execs import Execs
from libdsec.docker_api.images import Images
from libdsec.docker_api.new_images import NewImages
from libdsec.errors import DSecError, SandboxEnded, Unavailable

Handler = Callable[..., Awaitable[None]]
"""A function of the exchange, and of what the braces in its route stand for."""

_VERSION_PREFIX = re.compile(r"^/v[0-9]+\.[0-9]+(?=/)")


class Routes:
    """Passes each request to its handler."""

    def __init__(self, client: DSecClient, containers: Containers, tasks: TaskGroup) -> None:
        self._containers = containers
        images = Images(client)
        new_images = NewImages(client, images, containers)
        life = lifecycle.Lifecycle(containers, images)
        execs = Execs(tasks)
        engine = system.System(client, containers, images)
        on = self._on_container
        table: dict[str, Handler] = {
            "POST /containers/{}/exec": on(execs.create),
            "POST /exec/{}/start": execs.start,
            "GET /exec/{}/json": execs.inspect,
            "POST /exec/{}/resize": execs.resize,
            "POST /containers/create": life.create,
            "POST /containers/prune": life.prune,
            "GET /containers/json": life.list,
            "GET /containers/{}/json": on(lifecycle.inspect),
            "POST /containers/{}/start": on(life.start),
            "POST /containers/{}/restart": on(life.restart),
            "POST /containers/{}/stop": on(lifecycle.stop),
            "POST /containers/{}/kill": on(lifecycle.kill),
            "POST /containers/{}/wait": life.wait,
            "POST /containers/{}/pause": on(lifecycle.pause),
            "POST /containers/{}/unpause": on(lifecycle.unpause),
            "POST /containers/{}/resize": on(lifecycle.resize),
            "DELETE /containers/{}": on(lifecycle.remove),
            "GET /containers/{}/logs": on(logs.logs),
            "POST /containers/{}/attach": on(logs.attach),
            "GET /containers/{}/stats": on(stats.stats),
            "HEAD /containers/{}/archive": on(archives.describe),
            "GET /containers/{}/archive": on(archives.get),
            "PUT /containers/{}/archive": on(archives.put),
            "GET /images/json": images.list,
            "GET /images/{}/json": images.inspect,
            "GET /images/{}/history": images.history,
            "POST /images/{}/tag": images.tag,
            "DELETE /images/{}": images.remove,
            "POST /images/create": new_images.create,
            "POST /commit": new_images.commit,
            "POST /build": new_images.build,
            "GET /_ping": system.ping,
            "HEAD /_ping": system.ping,
            "GET /version": engine.version,
            "GET /info": engine.info,
        }
        self._table = [(re.compile(k.replace("{}", "(.+)")), each) for k, each in table.items()]

    def _on_container(self, handler: Callable[[Exchange, Container], Awaitable[None]]) -> Handler:
        async def handle(exchange: Exchange, reference: str) -> None:
            container = await self._containers.find(reference)
            if handler is not lifecycle.inspect:
                container.check_caller(exchange.peer.caller)
            try:
                await handler(exchange, container)
            except SandboxEnded as error:
                await container.note_error(error)
                if error.fault == "caller" and error.reason == "stopped":
                    raise no_such_container(reference) from None
                raise
            except Unavailable:
                # The node reports a fault only once, and clients pass over some errors.
                with contextlib.suppress(DSecError):
                    await container.status()
                raise

        return handle

    async def handle(self, exchange: Exchange) -> None:
        line = f"{exchange.method} {_VERSION_PREFIX.sub('', exchange.path)}"
        for pattern, handler in self._table:
            if found := pattern.fullmatch(line):
                await handler(exchange, *found.groups())
                return
        options.refuse(line)
