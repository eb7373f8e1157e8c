"""Runs a trajectory's operations again in a fresh sandbox, and compares what they give."""

import asyncio
import contextlib
import dataclasses
import difflib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import anyio

from libdsec import (
    DSecClient,
    DSecError,
    InvalidArgument,
    Sandbox,
    Step,
    TrajectoryIncomplete,
    tree_entries,
    wire,
)
from libdsec._requester import attach_input
from libdsec.args import BACKENDS, IMAGE_ARGUMENTS
from libdsec.protocol import operations, replies
from libdsec.protocol.entry import Rerun
from libdsec.protocol.operations import OPERATIONS
from libdsec.trajectory import describe

_CUT_SHORT = ("DSecError", "SandboxEnded", "SandboxLost")  # The first is a cancellation.
_SHOWN_LINES = 12


@dataclass
class Verdict:
    """Whether one step was run again, and how its result then differed."""

    number: int
    description: str
    skipped: str | None = None
    differences: list[str] = field(default_factory=list)


def _has_processes(steps: list[Step], fork_id: str) -> bool:
    return any(each.id == fork_id and each.arguments.get("processes") for each in steps)


def _difference(name: str, was: object, now: object) -> Iterator[str]:
    if was == now:
        return
    if not (isinstance(was, bytes) and isinstance(now, bytes)):
        yield f"{name}: was {was!r:.200}, now {now!r:.200}"
        return
    yield f"{name}: {len(was)} bytes, now {len(now)}"
    old, new = (each.decode(errors="backslashreplace").split("\n") for each in (was, now))
    same = next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), 0)
    lines = difflib.unified_diff(old[same : same + 200], new[same : same + 200], n=0, lineterm="")
    changed = (line for line in itertools.islice(lines, 2, None) if not line.startswith("@@"))
    yield from (f"  {line[:200]}" for line in itertools.islice(changed, _SHOWN_LINES))


def _facts(operation: str, reply: Any, error: str | None, outputs: list[bytes]) -> dict[str, Any]:
    """Return the parts of a step's result that should be the same each time."""
    facts: dict[str, Any] = {"error": error}
    reply = reply if isinstance(reply, dict) else {}
    facts |= {name: reply.get(name) for name in ("exit_code", "outcome", "status")}
    if OPERATIONS[operation].rerun is Rerun.COMPARE_ENTRIES and not error:
        with contextlib.suppress(OSError):  # the log may have only its start
            infos = tree_entries.decode_listing(outputs[0])
            rows = (
                dataclasses.replace(e, mtime_ns=0, size=0 if e.is_dir else e.size) for e in infos
            )
            facts["entries"] = "\n".join(sorted(map(repr, rows))).encode()
    elif OPERATIONS[operation].rerun is not Rerun.IGNORE_OUTPUT:
        facts["output"] = outputs[0] + reply.get("stdout_bytes", reply.get("data", b""))
        facts["stderr"] = outputs[1] + reply.get("stderr_bytes", b"")
    return facts


