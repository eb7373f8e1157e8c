"""The async client."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from libdsec import _fncalls
from libdsec._base_client import BaseClient
from libdsec._cluster import ClusterCalls
from libdsec._embedded import StrPath
from libdsec._exchange import Exchange, ProgressHandler
from libdsec._inputs import Content, local_path, plain, to_list
from libdsec._jobs import JobCalls
from libdsec._replay_session import ReplaySession
from libdsec.args import (
    DSecContainerRunArgs,
    DSecFnCallArgs,
    DSecMicroVMRunArgs,
    DSecRolloutArgs,
    DSecVMRunArgs,
    NetworkRules,
    RunArgs,
    to_wire,
)
from libdsec.errors import DSecError, InvalidArgument
from libdsec.protocol import operations
from libdsec.results import (
    Collected,
    FnCallResult,
    ImageDetails,
    ImageInfo,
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

_TIMEOUT_SLACK_S = 2.0  # The node enforces a timeout itself, and says why it passed.


class DSecClient(BaseClient, ClusterCalls, JobCalls):
    """A connection to a node or a cluster, for asyncio or trio. Tasks may share it."""

    async def node_load(self) -> NodeLoad:
        return await self._requester.call(operations.NODE_LOAD, {})

    async def drain(self, enabled: bool = True, *, stop: bool = False) -> None:
        """Turn draining on or off. While a node drains it refuses creates, also after a restart.

        `stop` ends its sandboxes too. Their callers get SandboxLost, and so can try elsewhere.
        """
        await self._requester.call(operations.DRAIN, {"enabled": enabled, "stop": stop})

    async def run_container(
        self,
        args: DSecContainerRunArgs,
        timeout: float | None = None,
        *,
        on_progress: ProgressHandler | None = None,
    ) -> Sandbox:
        """Start a container, and first import its image if the node lacks it.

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
        """Start a sandbox as `run_container` does, but under a kernel of its own."""
        return await self._create_one("microvm", args, timeout, on_progress)

    async def run_vm(
        self,
        args: DSecVMRunArgs,
        timeout: float | None = None,
        *,
        on_progress: ProgressHandler | None = None,
    ) -> Sandbox:
        """Start a whole system from a disk that `dsecctl vm import` has stored."""
        return await self._create_one("vm", args, timeout, on_progress)

    async def restore(self, name: str, timeout: float | None = None) -> Sandbox:
        """Start a sandbox that goes on where a saved VM was. Any node of the store can do so."""
        arguments = {"name": name, "timeout": timeout}
        return Sandbox(self._requester, await self._requester.call(operations.RESTORE, arguments))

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
        """Start them all at once, and return a sandbox or an error for each, in order."""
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
        answer_timeout = (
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
                "progress": on_progress is not None,
            }
            return Exchange(
                operations.CREATE, request, on_progress=on_progress, timeout=answer_timeout
            )

        def outcome(each: Exchange | DSecError, args: RunArgs) -> Sandbox | DSecError:
            if isinstance(each, DSecError):
                return each
            if each.reply is not None:
                requester = self._requester
                if args.key:
                    given = to_wire(args, backend)
                    requester = ReplaySession(self._transport, args.secrets or (), given)
                return Sandbox(requester, each.reply)
            error = each.error or failure
            return error if isinstance(error, DSecError) else DSecError(str(error))

        exchanges = [*map(exchange, all_args)]
        failure = None
        try:
            await self._transport.perform(
                [each for each in exchanges if isinstance(each, Exchange)]
            )
        except DSecError as error:
            if not self._transport.is_open:
                raise
            failure = error
        return [*map(outcome, exchanges, all_args)]

    async def run_fncall(self, args: DSecFnCallArgs) -> FnCallResult:
        """Run one program, in an environment that nothing has used before."""
        result: FnCallResult = (await _fncalls.run(self._requester, args, None))[0]
        return result

    async def run_fncall_batch(
        self,
        args: DSecFnCallArgs,
        inputs: Iterable[Content | None],
        *,
        return_errors: bool = False,
    ) -> builtins.list[Any]:
        """Compile a program once, run it afresh on each input, and return a FnCallResult for each.

        If the platform cannot run an input, even at the third try, the whole call raises. With
        `return_errors`, that input gets the DSecError in place of its result.
        """
        inputs = to_list("inputs", inputs, "each run's input")
        return await _fncalls.run(self._requester, args, inputs, return_errors=return_errors)

    async def run_fncall_many(
        self, list_of_args: Iterable[DSecFnCallArgs], *, return_errors: bool = False
    ) -> builtins.list[Any]:
        """Run different programs at once, and return a FnCallResult for each, in order.

        If the platform cannot run one, the call raises and ends the others. With `return_errors`,
        that program gets the DSecError in place of its result.
        """
        all_args = to_list("list_of_args", list_of_args, "function calls' arguments")
        return await _fncalls.run_many(self._transport, all_args, return_errors=return_errors)

    async def attach(self, id: str) -> Sandbox:
        """Return a handle on a sandbox, running or ended, by its id or a unique prefix of that."""
        return Sandbox(self._requester, await self._requester.call(operations.ATTACH, {"id": id}))

    async def inspect(self, id: str) -> SandboxInfo:
        """Return `info()` of a sandbox, by id or prefix. Unlike `attach`, this is not activity."""
        return await Sandbox(self._requester, id).info()

    async def stats(self, id: str, *, disk: bool = True) -> Stats:
        """Return a sandbox's `stats()`, by its id or a prefix. This is not activity either."""
        return await Sandbox(self._requester, id).stats(disk=disk)

    async def trajectory(
        self, id: str, *, follow: bool = False, on_step: Callable[[Step], object] | None = None
    ) -> builtins.list[Step]:
        """Return a sandbox's operations and results, in the order in which they began.

        `on_step` gets each as it ends. With `follow`, the call lasts until the sandbox has ended.
        """
        return await read_trajectory(self._requester, id, follow, on_step)

    async def start_rollout(self, args: DSecRolloutArgs, timeout: float | None = None) -> Rollout:
        """Start an agent loop in a worker. `timeout` bounds the wait for its sandboxes."""
        arguments = {"args": rollout_to_wire(args), "timeout": timeout}
        info = await self._requester.call(operations.START_ROLLOUT, arguments)
        return Rollout(self._requester, info)

    async def attach_rollout(self, id: str) -> Rollout:
        """Return a handle on an uncollected rollout, by its id or a unique prefix of that."""
        info = await self._requester.call(operations.ATTACH_ROLLOUT, {"rollout": id})
        return Rollout(self._requester, info)

    async def list_rollouts(self, *, job: str | None = None) -> builtins.list[RolloutInfo]:
        """Return the rollouts that have not been collected, oldest first."""
        rows = await self._requester.rows(operations.LIST_ROLLOUTS, {"job": job})
        infos = (from_wire(RolloutInfo, row) for row in rows)
        return sorted(infos, key=lambda info: info.created_at)

    async def pause_job(self, job: str) -> Paused:
        """Pause the sandboxes that the job has now. Creates that are under way go on."""
        return await self._requester.call(operations.PAUSE_JOB, {"job": job})

    async def resume_job(self, job: str) -> int:
        """Resume the job's sandboxes, and return how many of them were paused."""
        return await self._requester.call(operations.RESUME_JOB, {"job": job})

    async def stop_job(self, job: str) -> int:
        """Stop the job's sandboxes, and return how many there were."""
        return await self._requester.call(operations.STOP_JOB, {"job": job})

    async def import_image(
        self, source: StrPath, name: str, *, on_progress: ProgressHandler | None = None
    ) -> ImageInfo:
        """Store an image under `name`, in place of any that had that name.

        `source` is a root tarball, `docker://REFERENCE`, `docker-archive:FILE`,
        `docker-daemon:NAME:TAG` or `oci:DIRECTORY:TAG`. The node pulls from registries; local
        sources are read here.
        """
        from libdsec._image_upload import upload_image  # Few programs need this.

        source = local_path("source", source)
        on_progress = on_progress or (lambda progress: None)
        if source.startswith("docker://"):
            arguments = {"reference": source.removeprefix("docker://"), "name": name}
            image = await self._requester.call(
                operations.PULL_IMAGE, arguments, on_progress=on_progress
            )
        else:
            image = await upload_image(self._requester, source, name, on_progress)
        return image

    async def build_image(
        self,
        context: StrPath,
        name: str | None = None,
        *,
        dockerfile: StrPath | None = None,
        build_args: Mapping[str, str] | None = None,
        target: str | None = None,
        network: str | None = None,
        network_rules: NetworkRules | None = None,
        secrets: Mapping[str, str] | None = None,
        force: bool = False,
        on_output: Callable[[bytes], object] | None = None,
        on_progress: ProgressHandler | None = None,
    ) -> ImageInfo:
        """Build a Dockerfile in sandboxes, with those steps skipped that the store has cached.

        Without `name`, it is named after its content. `on_output` gets what the steps print.
        """
        from libdsec.building import builder, running, steps  # Few programs need this.

        context = local_path("context", context)
        if name == "":
            raise InvalidArgument("name is empty")
        if not context:
            raise InvalidArgument("context is empty; write .")
        file = None if dockerfile is None else Path(local_path("dockerfile", dockerfile))
        settings = running.RunSettings(
            network_rules=builder.rules_of(network, network_rules),
            build_args=builder.texts("build_args", build_args),
            secrets=builder.texts("secrets", secrets),
        )
        node = steps.Steps(self, force=force, on_output=on_output, on_progress=on_progress)
        return await builder.build_image(node, Path(context), file, name, target, settings)

    async def export_image(
        self, name: str, destination: str, *, on_progress: ProgressHandler | None = None
    ) -> None:
        """Write an image, as one layer with its settings, for Docker or a registry.

        `destination` is `docker-archive:FILE[:NAME:TAG]`, `oci-archive:FILE`, `oci:DIRECTORY:TAG`
        or `docker://REFERENCE`. It is written from here, with the caller's own rights.
        """
        from libdsec._image_export import export_image  # Few programs need this.

        destination = local_path("destination", destination)
        await export_image(self._requester, name, destination, on_progress or (lambda _: None))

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
        """Store a local directory or tarball as a layer that has its files at `at`.

        `owner`, as UID or "UID:GID", and `mtime`, in seconds, are given to every entry.
        """
        from libdsec._image_upload import upload_layer  # Few programs need this.

        source = local_path("source", source)
        arguments = {"source": source, "name": name, "owner": owner, "mtime": mtime, "at": at}
        return await upload_layer(
            self._requester, arguments, on_progress or (lambda progress: None)
        )

    async def list_images(
        self, pattern: str | None = None, *, after: str | None = None, limit: int | None = None
    ) -> builtins.list[ImageInfo]:
        """Return the stored images in the order of their names.

        `pattern` selects names as a shell's does. To get the next page of `limit` images, pass the
        last name of the page before as `after`.
        """
        return await self._list_stored("image", pattern, after, limit)

    async def list_layers(
        self, pattern: str | None = None, *, after: str | None = None, limit: int | None = None
    ) -> builtins.list[ImageInfo]:
        """Return the stored layers, as `list_images` returns the images."""
        return await self._list_stored("layer", pattern, after, limit)

    async def _list_stored(
        self, kind: str, pattern: str | None, after: str | None, limit: int | None
    ) -> builtins.list[ImageInfo]:
        given = {"kind": kind, "pattern": pattern, "after": after, "limit": limit}
        arguments = {name: value for name, value in given.items() if value is not None}
        rows = await self._requester.rows(operations.LIST_IMAGES, arguments)
        return [from_wire(ImageInfo, row) for row in rows]

    async def remove_image(self, name: str) -> None:
        """Remove the name of an image or a layer. `gc_images` then frees the space."""
        await self._requester.call(operations.REMOVE_IMAGE, {"name": name})

    async def inspect_image(self, name: str, *, layers: Sequence[str] = ()) -> ImageDetails:
        """Return what an image or a layer, with `layers` on top, is made of, and what is cached."""
        return await self._requester.call(
            operations.INSPECT_IMAGE, {"name": name, "layers": layers}
        )

    async def fetch_image(
        self, name: str, *, layers: Sequence[str] = (), on_progress: ProgressHandler | None = None
    ) -> None:
        """Bring all of an image, and of `layers`, into the node's cache."""
        arguments = {"name": name, "layers": layers}
        await self._requester.call(operations.FETCH_IMAGE, arguments, on_progress=on_progress)

    async def forget_prefetch(self, name: str, *, layers: Sequence[str] = ()) -> None:
        """Drop an image's prefetch list, so that the next cold run records a new one."""
        await self._requester.call(operations.FORGET_PREFETCH, {"name": name, "layers": layers})

    async def gc_images(self, *, dry_run: bool = False) -> Collected:
        """Remove from the store what no name, no sandbox on any node, and no import needs."""
        return await self._requester.call(operations.GC_IMAGES, {"dry_run": dry_run})
