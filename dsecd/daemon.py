"""Puts the node together, serves it, and takes it apart again in the reverse order."""

import contextlib
import functools
import gc
import logging
import os
import resource
import shutil
import signal
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NoReturn

import trio

from dsec.dsecd._native import give_back_free_memory
from dsec.dsecd.api import kept_steps
from dsec.dsecd.cluster.member import Member
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.config.services import ServiceSettings
from dsec.dsecd.disk.gauge import reserve_of
from dsec.dsecd.disk.watch import DiskWatch
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.fncalls.functions import Functions
from dsec.dsecd.host import leftovers
from dsec.dsecd.host.admission import Admission
from dsec.dsecd.host.gpus import Gpus
from dsec.dsecd.host.metrics import Metrics, ServedMetrics
from dsec.dsecd.host.replies import Replies
from dsec.dsecd.host.resources import Resources
from dsec.dsecd.host.state import StateFolder
from dsec.dsecd.network.gateway_link import GatewayStarter
from dsec.dsecd.network.network import Network
from dsec.dsecd.node import Node
from dsec.dsecd.rollouts.registry import Rollouts
from dsec.dsecd.run_code.supervisor import Supervisor
from dsec.dsecd.sandboxes.records import Records
from dsec.dsecd.server.listener import Clients, listen
from dsec.dsecd.trajectories.folder import Trajectories
from dsec.dsecd.vms.vms import Vms
from dsec.dsecd.workers import driver
from dsec.isolation import id_ranges
from dsec.isolation.cgroup_host import UNIFIED
from dsec.isolation.cgroups import CgroupTree
from dsec.isolation.container import ContainerBackend
from dsec.isolation.vm.backend import VmBackend
from dsec.lazyfs import node_layers
from dsec.lazyfs.cache import CacheLimits
from dsec.lazyfs.importer import Importer
from dsec.lazyfs.registry import Registries
from dsec.memory import swap

_TRIM_INTERVAL_S = 20

log = logging.getLogger("dsec")

_SPARE_DESCRIPTORS = 512


