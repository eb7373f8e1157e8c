"""Builds the parts of a node, lowest first, and starts their background tasks."""

import contextlib
import functools
import logging
import shutil
from dataclasses import dataclass

import trio

from dsec.dsecd.backends.base import Facilities
from dsec.dsecd.backends.table import BACKENDS
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.config.services import ServiceSettings
from dsec.dsecd.disk.gauge import reserve_of
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.fncalls.functions import Functions
from dsec.dsecd.host import leftovers
from dsec.dsecd.host.host import Host
from dsec.dsecd.host.images import Images
from dsec.dsecd.host.metrics import Metrics, ServedMetrics
from dsec.dsecd.host.replies import Replies
from dsec.dsecd.host.state import StateDirectory
from dsec.dsecd.lifecycle.manager import Manager
from dsec.dsecd.network.gateway_link import GatewayStarter
from dsec.dsecd.network.network import Network
from dsec.dsecd.node import Node
from dsec.dsecd.replay import detached
from dsec.dsecd.rollouts.registry import Rollouts
from dsec.dsecd.run_code.supervisor import Supervisor
from dsec.dsecd.sandboxes.pausing import Pauser
from dsec.dsecd.sandboxes.records import Records
from dsec.dsecd.sandboxes.registry import Registry
from dsec.dsecd.trajectories.directory import Trajectories
from dsec.dsecd.workers import driver
from dsec.isolation import id_ranges
from dsec.isolation.cgroup_host import UNIFIED
from dsec.isolation.cgroups import CgroupTree
from dsec.isolation.container import ContainerRuntime
from dsec.lazyfs import node_layers
from dsec.lazyfs.cache import CacheLimits
from dsec.lazyfs.importer import Importer
from dsec.lazyfs.registry import Registries
from dsec.memory import swap

log = logging.getLogger("dsec")


@dataclass(frozen=True, kw_only=True)
class Assembly:
    """Puts one node together. `start` has the steps."""

    config: Config
    state: StateDirectory
    is_tied: bool
    """Whether the sandboxes and helper processes are to end with the daemon."""
    most_sandboxes: int
    nursery: trio.Nursery
    cleanups: contextlib.ExitStack
    """Takes the node apart again, in the reverse order."""

    async def start(self, run_code: Supervisor) -> Node:
        """Build the node, adopt what an earlier daemon left, and start its tasks."""
        records = self.cleanups.enter_context(contextlib.closing(Records(self.state.records)))
        self.cleanups.callback(self.state.clear_scratch)
        self.state.renew_scratch()
        _undo_leftovers()
        containers = self._containers()
        node = self._node(records, containers)
        await node.manager.adopt(containers)
        self._start_tasks(node)
        self.nursery.start_soon(run_code.report_missing_images, node.host.images.layers.catalog)
        await self.nursery.start(run_code.start, containers.cgroups.take_helper)
        return node

    def _containers(self) -> ContainerRuntime:
        config, state = self.config, self.state
        # The swap file is taken away only after the cgroups, whose pages may be in it.
        after_the_cgroups = self.cleanups.enter_context(contextlib.ExitStack())
        containers = ContainerRuntime(
            state.containers,
            functools.partial(
                CgroupTree,
                state.node_id,
                state.cgroups,
                config.parent_cgroup,
                state.free_disk_space,
            ),
            id_ranges.IdRanges(config.first_id),
            state.discard,
            self.nursery,
            tied=self.is_tied,
        )
        self.cleanups.callback(containers.close)
        swap_bytes = config.swap_mb and config.swap_mb << 20
        after_the_cgroups.enter_context(
            swap.swap_file(state.swap, swap_bytes, containers.cgroups.root(UNIFIED))
        )
        return containers

    def _node(self, records: Records, containers: ContainerRuntime) -> Node:
        config, state, nursery = self.config, self.state, self.nursery
        host = Host(
            config=config,
            state=state,
            cgroups=containers.cgroups,
            images=self._images(containers.cgroups),
            metrics=self._metrics(),
            most_sandboxes=self.most_sandboxes,
            cleanups=self.cleanups,
        )
        sandboxes = Registry(state.node_id, records)
        trajectories = Trajectories(state.trajectories, config, host.disk.spare_bytes)
        network = self._network(records, containers.cgroups)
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
            containers=containers,
            nursery=nursery,
        )
        manager = Manager(
            host=host,
            sandboxes=sandboxes,
            backends={name: backend(facilities) for name, backend in BACKENDS.items()},
            judge=judge,
            network=network,
            trajectories=trajectories,
            pauser=Pauser(host.memory, nursery, prefetches=config.prefetch_on_resume),
            nursery=nursery,
        )
        return Node(
            host=host,
            sandboxes=sandboxes,
            manager=manager,
            judge=judge,
            network=network,
            trajectories=trajectories,
            rollouts=Rollouts(state.rollouts, config.log_quota_mb << 20),
            functions=Functions(config, containers, host, judge, nursery),
            replies=self.cleanups.enter_context(contextlib.closing(Replies(state.replies))),
            nursery=nursery,
        )

    def _images(self, cgroups: CgroupTree) -> Images:
        config, state = self.config, self.state
        layers = node_layers.NodeLayers(
            _layer_settings(config, state),
            state.node_id,
            state.layer_server,
            state.layers,
            state.forks,
            cgroups.take_helper,
            self.nursery,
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
            self.nursery,
            concurrency=config.import_concurrency,
            max_bytes=config.max_image_mb << 20,
            max_files=config.max_image_files,
        )
        return Images(layers, importer, self.nursery)

    def _metrics(self) -> Metrics:
        config = self.config
        if config.metrics_address is None:
            return Metrics()
        host, port = config.metrics_address
        return ServedMetrics(host, port, config.metrics_cert_file, config.metrics_key_file)

    def _network(self, records: Records, cgroups: CgroupTree) -> Network:
        gateway_user = self.config.first_id + id_ranges.RANGES  # the id after the last creator's
        gateways = GatewayStarter(
            self.state.network,
            self.state.layers,
            gateway_user,
            cgroups.take_helper,
            is_tied=self.is_tied,
        )
        return Network(gateways, ServiceSettings(self.config.services), records, self.nursery)

    def _start_tasks(self, node: Node) -> None:
        nursery = self.nursery
        sandboxes = node.sandboxes.by_id
        cleaner = node.manager.cleaner

        async def empty_trash() -> None:
            with cleaner.counting():
                await cleaner.run(self.state.empty_trash)

        node.host.start_tasks(sandboxes, nursery)
        nursery.start_soon(node.judge.run)
        nursery.start_soon(node.trajectories.keep_sweeping, sandboxes)
        nursery.start_soon(detached.resume_all_steps, node)
        node.rollouts.run(lambda journal: nursery.start_soon(driver.drive, node, journal))
        nursery.start_soon(
            node.host.disk.run,
            sandboxes,
            lambda: not cleaner.pending,
            node.sandboxes.records.catch_up,
        )
        nursery.start_soon(empty_trash)


def _layer_settings(config: Config, state: StateDirectory) -> node_layers.Settings:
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
