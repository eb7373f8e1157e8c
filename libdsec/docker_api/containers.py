"""Makes containers, and finds them by their ids and their names."""

import contextlib
import itertools
import json
import logging
import math
import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import anyio
from anyio.abc import TaskGroup

from libdsec.adapters._defaults import run_args
from libdsec.building.steps import Steps
from libdsec.client import DSecClient
from libdsec.docker_api import options, processes, trees
from libdsec.docker_api.binds import Bind
from libdsec.docker_api.container import NAME_LABEL, NOTE_FORMAT, Container, Surroundings
from libdsec.docker_api.local_records import LocalRecord, LocalRecords
from libdsec.docker_api.tasks import task_group
from libdsec.errors import DSecError, NotFound, SandboxEnded, Unavailable, Unsupported
from libdsec.http_server import HttpError
from libdsec.local_sockets import Caller
from libdsec.results import ImageInfo, SandboxInfo
from libdsec.sandbox import Sandbox
from libdsec.versions import check_version

_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{0,254}")
_ID_PREFIX = re.compile(r"[0-9a-f]{1,32}")
_MAX_REMOVED = 10_000
_ASKED_AT_ONCE = 32
_MAX_COPIED_LABELS = 63
_MAX_LABEL_BYTES = 1024
_RETRY_S = 5

log = logging.getLogger("dsec.docker_api")


def no_such_container(reference: str) -> HttpError:
    return HttpError(404, f"No such container: {reference[:300]}")


def _is_container(info: SandboxInfo) -> bool:
    """Say whether a sandbox was made here. Its forks and graders have its labels too."""
    return NAME_LABEL in info.labels and not (info.parent or info.graded)


def _sandbox_labels(labels: Mapping[str, str], name: str) -> dict[str, str]:
    """Return the container's name, and as many of its labels as a sandbox can have."""
    short = [x for x in labels.items() if max(len(each.encode()) for each in x) <= _MAX_LABEL_BYTES]
    return dict(short[:_MAX_COPIED_LABELS]) | {NAME_LABEL: name}


def _share_files(one: Bind, other: Bind) -> bool:
    """Say whether one of two binds should see what is written to the other."""
    first, second = PurePosixPath(one.real_source), PurePosixPath(other.real_source)
    overlap = first.is_relative_to(second) or second.is_relative_to(first)
    return overlap and not (one.is_read_only and other.is_read_only)