def _share_descriptors(config: Config) -> tuple[int, int]:
    """The most sandboxes and connections. Each takes one."""
    available = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
    connections = max(1, min(config.max_connections, available // 4))
    return max(1, min(config.max_sandboxes, available - connections)), connections


def _layer_settings(config: Config, state: StateFolder) -> node_layers.Settings:
    assert config.store and config.cache_dir
    nearest = next(path for path in (config.cache_dir, *config.cache_dir.parents) if path.exists())
    size = shutil.disk_usage(nearest).total
    # It gives way well before the disk counts as low, so no sandbox is blamed for it.
    keep_free = int(3 * reserve_of(size, config.disk_reserve_mb))
    limits = CacheLimits(config.cache_mb << 20 if config.cache_mb else size // 4, keep_free)
    return node_layers.Settings(
        config.store,
        config.store_patience_s,
        config.cache_dir,
        limits,
        bool(config.lazy_load),
        config.unmount_after_s,
        None if config.has_own_store else state.known_store,
    )


def _undo_leftovers() -> None:
    for description, error in leftovers.undo_abandoned():
        if error:
            log.warning("cannot undo a leftover", extra={"what": description, "cause": error})
        else:
            log.info("cleared a leftover", extra={"what": description})


def _metrics(config: Config) -> Metrics:
    if config.metrics_address is None:
        return Metrics()
    return ServedMetrics(*config.metrics_address, config.metrics_cert_file, config.metrics_key_file)


async def _assemble(
    config: Config,
    state: StateFolder,
    tied: bool,
    most_sandboxes: int,
    run_code: Supervisor,
    nursery: trio.Nursery,
    stack: contextlib.ExitStack,
) -> Node:
    records = stack.enter_context(contextlib.closing(Records(state.records)))
    stack.callback(state.clear_scratch)
    state.renew_scratch()
    _undo_leftovers()
    after_the_cgroups = stack.enter_context(contextlib.ExitStack())
    cgroups = functools.partial(
        CgroupTree, state.node_id, state.cgroups, config.parent_cgroup, state.make_room
    )
    ids = id_ranges.IdRanges(config.first_id)
    backend = ContainerBackend(state.containers, cgroups, ids, state.discard, nursery, tied=tied)
    stack.callback(backend.close)
    swap_bytes = config.swap_mb and config.swap_mb << 20
    after_the_cgroups.enter_context(
        swap.swap_file(state.swap, swap_bytes, backend.cgroups.root(UNIFIED))
    )
    gpus = Gpus(config.cdi_dirs, config.gpu_shares, state.gpu)
    resources = Resources(config, backend.cgroups, gpus, nursery, stack)
    layers = node_layers.NodeLayers(
        _layer_settings(config, state),
        state.node_id,
        state.layer_server,
        state.layers,
        state.forks,
        backend.cgroups.take_helper,
        nursery,
    )
    registries = Registries(
        config.registries,
        config.insecure_registries,
        config.registry_auth_file,
        config.registry_patience_s,
    )
    importer = Importer(
        layers.store,
        layers.catalog,
        registries,
        state.imports,
        nursery,
        concurrency=config.import_concurrency,
        max_bytes=config.max_image_mb << 20,
        max_files=config.max_image_files,
    )
    disk = DiskWatch(state.containers, config.disk_reserve_mb, layers.cache)
    trajectories = Trajectories(state.trajectories, config, disk.room)
    user = config.first_id + id_ranges.RANGES  # the one after the last creator's
    gateways = GatewayStarter(
        state.network, state.layers, user, backend.cgroups.take_helper, is_tied=tied
    )
    admission = Admission(most_sandboxes, config.grader_places, resources.memory, state.draining)
    network = Network(gateways, ServiceSettings(config.services), records, nursery)
    judge = Judge(
        records=records,
        layer_server=layers.link,
        network=network,
        disk=disk,
        resources=resources,
        cgroups=backend.cgroups,
    )
    node = Node(
        node_id=state.node_id,
        backend=backend,
        cgroup_version=backend.cgroups.version,
        records=records,
        replies=stack.enter_context(contextlib.closing(Replies(state.replies))),
        layers=layers,
        importer=importer,
        admission=admission,
        resources=resources,
        disk=disk,
        trajectories=trajectories,
        rollouts=Rollouts(state.rollouts, config.log_quota_mb << 20),
        network=network,
        judge=judge,
        functions=Functions(
            config, backend, layers, importer, admission, resources, judge, nursery
        ),
        vms=Vms(
            config, VmBackend(backend, state.vms, disk.kept_free, nursery), layers.catalog, nursery
        ),
        labels=config.labels,
        metrics=_metrics(config),
        nursery=nursery,
    )
    await node.adopt(backend.cgroups.host_restarted)
    nursery.start_soon(kept_steps.take_up, node)
    node.rollouts.run(lambda journal: nursery.start_soon(driver.drive, node, journal))
    nursery.start_soon(node.watch_disk)
    nursery.start_soon(node.clean_with, state.empty_trash)
    nursery.start_soon(run_code.report_missing_images, layers.catalog)
    await nursery.start(run_code.start, backend.cgroups.take_helper)
    return node


def _publish_gauges(node: Node, clients: Clients) -> None:
    memory = node.resources.memory
    node.metrics.gauges(
        {
            "dsec_sandboxes": ("Sandboxes on the node", lambda: len(node.sandboxes)),
            "dsec_creates_in_flight": ("Creates under way or waiting", lambda: len(node.creating)),
            "dsec_sandboxes_cleaning": ("Ended, and not yet removed", lambda: node.cleaning),
            "dsec_connections": ("Clients' connections", lambda: clients.count),
            "dsec_disk_free_bytes": ("On the state folder's disk", lambda: node.disk.free[0]),
            "dsec_draining": ("1 while creates are refused", lambda: node.admission.draining),
            "dsec_sandboxes_paused": ("Of those on the node", lambda: node.load().paused),
            "dsec_creates_waiting": ("In the queue for room", lambda: node.admission.waiting),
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
            "dsec_fncall_lanes": ("Warm or in use", lambda: len(node.functions.pools.members)),
            "dsec_rollouts": ("Running, or not yet collected", lambda: len(node.rollouts.by_id)),
            "dsec_layers_mounted": ("Lazily or whole", lambda: len(node.layers.mounts.by_digest)),
            "dsec_layer_cache_bytes": ("What the cache takes", node.layers.cache.used_bytes),
        }
    )
    link = node.layers.link
    node.metrics.layer_counters(lambda: server.counters if (server := link.running) else None)


async def _stop_with_owner(pidfd: int) -> None:
    await trio.lowlevel.wait_readable(pidfd)
    os.kill(os.getpid(), signal.SIGTERM)


def _leave(config: Config, node: Node) -> NoReturn:
    """Unwinding would end the calls in flight. So it goes as in a crash, which loses nothing."""
    config.socket.unlink(missing_ok=True)
    node.write_records()
    for children in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(OSError):  # the thread may have ended
            for pid in children.read_text().split():
                # Imports' helpers share our session. Launchers and sandboxes have their own.
                if os.getsid(int(pid)) == os.getsid(0):
                    os.kill(int(pid), signal.SIGKILL)
    log.info("stopped", extra={"sandboxes_left_running": len(node.sandboxes)})
    os._exit(0)


async def _trim_heap() -> None:
    """By itself, malloc gives back only the heap's end."""
    while True:
        await trio.sleep(_TRIM_INTERVAL_S)
        give_back_free_memory()


async def serve(
    config: Config, state: StateFolder, owner_pidfd: int | None, on_ready: Callable[[], None]
) -> None:
    """Runs until SIGTERM, SIGINT or SIGHUP, or until the owner has gone."""
    with contextlib.ExitStack() as stack:
        signals: AsyncIterator[int] = stack.enter_context(
            trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        )
        listener = stack.enter_context(listen(config.socket, config.group))
        run_code = Supervisor(config, state.run_code, state.layers)
        stack.callback(run_code.close)
        await run_code.listen()
        member = config.cluster and stack.enter_context(contextlib.closing(Member(config.cluster)))
        async with trio.open_nursery() as nursery:
            most_sandboxes, most_clients = _share_descriptors(config)
            tied = owner_pidfd is not None
            node = await _assemble(config, state, tied, most_sandboxes, run_code, nursery, stack)
            clients = Clients(node, config.group, most_clients, nursery)
            _publish_gauges(node, clients)
            gc.freeze()  # what is loaded by now is never garbage; do not scan it during bursts
            nursery.start_soon(clients.accept, listener)
            nursery.start_soon(_trim_heap)
            if member:
                await nursery.start(member.serve, node, config, state.claims)
            if owner_pidfd is not None:
                nursery.start_soon(_stop_with_owner, owner_pidfd)
            limits = {"max_sandboxes": most_sandboxes, "max_connections": most_clients}
            log.info("ready", extra={"socket": config.socket, "node": node.id, **limits})
            on_ready()

            await anext(signals)
            log.info("stopping", extra={"sandboxes": len(node.sandboxes)})
            if not config.stop_sandboxes_on_exit and (node.sandboxes or node.creating):
                _leave(config, node)
            if config.stop_sandboxes_on_exit or node.admission.draining:
                await run_code.stop()  # otherwise it holds its callers for the next daemon
            node.admission.closing = True
            await node.end_all()
            await node.functions.pools.close()
            await node.network.close()
            await node.layers.close()
            nursery.cancel_scope.cancel()
    log.info("stopped")
