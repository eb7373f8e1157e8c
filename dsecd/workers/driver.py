"""Runs a rollout's worker to its end, and decides the rollout's outcome.

The work is the same for a new rollout and for one that an earlier daemon began.
"""

import contextlib
import errno
import logging
import os
from typing import Any

import trio

from dsec.dsecd.api import files, lifecycle, processes
from dsec.dsecd.common.tasks import task_group
from dsec.dsecd.core.call import OwnCall
from dsec.dsecd.handling.context import Context
from dsec.dsecd.node import Node
from dsec.dsecd.rollouts import sdk_layer
from dsec.dsecd.rollouts.journal import Journal
from dsec.dsecd.sandboxes.sandbox import Sandbox, ended_error
from dsec.dsecd.workers import model_gateway, worker_api
from libdsec import wire
from libdsec.errors import DSecError, FileError, SandboxEnded
from libdsec.protocol import requests
from libdsec.protocol.decoding import decode

log = logging.getLogger("dsec.rollouts")

_PROCESS = b"rollout".ljust(16)
_RESULT_FILE = "/dev/shm/dsec-result"
_MAX_RESULT_BYTES = 16 << 20


def _variables(journal: Journal, worker: Sandbox) -> dict[str, str]:
    address = f"http://127.0.0.1:{model_gateway.PORT}"
    own = worker.setup.environment
    return {
        "DSEC_ADDRESS": wire.WORKER_ADDRESS,
        "DSEC_ROLLOUT_ID": journal.plan.id,
        "DSEC_SANDBOX_ID": journal.plan.sandbox_id or "",
        "DSEC_RESULT_FILE": _RESULT_FILE,
        "ANTHROPIC_BASE_URL": address,
        "ANTHROPIC_API_BASE": address,
        "ANTHROPIC_API_KEY": own.get("ANTHROPIC_API_KEY", "unused"),
        "OPENAI_BASE_URL": f"{address}/v1",
        "OPENAI_API_BASE": f"{address}/v1",
        "OPENAI_API_KEY": own.get("OPENAI_API_KEY", "unused"),
        "PYTHONPATH": ":".join(filter(None, (own.get("PYTHONPATH"), sdk_layer.DIRECTORY))),
    }


async def _keep_time(node: Node, journal: Journal, worker: Sandbox) -> None:
    """Count a worker's time, and kill its command once the rollout's timeout has passed.

    While it waits for the trainer a worker is idle, and its time stands still.
    """
    timeout = journal.plan.timeout
    precision_s = min(timeout / 100, 1) if timeout else 60
    tick_s = max(min(worker.info.ttl_running_stop / 4, precision_s), 0.01)

    def is_working() -> bool:
        return worker.info.state == "running" and not journal.waiting()

    while not journal.has_timed_out:
        began = trio.current_time()
        # It is in use for the whole tick, so that a late one cannot make it seem idle.
        with worker if is_working() else contextlib.nullcontext():
            await trio.sleep(tick_s)
        if is_working():
            worker.touch()
            journal.spend(trio.current_time() - began)
        if timeout and journal.spent_s > timeout:
            journal.note_timeout()
    kill = requests.Signal(id=worker.info.id, target=_PROCESS.hex(), signal="KILL", group=True)
    with OwnCall(os.urandom(16)) as call:
        await processes.send_signal(Context(node, call), kill)


async def _run_command(
    node: Node, journal: Journal, worker: Sandbox, ending: dict[str, Any]
) -> None:
    """Run the worker's command, and add its exit code, its output and its value to `ending`."""
    worker_id = worker.info.id
    command = worker.secrets.restored(journal.plan.command)
    options = {
        "id": worker_id,
        "env": _variables(journal, worker),
        "merge_stderr": True,
        "input": b"",
    }
    with OwnCall(_PROCESS) as call:
        await processes.spawn(Context(node, call), decode(requests.Spawn, command | options))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_keep_time, node, journal, worker)
        with OwnCall(os.urandom(16)) as call:
            wait = requests.Wait(id=worker_id, target=_PROCESS.hex())
            result = await processes.wait(Context(node, call), wait)
        nursery.cancel_scope.cancel()
    assert result is not None  # The wait has no timeout.
    ending |= {
        "exit_code": result.exit_code,
        "log_bytes": worker.secrets.shown(bytes(call.output) + result.stdout_bytes),
    }
    if result.outcome == "out_of_memory":
        ending["detail"] = "the worker reached its memory limit"
    with OwnCall(os.urandom(16)) as call:
        try:
            read = requests.ReadFile(
                id=worker_id, path=_RESULT_FILE.encode(), user=0, max_bytes=_MAX_RESULT_BYTES
            )
            await files.read_file(Context(node, call), read)
            ending["value_bytes"] = bytes(call.output)
        except FileError as error:
            if error.number != errno.ENOENT:
                raise