class Containers:
    """The containers that this server has come across. Others are looked up on the node.

    `idle_limit_s` is the idle limit of those that have no label for it.
    """

    def __init__(
        self,
        client: DSecClient,
        records: LocalRecords,
        tasks: TaskGroup,
        idle_limit_s: float | None,
    ) -> None:
        self._client = client
        self._records = records
        self._surroundings = Surroundings(client, records, tasks, self._forget)
        self._idle_limit_s = idle_limit_s or math.inf
        self._by_id: dict[str, Container] = {}
        self._by_name: dict[str, Container] = {}
        self._removed: dict[str, Container] = {}
        """The last that have gone, by their ids and names, for their exit codes and faults."""
        self._names_being_given: set[str] = set()

    def _forget(self, container: Container) -> None:
        self._by_id.pop(container.id, None)
        if self._by_name.get(container.name) is container:
            del self._by_name[container.name]
        for key in (container.id, container.name):
            self._removed.pop(key, None)
            self._removed[key] = container
        while len(self._removed) > 2 * _MAX_REMOVED:
            del self._removed[next(iter(self._removed))]

    def _add(self, status: processes.Status) -> Container:
        if known := self._by_id.get(status.info.id):
            return known
        container = Container(self._surroundings, status)
        if status.note:  # Otherwise it is still being made.
            self._by_id[container.id] = self._by_name[container.name] = container
        return container

    async def _load(self, sandbox_id: str) -> Container:
        if known := self._by_id.get(sandbox_id):
            return known
        sandbox = Sandbox(self._client._requester, sandbox_id)
        status = await processes.status_of(sandbox, with_note=True)
        if not _is_container(status.info):
            raise no_such_container(sandbox_id)
        if status.note:
            found = json.loads(status.note)["format"]
            check_version(f"the container {sandbox_id}", found=found, supported=NOTE_FORMAT)
        is_new = status.info.id not in self._by_id
        container = self._add(status)
        if is_new and container.record:
            await container.resume_supervision()
        return container

    def resume(self) -> None:
        """Go on looking after the containers that an earlier server had on this socket."""
        for sandbox_id in self._records.ids():
            self._surroundings.tasks.start_soon(self._resume, sandbox_id)

    async def _resume(self, sandbox_id: str) -> None:
        while True:
            try:
                await self._load(sandbox_id)
            except (SandboxEnded, NotFound):
                self._records.remove(sandbox_id)
            except (DSecError, HttpError) as error:
                log.warning("cannot look after a container", extra={"cause": str(error)})
                if isinstance(error, DSecError) and error.retryable:
                    await anyio.sleep(_RETRY_S)
                    continue
            return

    # Finding.

    async def _named(self, name: str) -> list[SandboxInfo]:
        return [*filter(_is_container, await self._client.list(labels={NAME_LABEL: name}))]

    async def find(self, reference: str, *, may_be_removed: bool = False) -> Container:
        """Return the container that has this id, this name, or an id that starts with this."""
        if known := self._by_id.get(reference):
            return known
        name = reference.removeprefix("/")
        if known := self._by_name.get(name):
            with contextlib.suppress(SandboxEnded):  # Another may have its name by now.
                await known.status()
                return known
        if _NAME.fullmatch(name) and (named := await self._named(name)):
            return await self._load(named[0].id)
        removed = self._removed.get(name)
        if removed and (may_be_removed or (removed.ending and removed.ending.retryable)):
            return removed
        if _ID_PREFIX.fullmatch(reference):
            with contextlib.suppress(NotFound, Unsupported):
                return await self._load(reference)
        raise no_such_container(reference)

    async def all(self) -> list[Container]:
        """Return every container, the newest first. One out of reach has its last known status."""
        infos = [*filter(_is_container, await self._client.list())]
        found: dict[str, Container] = {}
        left = iter(infos)

        async def ask() -> None:
            for info in left:
                with contextlib.suppress(SandboxEnded, Unavailable):
                    container = await self._load(info.id)
                    with contextlib.suppress(Unavailable):
                        await container.status()
                    found[info.id] = container

        async with task_group() as tasks:
            for _ in range(min(len(infos), _ASKED_AT_ONCE)):
                tasks.start_soon(ask)
        for container in [each for each in self._by_id.values() if each.id not in found]:
            with contextlib.suppress(SandboxEnded, Unavailable):
                await container.status()  # This forgets one that another has removed.
        return [found[each.id] for each in reversed(infos) if each.id in found]

    def refuse_shared_binds(self, container: Container) -> None:
        """Refuse to start a container that would write to the files of one that runs."""
        if not (container.record and container.record.binds):
            return
        for other in self._by_id.values():
            if other is not container and other.record and other.last.is_running:
                for one, theirs in itertools.product(container.record.binds, other.record.binds):
                    if _share_files(one, theirs):
                        options.refuse(
                            f"sharing {one.source!r} with {other.name}, which is running"
                        )

    # Making.

    async def create(
        self, given: Mapping[str, Any], image: ImageInfo, name: str, caller: Caller
    ) -> tuple[Container, list[str]]:
        """Make a container, and return it with the warnings about its options."""
        is_named = bool(name)
        name = name.removeprefix("/") or f"dsec_{os.urandom(8).hex()}"
        if not _NAME.fullmatch(name):
            raise HttpError(400, f"a container's name must match {_NAME.pattern}")
        try:
            config = options.merged_config(given, image.config)
            wanted = options.options_of(given, config)
        except (TypeError, ValueError, AttributeError, RecursionError) as error:
            raise HttpError(400, f"the container's options are malformed: {error}") from None
        if name in self._names_being_given:
            raise _name_is_taken(name, "")
        self._names_being_given.add(name)
        try:
            sandbox = await self._make_sandbox(image, name, config, wanted, caller)
            try:
                if is_named:
                    await self._check_name(name, sandbox.id)
                container = await self._set_up(sandbox, given, config, wanted, caller)
            except BaseException:
                self._records.remove(sandbox.id)
                with anyio.CancelScope(shield=True), contextlib.suppress(DSecError):
                    await sandbox.stop()
                raise
        finally:
            self._names_being_given.remove(name)
        return container, wanted.warnings

    async def _make_sandbox(
        self,
        image: ImageInfo,
        name: str,
        config: Mapping[str, Any],
        wanted: options.Options,
        caller: Caller,
    ) -> Sandbox:
        defaults = {
            "ttl_running_stop": self._idle_limit_s,
            "ttl_paused_stop": math.inf,
            "on_idle": "stop",
            "labels": _sandbox_labels(config["Labels"], name),
        }
        # The name is for those who list sandboxes. An image that was asked for by its id has none.
        is_by_name = config["Image"].removesuffix(":latest").endswith(image.name)
        source = image.name if is_by_name else image.digest
        args = run_args("container", source, defaults, wanted.run_args)
        for bind in wanted.binds:
            if layer := await bind.prepare(Steps(self._client), image.digest, caller):
                args.layers = [*(args.layers or ()), layer]
            if bind.is_read_only:
                args.protected_paths = [*(args.protected_paths or ()), bind.real_target]
            elif bind.is_mount_point:
                args.mounts = [*(args.mounts or ()), {"type": "own", "target": bind.real_target}]
        for one, other in itertools.combinations(wanted.binds, 2):
            if _share_files(one, other):
                options.refuse(f"two mounts of {one.source!r}, unless both are read-only")
        [made] = await self._client.create_many([args])
        if isinstance(made, DSecError):
            raise made
        return made

    async def _check_name(self, name: str, own_id: str) -> None:
        """Refuse a name that another container has.

        Each server looks after it has made its sandbox, so of two at once, at least one gives way.
        """
        for other in await self._named(name):
            if other.id == own_id:
                continue
            with contextlib.suppress(SandboxEnded):
                holder = await self._load(other.id)
                if not await holder.finish_removing_itself():
                    raise _name_is_taken(name, other.id)

    async def _set_up(
        self,
        sandbox: Sandbox,
        given: Mapping[str, Any],
        config: Mapping[str, Any],
        wanted: options.Options,
        caller: Caller,
    ) -> Container:
        for directory in wanted.directories:
            await trees.upload(sandbox, directory, [])
        if wanted.hosts:
            lines = await sandbox.read_file("/etc/hosts", user=0) + wanted.hosts.encode()
            await sandbox.write_file("/etc/hosts", lines, user=0)
        if wanted.binds:
            self._records.save(sandbox.id, LocalRecord(caller, wanted.binds))
        note = {
            "format": NOTE_FORMAT,
            "config": config,
            "host_config": given.get("HostConfig"),
            "has_binds": bool(wanted.binds),
        }
        text = json.dumps(note)
        info = await processes.set_note(sandbox, text)
        return self._add(processes.Status(info, runs=[], result=None, note=text))


def _name_is_taken(name: str, holder: str) -> HttpError:
    return HttpError(
        409, f'Conflict. The container name "/{name}" is already in use by container "{holder}".'
    )
