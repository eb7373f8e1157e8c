"""Runs the daemon: starts a node, serves its clients until a signal comes, and stops."""

import contextlib
import gc
import logging
import os
import resource
import signal
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NoReturn

import trio

from dsec.dsecd._native import give_back_free_memory
from dsec.dsecd.assembly import Assembly
from dsec.dsecd.cluster.member import ClusterMember
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.host.state import StateDirectory
from dsec.dsecd.node import Node
from dsec.dsecd.run_code.supervisor import Supervisor
from dsec.dsecd.server.listener import Clients, listen

_TRIM_INTERVAL_S = 20
_SPARE_DESCRIPTORS = 512

log = logging.getLogger("dsec")


def _share_descriptors(config: Config) -> tuple[int, int]:
    """Return how many sandboxes and connections the node may have. Each takes one descriptor."""
    available = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
    connections = max(1, min(config.max_connections, available // 4))
    return max(1, min(config.max_sandboxes, available - connections)), connections


def _publish_gauges(node: Node, clients: Clients) -> None:
    """Register the node's gauges, each with its help text and the function that reads it."""
    memory = node.host.memory
    node.host.metrics.gauges(
        {
            "dsec_sandboxes": ("Sandboxes on the node", lambda: len(node.sandboxes.by_id)),
            "dsec_creates_in_flight": (
                "Creates under way or waiting",
                lambda: len(node.manager.creating),
            ),
            "dsec_sandboxes_cleaning": (
                "Ended, and not yet removed",
                lambda: node.manager.cleaner.pending,
            ),
            "dsec_connections": ("Clients' connections", lambda: clients.count),
            "dsec_disk_free_bytes": (
                "On the state directory's disk",
                lambda: node.host.disk.free[0],
            ),
            "dsec_draining": ("1 while creates are refused", lambda: node.host.admission.draining),
            "dsec_sandboxes_paused": ("Of those on the node", lambda: node.load().paused),
            "dsec_creates_waiting": ("In the queue for room", lambda: node.host.admission.waiting),
            "dsec_memory_available_bytes": ("For sandboxes", lambda: memory.read().available),
            "dsec_memory_pressure": ("Share of time with a wait for memory", memory.pressure),
            "dsec_memory_swapped_bytes": ("Of sandboxes", memory.cgroup.swapped),
            "dsec_memory_merged_bytes": ("Saved by KSM", lambda: node.load().merged_bytes),
            "dsec_memory_reclaimed_bytes": ("Since the daemon's start", lambda: memory.reclaimed),
            "dsec_trajectory_bytes": ("What the logs take", lambda: node.trajectories.budget.used),
            "dsec_sandboxes_linked": ("Those with a network", lambda: len(node.network.linked)),
            "dsec_fncalls_waiting": (
                "In the queue for a slot",
                lambda: node.functions.slots.waiting,
            ),
            "dsec_fncall_lanes": ("Warm or in use", lambda: len(node.functions.pools.executors)),
            "dsec_rollouts": ("Running, or not yet collected", lambda: len(node.rollouts.by_id)),
            "dsec_layers_mounted": (
                "Lazily or whole",
                lambda: len(node.host.images.layers.mounts.by_digest),
            ),
            "dsec_layer_cache_bytes": (
                "What the cache takes",
                node.host.images.layers.cache.used_bytes,
            ),
        }
    )
    client = node.host.images.layers.server_client
    node.host.metrics.layer_counters(
        lambda: server.counters if (server := client.running) else None
    )


async def _stop_with_owner(pidfd: int) -> None:
    """Stop an embedded daemon when the process that started it exits."""
    await trio.lowlevel.wait_readable(pidfd)
    os.kill(os.getpid(), signal.SIGTERM)


def _exit_leaving_sandboxes(config: Config, node: Node) -> NoReturn:
    """Exit at once, and leave the sandboxes running for the next daemon.

    Unwinding would end the calls in flight. So the daemon goes as in a crash, which loses nothing.
    """
    config.socket.unlink(missing_ok=True)
    node.sandboxes.records.catch_up()
    for children in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(OSError):  # The thread may have ended.
            for pid in children.read_text().split():
                # Imports' helpers share our session. Launchers and sandboxes have their own.
                if os.getsid(int(pid)) == os.getsid(0):
                    os.kill(int(pid), signal.SIGKILL)
    log.info("stopped", extra={"sandboxes_left_running": len(node.sandboxes.by_id)})
    os._exit(0)


async def _stop(config: Config, node: Node, run_code: Supervisor) -> None:
    """End the node's sandboxes and helpers, or exit the process if sandboxes are to run on."""
    log.info("stopping", extra={"sandboxes": len(node.sandboxes.by_id)})
    has_sandboxes = node.sandboxes.by_id or node.manager.creating
    if has_sandboxes and not config.stop_sandboxes_on_exit:
        _exit_leaving_sandboxes(config, node)
    if config.stop_sandboxes_on_exit or node.host.admission.draining:
        await run_code.stop()  # Otherwise it holds its callers for the next daemon.
    node.host.admission.closing = True
    await node.manager.end_all()
    await node.functions.pools.close()
    await node.network.close()
    await node.host.images.layers.close()


async def _trim_heap() -> None:
    """Return free memory to the kernel regularly, as malloc returns only the heap's end."""
    while True:
        await trio.sleep(_TRIM_INTERVAL_S)
        give_back_free_memory()


async def serve(
    config: Config, state: StateDirectory, owner_pidfd: int | None, on_ready: Callable[[], None]
) -> None:
    """Run a node until SIGTERM, SIGINT or SIGHUP comes, or until its owner has gone.

    Only an embedded node has an owner. `on_ready` is called once clients can connect.
    """
    with contextlib.ExitStack() as stack:
        signals: AsyncIterator[int] = stack.enter_context(
            trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        )
        listener = stack.enter_context(listen(config.socket, config.group))
        run_code = Supervisor(config, state.run_code, state.layers)
        stack.callback(run_code.close)
        await run_code.listen()
        member = None
        if config.cluster:
            member = stack.enter_context(contextlib.closing(ClusterMember(config.cluster)))
        async with trio.open_nursery() as nursery:
            most_sandboxes, most_clients = _share_descriptors(config)
            assembly = Assembly(
                config=config,
                state=state,
                is_tied=owner_pidfd is not None,
                most_sandboxes=most_sandboxes,
                nursery=nursery,
                cleanups=stack,
            )
            node = await assembly.start(run_code)
            clients = Clients(node, config.group, most_clients, nursery)
            _publish_gauges(node, clients)
            gc.freeze()  # What is loaded by now is never garbage, so do not scan it during bursts.
            nursery.start_soon(clients.accept, listener)
            nursery.start_soon(_trim_heap)
            if member:
                await nursery.start(member.serve, node, config, state.claims)
            if owner_pidfd is not None:
                nursery.start_soon(_stop_with_owner, owner_pidfd)
            limits = {"max_sandboxes": most_sandboxes, "max_connections": most_clients}
            log.info("ready", extra={"socket": config.socket, "node": node.host.node_id, **limits})
            on_ready()

            await anext(signals)
            await _stop(config, node, run_code)
            nursery.cancel_scope.cancel()
    log.info("stopped")
