"""Builds the parts that one of the daemon's processes has, and starts their background tasks."""

import contextlib
import gc
import shutil
from collections.abc import Sequence
from pathlib import Path

import trio

from dsec.dsecd._native import give_back_free_memory
from dsec.dsecd.backends.base import Facilities
from dsec.dsecd.backends.table import BACKENDS
from dsec.dsecd.common.board import Board
from dsec.dsecd.common.remote import Link, proxy
from dsec.dsecd.common.role import Role
from dsec.dsecd.config import proxies
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.config.services import ServiceSettings
from dsec.dsecd.disk.gauge import DiskGauge, reserve_of
from dsec.dsecd.disk.view import DiskView
from dsec.dsecd.disk.watch import DiskWatch
from dsec.dsecd.disk.writers import Writers
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.fncalls.functions import Functions
from dsec.dsecd.foundation import Foundation
from dsec.dsecd.host.gpus import GpuAccount, Gpus
from dsec.dsecd.host.host import Host
from dsec.dsecd.host.images import Images
from dsec.dsecd.host.replies import Replies
from dsec.dsecd.host.state import StateDirectory
from dsec.dsecd.host.supervisor import SupervisorParts
from dsec.dsecd.host.volumes import Volumes
from dsec.dsecd.lifecycle.manager import Manager
from dsec.dsecd.network.gateway_link import GatewayStarter
from dsec.dsecd.network.keeper import NetworkKeeper
from dsec.dsecd.network.network import Network
from dsec.dsecd.node import Node
from dsec.dsecd.outcomes.kept_disks import KeptDisks
from dsec.dsecd.outcomes.outcomes import Outcomes
from dsec.dsecd.replay import detached
from dsec.dsecd.rollouts.registry import Rollouts
from dsec.dsecd.sandboxes.pausing import Pauser
from dsec.dsecd.sandboxes.records import Records
from dsec.dsecd.sandboxes.registry import Registry
from dsec.dsecd.shard import Shard
from dsec.dsecd.trajectories.directory import Trajectories
from dsec.dsecd.workers import driver
from dsec.isolation import id_ranges
from dsec.isolation.container import ContainerRuntime
from dsec.isolation.network.reuse import NamespacePool
from dsec.isolation.ready_made import ReadyMade
from dsec.lazyfs import node_layers
from dsec.lazyfs.borrowed_stacks import StackAccount
from dsec.lazyfs.cache import CacheLimits
from dsec.lazyfs.importer import Importer
from dsec.lazyfs.registry import Registries
from dsec.lazyfs.server_client import LayerServerClient
from dsec.memory import ksm

_SPARE_NAMESPACES = 64
_ROOM_TO_MAKE_AHEAD_BYTES = 32 << 20
_TRIM_INTERVAL_S = 20
_CACHES_KEEP_RESERVES = 3
"""Caches give way well before the disk counts as low, so that no sandbox is blamed for them."""
_KEPT_DISKS_KEEP_RESERVES = 2.5
"""So do the disks of ended sandboxes, if that has not been enough."""


