"""A compose file's services as a group of sandboxes, started as `compose up --wait` starts them."""

import contextlib
import os
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any

import anyio

from libdsec.adapters._compose import COMPLETED, HEALTHY, Service, use_built
from libdsec.adapters._compose_volumes import layers_for, run_args_for, with_real_targets
from libdsec.adapters._defaults import run_args
from libdsec.adapters._faults import check_sandbox
from libdsec.adapters._startup import SETTLING_S, Startup
from libdsec.args import NetworkRules
from libdsec.building.steps import Steps
from libdsec.client import DSecClient
from libdsec.errors import DSecError, InvalidArgument, NotFound, SandboxEnded, Unsupported
from libdsec.sandbox import Sandbox


async def _for_each(
    function: Callable[[Service], Coroutine[Any, Any, None]], services: Iterable[Service]
) -> None:
    """Run `function` for all the services at once.

    The first error is raised bare, outside any exception group, since frameworks go by its type.
    """
    try:
        async with anyio.create_task_group() as tasks:
            for each in services:
                tasks.start_soon(function, each)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class Group:
    """The sandboxes of one sample or trial, one for each service."""

    def __init__(
        self,
        services: Mapping[str, Service],
        backend: str = "container",
        address: str | None = None,
    ) -> None:
        self.services = services
        self._backend = backend
        self.sandboxes: dict[str, Sandbox] = {}
        """The sandboxes that have not been stopped, by the names of their services."""
        self.startups: dict[str, Startup] = {}
        self._all_sandboxes: dict[str, Sandbox] = {}
        self._away_at_start_s = 0.0
        self._client = DSecClient(address)
        self._name = os.urandom(8).hex()

    async def build(self, rules: NetworkRules | None = None) -> None:
        """Build the image of each service that has a `build`. `rules` replace the open network."""

        async def build(service: Service) -> None:
            if service.build:
                own_rules = None if service.build["network"] == "none" else rules
                made = await client.build_image(**service.build, network_rules=own_rules)
                use_built(self.services, service, made.name)

        async with DSecClient(self._client.address) as client:
            await _for_each(build, self.services.values())

    async def start(self, rules: NetworkRules, settings: Mapping[str, Any]) -> None:
        """Start all the services, and wait until they are ready. If one fails, stop them all.

        `rules` apply to each service that may reach out. `settings` are run arguments, which
        override each service's own.
        """
        begun = {name: anyio.Event() for name in self.services}
        ready = {name: anyio.Event() for name in self.services}
        needs = (pair for each in self.services.values() for pair in each.needs.items())
        to_complete = {name for name, condition in needs if condition == COMPLETED}

        async def start(service: Service) -> None:
            for name, condition in service.needs.items():
                if condition in (HEALTHY, COMPLETED):
                    await ready[name].wait()
                else:
                    await begun[name].wait()
                    with anyio.move_on_after(SETTLING_S):
                        await ready[name].wait()
            sandbox = self.sandboxes[service.name] = await self._create(service, rules, settings)
            self._all_sandboxes[service.name] = sandbox
            startup = Startup(service, sandbox, await self._config_of(sandbox))
            self.startups[service.name] = startup
            await startup.begin()
            begun[service.name].set()
            if service.name in to_complete:
                await startup.watch(None)
            else:
                await startup.await_ready()
            ready[service.name].set()

        await self._client.open()
        try:
            try:
                await _for_each(start, self.services.values())
            except SandboxEnded:  # a fault, in this service or another, may be why it has failed
                for startup in self.startups.values():
                    startup.excused = []
                await self.check()
                raise
            await self.check()
        except BaseException:
            with contextlib.suppress(DSecError):
                await self.stop()
            raise
        self._away_at_start_s = self._client._transport.away_s

    @property
    def node_away_s(self) -> float:
        """How long calls have waited, since the start, for a node that was away."""
        return self._client._transport.away_s - self._away_at_start_s

    async def _create(
        self, service: Service, rules: NetworkRules, settings: Mapping[str, Any]
    ) -> Sandbox:
        own: dict[str, Any] = {"labels": {"service": service.name}}
        if service.reaches_out:
            own["network_rules"] = rules
        shares_volumes = any(each.is_shared for each in service.volumes)
        if service.has_network and (len(self.services) > 1 or shares_volumes):
            own |= {"group": self._name, "aliases": service.aliases}
        if service.name_servers and service.reaches_out and rules and rules.get("*") is not True:
            raise Unsupported(
                f"with its own `dns`, {service.name} could not find the allowed hosts"
            )
        image = service.image or ""
        backend = "microvm" if service.needs_own_kernel else self._backend
        args = run_args(backend, image, service.run_args, own, settings)
        steps = Steps(self._client)
        volumes = await with_real_targets(steps, args.container_image, service.volumes)
        try:
            layers = await layers_for(steps, args.container_image, volumes)
        except OSError as error:
            raise InvalidArgument(f"the service {service.name!r}: {error}") from None
        if layers:
            args.layers = [*(args.layers or ()), *layers]
        mounts, read_only = run_args_for(volumes)
        if mounts:
            args.mounts = [*(args.mounts or ()), *mounts]
        if read_only:
            args.protected_paths = [*(args.protected_paths or ()), *read_only]
        [created] = await self._client.create_many([args])
        if isinstance(created, DSecError):
            raise created
        return created

    async def _config_of(self, sandbox: Sandbox) -> dict[str, Any]:
        """Return the config of a sandbox's image."""
        info = await sandbox.info()
        try:
            return (await self._client.inspect_image(info.container_image)).image.config
        except NotFound:  # its name has been removed meanwhile
            return (await self._client.inspect_image(info.image_digest)).image.config

    async def check(self) -> None:
        """Raise a retryable error if a fault has touched any service, also one that has stopped.

        Nobody calls most services, so their faults would otherwise pass for the agent's failure.
        """
        for name, sandbox in [*self._all_sandboxes.items()]:
            excused = self.startups[name].excused if name in self.startups else ()
            check_sandbox(await sandbox.info(), f"the service {name!r}", excused)

    async def set_network_rules(self, rules: NetworkRules) -> None:
        """Replace the rules of each running service that may reach out."""

        async def change(service: Service) -> None:
            if service.reaches_out and service.name in self.sandboxes:
                await self.sandboxes[service.name].set_network_rules(rules)

        await _for_each(change, self.services.values())

    async def stop_service(self, name: str) -> None:
        if sandbox := self.sandboxes.get(name):
            await sandbox.stop()
            self.sandboxes.pop(name, None)

    async def leave(self) -> None:
        """Disconnect from the node, and leave the sandboxes running."""
        await self._client.close()

    async def stop(self, *, check: bool = False) -> None:
        """Stop all the sandboxes, and disconnect.

        With `check`, look for faults once they have stopped, when no more can come.
        """
        with anyio.CancelScope(shield=True):
            try:
                await _for_each(lambda each: self.stop_service(each.name), self.services.values())
                if check:
                    await self.check()
            finally:
                await self.leave()