async def _run(node: Node, journal: Journal, ending: dict[str, Any]) -> None:
    worker = node.sandboxes.running(journal.plan.worker_id)
    try:
        with worker.unattended():
            async with task_group() as nursery:
                await nursery.start(model_gateway.ModelGateway(journal, worker).serve)
                await nursery.start(worker_api.WorkerApi(node, journal, worker).serve)
                await _run_command(node, journal, worker, ending)
                nursery.cancel_scope.cancel()
    except Exception:
        worker.aether.check()  # If the worker has ended, that is the cause to report.
        raise


async def _fault_in_any_sandbox(node: Node, journal: Journal) -> str | None:
    """Describe a platform fault that has touched one of the rollout's sandboxes, live or ended.

    The worker need not have heard of it: it may have come after the last call on that sandbox.
    """
    plan = journal.plan
    live = [each.info.id for each in node.sandboxes.of_rollout(plan.id)]
    for sandbox_id in filter(None, {plan.worker_id, plan.sandbox_id, *journal.made, *live}):
        try:
            with OwnCall(os.urandom(16)) as call:
                info = await lifecycle.info(Context(node, call), requests.OnSandbox(id=sandbox_id))
        except DSecError:  # It ended so long ago that its record has been dropped.
            continue
        if info.fault == "platform":
            return str(ended_error(info))
        if info.platform_faults:
            return f"a fault touched sandbox {info.id[:12]}: {info.platform_faults[0].cause}"
    return None


def _verdict(
    node: Node, journal: Journal, error: Exception | None, has_failed: bool, fault: str | None
) -> dict[str, Any]:
    """Return a rollout's outcome, and whose fault that is.

    A worker may well have swallowed a platform error, so one that it was told of always counts.
    """
    is_ours = error and not isinstance(error, FileError) and getattr(error, "retryable", True)
    if is_ours or journal.platform_fault:
        return {
            "outcome": "lost",
            "fault": "platform",
            "detail": journal.platform_fault or str(error),
        }
    if fault:
        return {"outcome": "lost", "fault": "platform", "detail": fault}
    if isinstance(error, SandboxEnded) and error.fault == "caller":
        return {"outcome": "stopped", "fault": "caller", "detail": str(error)}
    if journal.has_timed_out and has_failed:
        return {"outcome": "timed_out", "fault": "environment"}
    if not (error or has_failed):
        return {"outcome": "completed", "fault": None}
    with contextlib.suppress(DSecError):
        info = node.sandboxes.info(journal.plan.sandbox_id)
        if info.fault == "agent":
            return {"outcome": "crashed", "fault": "agent", "detail": str(ended_error(info))}
        if info.reason in ("ttl", "paused_ttl"):
            return {"outcome": "stopped", "fault": "caller", "detail": str(ended_error(info))}
    place = f"{error.path.decode()}: " if isinstance(error, FileError) and error.path else ""
    detail = {"detail": f"{place}{error}"} if error else {}
    return {"outcome": "crashed", "fault": "environment", **detail}


async def drive(node: Node, journal: Journal) -> None:
    """Run a rollout, record how it ended, and stop its worker."""
    ending: dict[str, Any] = {}
    failure = None
    try:
        await _run(node, journal, ending)
    except Exception as error:
        failure = error
        if not isinstance(error, DSecError | FileError):
            log.exception("rollout crashed", extra={"rollout": journal.plan.id})
    fault = await _fault_in_any_sandbox(node, journal)
    if journal.end(ending | _verdict(node, journal, failure, ending.get("exit_code") != 0, fault)):
        node.manager.stop(journal.plan.worker_id)
    elif worker := node.sandboxes.by_id.get(journal.plan.worker_id):
        worker.end("node_disk_full", "platform")  # That is all that the next daemon will know.