class _Rerun:
    """Runs trajectories again. `given` are the caller's secret variables, as names and values."""

    def __init__(self, client: DSecClient, given: list[tuple[str, str]]) -> None:
        self._client = client
        self._given = given
        self._values = {f"[secret {name}]": value for name, value in given}
        """Each secret, by the mark that the log has in its place."""
        self._targets: dict[str, str] = {}
        self.sandboxes: list[Sandbox] = []
        self.inherited: list[Verdict] = []
        """The steps of a fork's ancestors that differ."""

    def _take_listed(self, count: int) -> None:
        """Let the first secrets given stand for the sandbox's `secrets`. The rest go by name."""
        if len(self._given) < count:
            raise InvalidArgument(f"the sandbox had {count} secrets; give --secret for each")
        listed = {f"[secret {n}]": value for n, (_, value) in enumerate(self._given[:count])}
        self._values = listed | self._values

    def _reveal(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._reveal(each) for name, each in value.items()}
        if isinstance(value, list):
            return [*map(self._reveal, value)]
        for mark, secret in self._values.items() if isinstance(value, str | bytes) else ():
            pair = (mark, secret) if isinstance(value, str) else (mark.encode(), secret.encode())
            value = value.replace(*pair)
        return value

    def _conceal(self, value: object) -> object:
        for mark, secret in self._values.items():
            if isinstance(value, bytes):
                value = value.replace(secret.encode(), mark.encode())
        return value

    async def start(self, id: str) -> tuple[Sandbox, list[Step]]:
        """Make a sandbox as the logged one began, and return it with the steps to run in it.

        A fork starts as its parent did, with the steps that the parent had finished by then.
        """
        create, *steps = await self._client.trajectory(id)
        args = {name: value for name, value in create.arguments.items() if name != "key"}
        if "graded" in args:
            raise InvalidArgument(f"{id} was a grader; replay {args['graded']}, and verify that")
        if "restored" in args:
            sandbox = await self._client.restore(args["restored"])
        elif "parent" in args:
            parent, earlier = await self.start(args["parent"])
            times = (each.started_at for each in earlier if each.id == args["parent_step"])
            if (until := next(times, None)) is None:
                raise TrajectoryIncomplete(f"the log of its parent {args['parent']} lacks the fork")
            before = [each for each in earlier if (each.ended_at or until) < until]
            for verdict in await self.run(parent, before):
                verdict.description += f" (in {args['parent'][:12]})"
                if verdict.differences:
                    self.inherited.append(verdict)
            [sandbox] = await parent.fork(1, _has_processes(earlier, args["parent_step"]))
            await parent.stop()
        else:
            self._take_listed(len(args.get("secrets", ())))
            resolved = args.pop("settled")
            backend = args.pop("backend", "container")
            args[IMAGE_ARGUMENTS[backend]] = resolved["image_digest"]
            args |= {"layers": resolved["layer_digests"], "job": None, "on_idle": "stop"}
            args["hostname"] = resolved["hostname"] if args.get("aether", True) else None
            run = getattr(self._client, f"run_{backend}")
            sandbox = await run(BACKENDS[backend](**self._reveal(args)))
        self.sandboxes.append(sandbox)
        return sandbox, [step for step in steps if step.operation != "end"]

    async def _call(self, sandbox: Sandbox, step: Step, outputs: list[bytes]) -> Any:
        arguments = self._reveal(step.arguments) | {"id": sandbox.id}
        for name in {"session", "target"} & arguments.keys():
            arguments[name] = self._targets.get(arguments[name], arguments[name])
        arguments.pop("more_input", None)
        source = attach_input(arguments, self._reveal(step.input)) if "input" in arguments else None
        requester = self._client._requester

        async def sink(stream: int, data: wire.Buffer) -> None:
            outputs[stream - 1] += bytes(data)

        operation = OPERATIONS[step.operation]
        if operation is operations.CONNECT:  # The call stays open until the client closes.
            _, connection_id = await requester.hold(operation, arguments)
            self._targets[step.output.decode()] = connection_id.decode()
            return None
        if operation is operations.READ and (wanted := (step.reply or {}).get("data")):
            return await self._read(arguments, len(self._reveal(wanted)))
        reply = await requester.call(operation, arguments, source=source, sink=sink)
        if operation is operations.OPEN_SESSION and step.reply:
            self._targets[step.reply] = reply
        elif operation is operations.SPAWN and step.reply:
            self._targets[step.reply["id"]] = reply["id"]
        return replies.to_wire(reply)

    async def _read(self, arguments: dict[str, Any], size: int) -> dict[str, bytes]:
        """Read as much as the logged step did, since output may come in other pieces this time."""
        data = b""
        while len(data) < size:
            rest = {"offset": arguments["offset"] + len(data), "max_bytes": size - len(data)}
            if data:
                rest["timeout"] = 5
            reply = await self._client._requester.call(operations.READ, arguments | rest)
            if not (reply and reply["data"]):
                break
            data += reply["data"]
        return {"data": data}

    async def _run_step(self, sandbox: Sandbox, step: Step) -> Verdict:
        verdict = Verdict(step.number, describe(step.operation, step.arguments))
        error = step.error["type"] if step.error else None
        is_connect = step.operation == operations.CONNECT.name
        if step.operation not in OPERATIONS:
            verdict.skipped = "only a newer release knows it"
        elif OPERATIONS[step.operation].rerun is Rerun.SKIP:
            verdict.skipped = "it does not change the sandbox"
        elif not step.has_all_input:
            verdict.skipped = "the log lacks its input"
        elif not is_connect and (step.ended_at is None or error in _CUT_SHORT):
            verdict.skipped = "it did not run to its end"
        if verdict.skipped:
            return verdict
        reply = vars(step.result) if step.result else step.reply
        was = _facts(step.operation, reply, error, [step.output, b""])
        for name, (head_size, _) in step.gaps.items():  # Only the start is compared.
            fact = "output" if name == "stdout" else name
            was[fact] = was[fact][:head_size]
        outputs = [b"", b""]
        reply = error = None
        try:
            reply = await self._call(sandbox, step, outputs)
        except (DSecError, OSError) as raised:
            error = "OSError" if isinstance(raised, OSError) else type(raised).__name__
        for name, now in _facts(step.operation, reply, error, outputs).items():
            if not step.is_whole and name == "entries":
                continue
            if now == self._reveal(was.get(name)):
                continue
            now = self._conceal(now)
            if isinstance(now, bytes) and not step.is_whole:
                now = now[: len(was[name])]
            if not is_connect:
                verdict.differences += _difference(name, was.get(name), now)
        return verdict

    async def run(self, sandbox: Sandbox, steps: list[Step]) -> list[Verdict]:
        """Run the steps. Each waits for those that had ended before it began the first time."""
        tasks: list[asyncio.Task[Verdict]] = []
        running: dict[asyncio.Task[Verdict], float] = {}
        try:
            for step in steps:
                for task in [task for task, end in running.items() if end <= step.started_at]:
                    await task
                    del running[task]
                tasks.append(asyncio.create_task(self._run_step(sandbox, step)))
                is_connect = step.operation == operations.CONNECT.name
                running[tasks[-1]] = 0 if is_connect else step.ended_at or 0
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.gather(*tasks, return_exceptions=True)


async def rerun(
    address: str | None, id: str, secrets: list[tuple[str, str]], *, keep: bool
) -> tuple[str, list[Verdict]]:
    """Run a sandbox's trajectory again. Return the new sandbox's id, and a verdict on each step."""
    async with DSecClient(address) as client, contextlib.AsyncExitStack() as stack:
        again = _Rerun(client, secrets)

        async def stop_all() -> None:
            with anyio.CancelScope(shield=True):
                for each in again.sandboxes:
                    await each.stop()

        stack.push_async_callback(stop_all)
        sandbox, steps = await again.start(id)
        verdicts = await again.run(sandbox, steps)
        if keep:
            again.sandboxes.remove(sandbox)
        return sandbox.id, again.inherited + verdicts
