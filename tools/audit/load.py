"""Keeps a node's CPUs busy for as long as an audit needs that."""

import contextlib
from collections.abc import AsyncIterator

import anyio

from dsec.tools.audit.subjects import Settings
from libdsec import DSecClient, DSecContainerRunArgs, Sandbox, Unavailable

_SANDBOXES_FOR_EACH_CPU = 2
_ROUND_S = 30
"""The load comes in rounds, so that it ends by itself if the audit is killed."""


async def _spin(sandbox: Sandbox) -> None:
    while True:
        result = await sandbox.run_shell("while :; do :; done", timeout=_ROUND_S)
        if result.outcome != "timed_out":
            raise Unavailable(f"the load on the node has ended with {result.exit_code}")


@contextlib.asynccontextmanager
async def busy_node(image: str, settings: Settings) -> AsyncIterator[None]:
    """Run sandboxes of the image that want twice the CPU time that their node has."""
    args = DSecContainerRunArgs(
        image, memory_limit_mb=32, ttl_running_stop=60, job=settings.job, labels={"audit": "load"}
    )
    async with DSecClient(settings.address) as client, contextlib.AsyncExitStack() as stack:
        first = await stack.enter_async_context(await client.run_container(args))
        count = "unset OMP_NUM_THREADS OMP_THREAD_LIMIT; nproc"  # An image may set these.
        cpus = int((await first.run_shell(count, check=True)).stdout)
        # Forks start on the same node, and each sandbox has its own share of the CPUs.
        sandboxes = [first, *await first.fork(_SANDBOXES_FOR_EACH_CPU * cpus - 1)]
        for sandbox in sandboxes[1:]:
            await stack.enter_async_context(sandbox)
        try:
            async with anyio.create_task_group() as tasks:
                for sandbox in sandboxes:
                    tasks.start_soon(_spin, sandbox)
                yield
                tasks.cancel_scope.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