class Assembly:
    """Puts one process's `Node` together, lowest part first.

    A shard is given its link to the `supervisor`, and a supervisor the proxies of its `shards`.
    A process that is both has neither. `cleanups` takes the parts apart in the reverse order.
    """

    def __init__(
        self,
        foundation: Foundation,
        role: Role,
        *,
        lock_fd: int,
        nursery: trio.Nursery,
        cleanups: contextlib.ExitStack,
        supervisor: Link | None = None,
        shards: Sequence[Shard] = (),
    ) -> None:
        self._foundation = foundation
        self._config = config = foundation.config
        self._state = state = foundation.state
        self._role = role
        self._nursery = nursery
        self._cleanups = cleanups
        self._board = board = Board(role, foundation.board_files)

        self.containers = self._containers(lock_fd)
        layers = self._layers(supervisor)
        importer = self._importer(layers)
        gauge = DiskGauge(state.containers, config.disk_reserve_mb, layers.cache, board)
        self._gateways = GatewayStarter(
            state.network,
            state.layers,
            config.first_id + id_ranges.RANGES,  # the id after the last creator's
            foundation.cgroups.take_helper,
            is_tied=foundation.is_tied,
            cache_bytes=config.package_cache_mb << 20,
            proxy_variables=proxies.variables(config.proxy, config.no_proxy),
            proxy_options={
                "resolves_names": config.proxy_resolves_names,
                "takes_all_ports": bool(config.proxy),
            },
        )
        self.gpus = Gpus(config.cdi_dirs, config.gpu_shares, state.gpu)
        """Only the supervisor's is used."""
        self.parts = self._proxies(supervisor) if supervisor else self._own_parts(gauge, importer)

        host = Host(
            config=config,
            state=state,
            board=board,
            cgroups=foundation.cgroups,
            supervisor=self.parts,
            disk=DiskView(gauge, self.parts.disk_watch, board),
            images=Images(layers, importer, self.parts.importer, role.cores, nursery),
            volumes=Volumes(self.containers.directory, self._discard_soon),
            most_sandboxes=foundation.descriptors.sandboxes,
            cleanups=cleanups,
        )
        self.shard, self.node = self._on_the_host(host, shards)
        cleaner = self.node.manager.cleaner
        self.writers = Writers(self.node.sandboxes.by_id, gauge, lambda: cleaner.pending > 0)

    def _containers(self, lock_fd: int) -> ContainerRuntime:
        foundation = self._foundation
        containers = ContainerRuntime(
            directory=self._state.containers,
            role=self._role,
            cgroups=foundation.cgroups,
            ids=id_ranges.IdRanges(self._config.first_id),
            namespaces=NamespacePool(
                foundation.network_watch,
                most_spare=_SPARE_NAMESPACES,
                most_held=foundation.descriptors.namespaces,
            ),
            lock_fd=lock_fd,
            nursery=self._nursery,
            tied=foundation.is_tied,
        )
        self._cleanups.callback(containers.close)
        if self._role.shard is not None:
            containers.start_launchers()
        return containers

    def _layers(self, supervisor: Link | None) -> node_layers.NodeLayers:
        state = self._state
        borrowing = None
        if supervisor:
            borrowing = node_layers.Borrowing(
                proxy(StackAccount, supervisor),
                proxy(LayerServerClient, supervisor),
                self._role.file_prefix,
            )
        return node_layers.NodeLayers(
            _layer_settings(self._config, state),
            state.node_id,
            state.layer_server,
            state.layers,
            state.forks,
            self._foundation.cgroups.take_helper,
            self._nursery,
            borrowing,
        )

    def _importer(self, layers: node_layers.NodeLayers) -> Importer:
        config = self._config
        registries = Registries(
            config.registries,
            config.insecure_registries,
            config.registry_auth_file,
            config.registry_patience_s,
            config.registry_mirrors,
            proxies.variables(config.proxy, config.no_proxy),
        )
        return Importer(
            layers,
            registries,
            self._state.imports,
            self._nursery,
            scratch_prefix=self._role.file_prefix,
            concurrency=config.import_concurrency,
            max_bytes=config.max_image_mb << 20,
            max_files=config.max_image_files,
        )

    def _own_parts(self, gauge: DiskGauge, importer: Importer) -> SupervisorParts:
        scanner = None
        if self._config.ksm:
            scanner = self._cleanups.enter_context(contextlib.closing(ksm.Scanner()))
        return SupervisorParts(
            disk_watch=DiskWatch(self._state.containers, gauge, self._board),
            gpus=GpuAccount(self.gpus),
            network_keeper=NetworkKeeper(self._gateways, self._board, self._nursery),
            importer=importer,
            ksm_scanner=scanner,
        )

    def _proxies(self, supervisor: Link) -> SupervisorParts:
        return SupervisorParts(
            disk_watch=proxy(DiskWatch, supervisor),
            gpus=proxy(GpuAccount, supervisor),
            network_keeper=proxy(NetworkKeeper, supervisor),
            importer=proxy(Importer, supervisor),
            ksm_scanner=proxy(ksm.Scanner, supervisor) if self._config.ksm else None,
        )

    def _ready_made(self, host: Host, network: Network) -> ReadyMade:
        def may_make() -> bool:
            admission = host.admission
            return (
                self._config.ready_made
                and not (admission.closing or admission.draining or admission.waiting)
                and host.disk.spare_bytes() > 0
                and host.memory.free_for_creates() > _ROOM_TO_MAKE_AHEAD_BYTES
            )

        ready_made = ReadyMade(self.containers, may_make, network.link_ahead)
        host.images.layers.stacks.before_drop = lambda stack: ready_made.drop(stack.directories)
        return ready_made

    def _on_the_host(self, host: Host, shards: Sequence[Shard]) -> tuple[Shard, Node]:
        """Build the parts that have to do with sandboxes."""
        config, state, role, nursery = self._config, self._state, self._role, self._nursery
        records_file = None if role.shard is None else state.records(role.shard)
        records = Records(records_file, role.shard_count)
        self._cleanups.callback(records.close)
        replies = Replies(state.replies, is_shared=not role.is_alone)
        self._cleanups.callback(replies.close)

        sandboxes = Registry(state.node_id, records)
        trajectories = Trajectories(state.trajectories, config, host.disk.spare_bytes, self._board)
        summaries_file = None if role.shard is None else state.summaries(role.shard)
        outcomes = Outcomes(summaries_file, records, trajectories, config.log_retention_s)
        self._cleanups.callback(outcomes.close)
        kept_disks = KeptDisks(
            state.kept_disks, config, role, host.images.layers.local, outcomes, self._discard_soon
        )
        network = Network(
            keeper=self.parts.network_keeper,
            starter=self._gateways,
            services=ServiceSettings(config.services),
            records=records,
            board=self._board,
            nursery=nursery,
        )
        judge = Judge(
            host=host,
            sandboxes=sandboxes,
            network=network,
            most_stalled_share=config.most_stalled_share,
        )
        facilities = Facilities(
            config=config,
            state=state,
            host=host,
            judge=judge,
            containers=self.containers,
            ready_made=self._ready_made(host, network),
            nursery=nursery,
            is_embedded=self._foundation.is_tied,
        )
        manager = Manager(
            host=host,
            sandboxes=sandboxes,
            backends={name: backend(facilities) for name, backend in BACKENDS.items()},
            judge=judge,
            network=network,
            trajectories=trajectories,
            outcomes=outcomes,
            kept_disks=kept_disks,
            pauser=Pauser(host.memory, nursery, prefetches=config.prefetch_on_resume),
            nursery=nursery,
        )
        shard = Shard(
            host=host,
            sandboxes=sandboxes,
            manager=manager,
            judge=judge,
            network=network,
            rollouts=Rollouts(state.rollouts, config.log_quota_mb << 20, role.owns),
            functions=Functions(config, self.containers, host, judge, nursery),
            ready_made=facilities.ready_made,
            outcomes=outcomes,
        )
        node = Node(
            host=host,
            sandboxes=sandboxes,
            manager=manager,
            judge=judge,
            network=network,
            trajectories=trajectories,
            outcomes=outcomes,
            rollouts=shard.rollouts,
            functions=shard.functions,
            replies=replies,
            nursery=nursery,
            shards=shards or [shard],
        )
        return shard, node

    async def _empty_trash(self) -> None:
        cleaner = self.node.manager.cleaner
        with cleaner.counting():
            await cleaner.run(self._state.empty_trash)

    def _discard_soon(self, path: Path) -> None:
        self._state.discard(path)
        self._nursery.start_soon(self._empty_trash)

    async def adopt(self) -> None:
        """Take over the sandboxes that this shard's predecessors have left."""
        self.node.manager.kept_disks.load()
        await self.node.manager.adopt(self.containers, self._state.discard)

    def start_shard_tasks(self) -> None:
        """Start what a shard does in the background. Call this after `adopt`."""
        node, nursery = self.node, self._nursery
        sandboxes = node.sandboxes.by_id

        def after_a_look_at_the_disk() -> None:
            node.sandboxes.records.catch_up()
            if node.host.disk.gauge.level < _CACHES_KEEP_RESERVES:
                node.host.images.snapshots.forget_all()
            if node.host.disk.gauge.level < _KEPT_DISKS_KEEP_RESERVES:
                node.manager.kept_disks.make_room(node.host.disk.kept_free / self._role.shard_count)

        node.host.start_tasks(sandboxes, nursery)
        nursery.start_soon(node.judge.run)
        nursery.start_soon(node.trajectories.keep_sweeping, sandboxes)
        nursery.start_soon(node.outcomes.run, [*sandboxes])
        nursery.start_soon(node.manager.kept_disks.keep_sweeping)
        nursery.start_soon(detached.resume_all_steps, node)
        node.rollouts.run(lambda journal: nursery.start_soon(driver.drive, node, journal))
        nursery.start_soon(node.host.disk.run, sandboxes, after_a_look_at_the_disk)
        nursery.start_soon(self.shard.ready_made.run)
        nursery.start_soon(self._empty_trash)

    def start_common_tasks(self) -> None:
        """Start what every process does in the background, once all its sandboxes are adopted."""
        self.node.host.images.layers.run()
        self._nursery.start_soon(_trim_heap)
        gc.freeze()  # What is loaded by now is never garbage, so do not scan it during bursts.


async def _trim_heap() -> None:
    """Return free memory to the kernel regularly, as malloc returns only the heap's end."""
    while True:
        await trio.sleep(_TRIM_INTERVAL_S)
        give_back_free_memory()


def _layer_settings(config: Config, state: StateDirectory) -> node_layers.Settings:
    assert config.store and config.cache_dir
    nearest = next(path for path in (config.cache_dir, *config.cache_dir.parents) if path.exists())
    size = shutil.disk_usage(nearest).total
    keep_free = int(_CACHES_KEEP_RESERVES * reserve_of(size, config.disk_reserve_mb))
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
