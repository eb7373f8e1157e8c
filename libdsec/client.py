"""The async client."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from libdsec import _fncalls, wire
from libdsec._async_link import AsyncLink
from libdsec._cluster import ClusterCalls
from libdsec._embedded import EmbeddedDaemon, StrPath
from libdsec._endpoints import GREETING_TIMEOUT_S, endpoint_of, to_address
from libdsec._exchange import Exchange, ProgressHandler
from libdsec._image_upload import upload_image, upload_layer
from libdsec._inputs import Content, local_path, plain, to_list
from libdsec._link import Link
from libdsec._scripted_link import ScriptedLink
from libdsec.args import (
    DSecContainerRunArgs,
    DSecFnCallArgs,
    DSecMicroVMRunArgs,
    DSecRolloutArgs,
    DSecVMRunArgs,
    RunArgs,
    to_wire,
)
from libdsec.errors import DSecError, InvalidArgument
from libdsec.results import (
    Collected,
    FnCallResult,
    ImageDetails,
    ImageInfo,
    LayerInfo,
    NodeInfo,
    NodeLoad,
    Paused,
    RolloutInfo,
    SandboxInfo,
    Stats,
    from_wire,
)
from libdsec.rollout import Rollout, rollout_to_wire
from libdsec.sandbox import Sandbox
from libdsec.trajectory import Step, read_trajectory

_TIMEOUT_SLACK_S = 2.0  # the node enforces a timeout itself, and says why it passed


class DSecClient(ClusterCalls):
    """A connection to a node or a cluster, for asyncio or trio. Tasks may share it."""

    def __init__(
        self,
        address: StrPath | None = None,
        *,
        reconnect_timeout: float = 60,
        token: str | None = None,
        ca_file: StrPath | None = None,
    ) -> None:
        """If the node goes away, calls wait `reconnect_timeout` seconds for it to come back."""
        reconnect_timeout = plain(reconnect_timeout)
        if not isinstance(reconnect_timeout, int | float) or not reconnect_timeout >= 0:
            raise InvalidArgument(f"reconnect_timeout must be seconds, not {reconnect_timeout!r}")
        self._reconnect_timeout = reconnect_timeout
        self.address = to_address(address or os.environ.get("DSEC_ADDRESS") or wire.DEFAULT_SOCKET)
        if not isinstance(token, str | None):
            raise InvalidArgument(f"token must be text, not {type(token).__name__}")
        self._token = os.environ.get("DSEC_TOKEN") if token is None else token
        self._ca_file = local_path("ca_file", ca_file or os.environ.get("DSEC_CA_FILE", ""))
        self._link: Link = AsyncLink()
        self._daemon: EmbeddedDaemon | None = None

    @classmethod
    def embedded(
        cls,
        *,
        config: StrPath | None = None,
        state_dir: StrPath | None = None,
        store: StrPath | None = None,
    ) -> Self:
        """A client with a private daemon, which starts on `open` and ends on `close`.

        It takes its sandboxes with it, and shares the host's images. The arguments are `dsecd`'s.
        """
        client = cls()
        client._daemon = EmbeddedDaemon(config=config, state_dir=state_dir, store=store)
        return client

    def __getstate__(self) -> dict[str, Any]:
        """A copy of an open embedded client uses its daemon, and does not own it."""
        return vars(self) | {"_daemon": None if self._link.is_open else self._daemon}

    async def open(self) -> Self:
        if self._link.is_open:
            return self
        try:
            if self._daemon is not None:
                self.address = await self._link.blocking(self._daemon.start)
            self._link.endpoint = endpoint_of(self.address, self._token, self._ca_file)
            self._link.is_open = True
            self._link.is_in_worker = self.address == wire.WORKER_ADDRESS
            await self._link.call("node_info", {}, patience=GREETING_TIMEOUT_S)
            self._link.reconnect_timeout = 0 if self._daemon else self._reconnect_timeout
        except BaseException:
            await self.close()
            raise
        return self

    async def close(self) -> None:
        """Ends the calls in flight. Sandboxes live on, unless the daemon is embedded."""
        self._link.is_open = False
        self._link.reconnect_timeout = 0
        self._link.close()
        if self._daemon is not None:
            await self._link.shielded(self._link.blocking(self._daemon.stop))

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def node_info(self) -> NodeInfo:
        return from_wire(NodeInfo, await self._link.call("node_info", {}))

    async def node_load(self) -> NodeLoad:
        return from_wire(NodeLoad, await self._link.call("node_load", {}))

    async def drain(self, enabled: bool = True, *, stop: bool = False) -> None:
        """While a node drains it refuses creates, also after a restart.

        `stop` ends its sandboxes too. Their callers get SandboxLost, and so can try elsewhere.
        """
        await self._link.call("drain", {"enabled": enabled, "stop": stop})

    async def run_container(
        self,
        args: DSecContainerRunArgs,
        timeout: float | None = None,
        *,
        on_progress: ProgressHandler | None = None,
    ) -> Sandbox:
        """Starts a container, importing its image first if the node lacks it.

        `timeout` bounds the wait for it to be ready. `on_progress` hears of the import.
        """
        return await self._create_one("container", args, timeout, on_progress)

    async def run_microvm(
        self,
        args: DSecMicroVMRunArgs,
        timeout: float | None = None,
        *,
        on_progress: ProgressHandler | None = None,
    ) -> Sandbox:
        """As `run_container`, under a kernel of its own."""
        return await self._create_one("microvm", args, timeout, on_progress)

    async def run_vm(
        self,
        args: DSecVMRunArgs,
        timeout: float | None = None,
        *,
        on_progress: ProgressHandler | None = None,
    ) -> Sandbox:
        """Starts a whole system from a disk that `dsecctl vm import` has stored."""
        return await self._create_one("vm", args, timeout, on_progress)

    async def restore(self, name: str, timeout: float | None = None) -> Sandbox:
        """A new sandbox that goes on where a VM was when it was saved, on any node of the store."""
        return Sandbox(
            self._link, await self._link.call("restore", {"name": name, "timeout": timeout})
        )

    async def _create_one(
        self,
        backend: str,
        args: RunArgs,
        timeout: float | None,
        on_progress: ProgressHandler | None,
    ) -> Sandbox:
        [created] = await self._create([args], timeout, on_progress, backend)
        if isinstance(created, DSecError):
            raise created
        return created

    async def create_many(
        self, list_of_args: Iterable[RunArgs], timeout: float | None = None
    ) -> builtins.list[Sandbox | DSecError]:
        """Starts them all at once, and gives a sandbox or an error for each, in order."""
        all_args = to_list("list_of_args", list_of_args, "run arguments")
        return await self._create(all_args, timeout, None)

    async def _create(
        self,
        all_args: builtins.list[RunArgs],
        timeout: float | None,
        on_progress: ProgressHandler | None,
        backend: str | None = None,
    ) -> builtins.list[Sandbox | DSecError]:
        timeout = plain(timeout)
        patience = (
            timeout + _TIMEOUT_SLACK_S if isinstance(timeout, int | float) and timeout > 0 else None
        )

        def exchange(args: RunArgs) -> Exchange | DSecError:
            try:
                given = to_wire(args, backend)
            except InvalidArgument as error:
                return error
            request = {
                "backend": given.get("backend", "container"),
                "args": given,
                "timeout": timeout,
            }
            request["progress"] = on_progress is not None
            return Exchange("create", request, on_progress=on_progress, patience=patience)

        def outcome(each: Exchange | DSecError, args: RunArgs) -> Sandbox | DSecError:
            if isinstance(each, DSecError):
                return each
            if each.reply is not None:
                link = self._link
                if args.key:
                    link = ScriptedLink(link, args.secrets or (), to_wire(args, backend))
                return Sandbox(link, each.reply)
            error = each.error or failure
            return error if isinstance(error, DSecError) else DSecError(str(error))

        exchanges = [*map(exchange, all_args)]
        failure = None
        try:
            await self._link.perform([each for each in exchanges if isinstance(each, Exchange)])
        except DSecError as error:
            if not self._link.is_open:
                raise
            failure = error
        return [*map(outcome, exchanges, all_args)]

    async def run_fncall(self, args: DSecFnCallArgs) -> FnCallResult:
        """Runs one program, in a place that nothing has used before."""
        result: FnCallResult = (await _fncalls.run(self._link, args, None))[0]
        return result

    async def run_fncall_batch(
        self,
        args: DSecFnCallArgs,
        inputs: Iterable[Content | None],
        *,
        return_errors: bool = False,
    ) -> builtins.list[Any]:
        """Compiles it once, and runs it clean on each input. Gives a FnCallResult for each.

        If the platform cannot run an input, even at the third try, the whole call raises. With
        `return_errors`, that input gets the DSecError in place of its result.
        """
        inputs = to_list("inputs", inputs, "each run's input")
        return await _fncalls.run(self._link, args, inputs, return_errors=return_errors)

    async def attach(self, id: str) -> Sandbox:
        """A handle on a sandbox, running or ended, by its id or a unique prefix of it."""
        return Sandbox(self._link, await self._link.call("attach", {"id": id}))

    async def inspect(self, id: str) -> SandboxInfo:
        """A sandbox's `info()`, by its id or a prefix. Unlike `attach`, it is not activity."""
        return await Sandbox(self._link, id).info()

    async def stats(self, id: str, *, disk: bool = True) -> Stats:
        """A sandbox's `stats()`, in the same way."""
        return await Sandbox(self._link, id).stats(disk=disk)

    async def list(
        self,
        *,
        job: str | None = None,
        labels: Mapping[str, str] | None = None,
        include_ended: bool = False,
    ) -> builtins.list[SandboxInfo]:
        """The sandboxes that are in this job and have all these labels, oldest first."""
        arguments = {"job": job, "labels": labels, "include_ended": include_ended}
        infos = (from_wire(SandboxInfo, row) for row in await self._link.rows("list", arguments))
        return sorted(infos, key=lambda info: info.created_at)

    async def trajectory(
        self, id: str, *, follow: bool = False, on_step: Callable[[Step], object] | None = None
    ) -> builtins.list[Step]:
        """A sandbox's operations and results, in the order in which they began.

        `on_step` gets each as it ends. With `follow`, the call lasts until the sandbox has ended.
        """
        return await read_trajectory(self._link, id, follow, on_step)

    async def start_rollout(self, args: DSecRolloutArgs, timeout: float | None = None) -> Rollout:
        """Starts an agent loop in a worker. `timeout` bounds the wait for its sandboxes."""
        arguments = {"args": rollout_to_wire(args), "timeout": timeout}
        info = await self._link.call("start_rollout", arguments)
        return Rollout(self._link, from_wire(RolloutInfo, info))

    async def attach_rollout(self, id: str) -> Rollout:
        """A handle on a rollout that has not been collected, by its id or a unique prefix."""
        info = await self._link.call("attach_rollout", {"rollout": id})
        return Rollout(self._link, from_wire(RolloutInfo, info))

    async def list_rollouts(self, *, job: str | None = None) -> builtins.list[RolloutInfo]:
        """Those that have not been collected, oldest first."""
        rows = await self._link.rows("list_rollouts", {"job": job})
        infos = (from_wire(RolloutInfo, row) for row in rows)
        return sorted(infos, key=lambda info: info.created_at)

    async def pause_job(self, job: str) -> Paused:
        """Pauses the sandboxes that the job has now. Creates that are under way go on."""
        return from_wire(Paused, await self._link.call("pause_job", {"job": job}))

    async def resume_job(self, job: str) -> int:
        """Gives how many were paused."""
        return int(await self._link.call("resume_job", {"job": job}))

    async def stop_job(self, job: str) -> int:
        """Gives how many it has stopped."""
        return int(await self._link.call("stop_job", {"job": job}))

    async def import_image(
        self, source: StrPath, name: str, *, on_progress: ProgressHandler | None = None
    ) -> ImageInfo:
        """Stores an image under `name`, in place of any that had that name.

        `source` is a root tarball, `docker://REFERENCE`, `docker-archive:FILE`,
        `docker-daemon:NAME:TAG` or `oci:FOLDER:TAG`. The node pulls from registries; local
        sources are read here.
        """
        source = local_path("source", source)
        on_progress = on_progress or (lambda progress: None)
        if source.startswith("docker://"):
            arguments = {"reference": source.removeprefix("docker://"), "name": name}
            image = await self._link.call("pull_image", arguments, on_progress=on_progress)
        else:
            image = await upload_image(self._link, source, name, on_progress)
        return from_wire(ImageInfo, image)

    async def build_image(
        self,
        context: StrPath,
        name: str | None = None,
        *,
        dockerfile: StrPath | None = None,
        build_args: Mapping[str, str] | None = None,
        target: str | None = None,
        network: str | None = None,
        force: bool = False,
        on_output: Callable[[bytes], object] | None = None,
        on_progress: ProgressHandler | None = None,
    ) -> ImageInfo:
        """Builds a Dockerfile here, with buildah, unless the store has an image of the same files.

        Without `name`, it is named after its content. `on_output` gets what buildah prints.
        """
        from libdsec._image_build import Build, build_image  # late: few programs need it

        context = local_path("context", context)
        if not isinstance(build_args or {}, Mapping):
            raise InvalidArgument("build_args must map names to text")
        if not context or name == "":
            raise InvalidArgument("name is empty" if name == "" else "context is empty; write .")
        build = Build(
            Path(context),
            None if dockerfile is None else Path(local_path("dockerfile", dockerfile)),
            build_args or {},
            target,
            network,
            force,
            on_output or (lambda output: None),
            on_progress or (lambda progress: None),
        )
        return from_wire(ImageInfo, await build_image(self._link, build, name))

    async def build_layer(
        self,
        source: StrPath,
        name: str,
        *,
        at: str = "/",
        owner: int | str | None = None,
        mtime: int | None = None,
        on_progress: ProgressHandler | None = None,
    ) -> ImageInfo:
        """Stores a local folder or tarball as a layer that has its files at `at`.

        `owner`, as UID or "UID:GID", and `mtime`, in seconds, are given to every entry.
        """
        source = local_path("source", source)
        arguments = {"source": source, "name": name, "owner": owner, "mtime": mtime, "at": at}
        layer = await upload_layer(self._link, arguments, on_progress or (lambda progress: None))
        return from_wire(ImageInfo, layer)

    async def list_images(self) -> builtins.list[ImageInfo]:
        return [from_wire(ImageInfo, row) for row in await self._link.rows("list_images", {})]

    async def list_layers(self) -> builtins.list[ImageInfo]:
        rows = await self._link.rows("list_images", {"kind": "layer"})
        return [from_wire(ImageInfo, row) for row in rows]

    async def remove_image(self, name: str) -> None:
        """Removes the name of an image or a layer. `gc_images` then frees the space."""
        await self._link.call("remove_image", {"name": name})

    async def inspect_image(self, name: str, *, layers: Sequence[str] = ()) -> ImageDetails:
        """What an image or a layer, with `layers` over it, is made of, and what is cached."""
        found = await self._link.call("inspect_image", {"name": name, "layers": layers})
        parts = [from_wire(LayerInfo, each) for each in found["layers"]]
        return ImageDetails(from_wire(ImageInfo, found["image"]), parts)

    async def fetch_image(
        self, name: str, *, layers: Sequence[str] = (), on_progress: ProgressHandler | None = None
    ) -> None:
        """Brings all of it into the node's cache."""
        arguments = {"name": name, "layers": layers}
        await self._link.call("fetch_image", arguments, on_progress=on_progress)

    async def forget_prefetch(self, name: str, *, layers: Sequence[str] = ()) -> None:
        """Drops its prefetch list, so that the next cold run records a new one."""
        await self._link.call("forget_prefetch", {"name": name, "layers": layers})

    async def gc_images(self, *, dry_run: bool = False) -> Collected:
        """Removes from the store what no name, no sandbox on any node, and no import needs."""
        return from_wire(Collected, await self._link.call("gc_images", {"dry_run": dry_run}))
