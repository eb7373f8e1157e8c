"""The handlers for a container whose life is that of one process, as Docker's are.

None of them resumes a paused sandbox, since its aether answers all the same.
"""

import dataclasses
import os

import trio

from dsec.dsecd._native import lib
from dsec.dsecd.api import ops, results
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.sandboxes import commands
from dsec.dsecd.sandboxes.sandbox import Sandbox
from libdsec.errors import Unsupported
from libdsec.protocol import operations, replies, requests
from libdsec.results import Result, SandboxInfo


def container(context: Context, sandbox_id: str) -> Sandbox:
    """Return a sandbox that is on the node, unless it is a VM."""
    sandbox = context.running(sandbox_id)
    if sandbox.info.backend != "container":
        raise Unsupported("only a container can have an init process")
    return sandbox


async def _result_of(context: Context, sandbox: Sandbox, process_id: bytes) -> Result:
    """Wait for a process's Result. A fault that has spoilt it is recorded, and not raised."""
    async with await sandbox.aether.join(os.urandom(16), process_id) as op:
        done = await op.collect(trio.CancelScope())
    assert done
    commands.check(done)
    await context.node.judge.cause_of_fault(sandbox, results.evidence_of(done))
    return results.result_of(context.node, done)


@handles(operations.INIT_STATUS)
async def init_status(context: Context, request: requests.InitStatus) -> replies.InitStatus:
    sandbox = container(context, request.id)
    listing = await sandbox.aether.listing(os.urandom(16))
    # A clock can be set back, so the one that runs comes last whatever its time is.
    runs = sorted(
        (each for each in listing if each.flags & lib.OP_INIT),
        key=lambda each: (not each.done, each.started_ns),
    )
    result = None
    if runs and (request.wait or runs[-1].done):
        result = await _result_of(context, sandbox, runs[-1].id)
    else:
        await context.node.judge.update(sandbox)
    return {
        "info": vars(sandbox.info),
        "runs": [(each.id.hex(), each.started_ns / 1e9) for each in runs],
        "result": vars(result) if result else None,
        "note": sandbox.setup.note if request.with_note else None,
    }


@handles(operations.SET_NOTE)
async def set_note(context: Context, request: requests.SetNote) -> SandboxInfo:
    sandbox = container(context, request.id)
    sandbox.aether.check()
    setup = dataclasses.replace(sandbox.setup, note=request.note)
    context.node.sandboxes.records.update(sandbox.info, setup)
    sandbox.setup = setup
    return sandbox.info


@handles(operations.READ_BOTH)
async def read_both(context: Context, request: requests.ReadBoth) -> replies.BothOutputs:
    with container(context, request.id) as sandbox:
        target = ops.op_id_of("target", request.target)
        async with await ops.join(sandbox, context.call, target) as op:
            offsets = (request.stdout_offset, request.stderr_offset)
            both = await op.read_both(offsets, wait=request.wait)
    return {
        "pieces": [
            (ops.STREAMS[each.stream], each.time_ns, each.offset, bytes(each.content))
            for each in both.pieces
        ],
        "totals": both.totals,
        "has_ended": both.has_ended,
    }
