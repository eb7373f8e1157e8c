"""What the supervisor prepares before any shard starts, and which all the shards then inherit."""

import contextlib
import logging
import os
import resource
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass

from dsec.cpusched import classes, placement
from dsec.dsecd.cluster.claims import Claims
from dsec.dsecd.common.board import Board, BoardFiles
from dsec.dsecd.common.role import Role
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.host import leftovers
from dsec.dsecd.host.state import FORMAT, StateDirectory
from dsec.dsecd.outcomes.index import SummaryIndex
from dsec.dsecd.sandboxes.records import Records
from dsec.dsecd.sandboxes.sandbox import Setup
from dsec.isolation import pressure
from dsec.isolation.cgroup_host import UNIFIED
from dsec.isolation.cgroups import CgroupTree
from dsec.isolation.launchers import wait_for_lock
from dsec.isolation.network import reuse
from dsec.memory import swap
from dsec.memory.kernel_cost import KernelCost
from libdsec.protocol.shards import MAX_SHARDS
from libdsec.results import SandboxInfo

log = logging.getLogger("dsec")

_SPARE_DESCRIPTORS = 512

Recorded = list[tuple[SandboxInfo, Setup]]


@dataclass(frozen=True)
class Descriptors:
    """How many each process may hold of the three things that take one descriptor each."""

    sandboxes: int
    connections: int
    namespaces: int

    @classmethod
    def share_out(cls, config: Config) -> "Descriptors":
        available = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
        connections = max(1, min(config.max_connections, available // 4))
        affordable = KernelCost.on_this_host().most_sandboxes(config.max_sandboxes)
        sandboxes = max(1, min(affordable, available - connections))
        return cls(sandboxes, connections, max(0, available - connections - sandboxes))


@dataclass(frozen=True, kw_only=True)
class Foundation:
    """All that a process of the daemon builds its `Node` from. A shard gets it as a pickle."""

    config: Config
    state: StateDirectory
    shard_count: int
    is_tied: bool
    """Whether the sandboxes and helper processes are to end with the daemon."""
    descriptors: Descriptors
    cgroups: CgroupTree
    board_files: BoardFiles
    network_watch: reuse.Watch | None

    @property
    def fds(self) -> list[int]:
        """The descriptors that a shard has to inherit."""
        return [self.board_files.memory, *self.board_files.bells, *(self.network_watch or ())]


def role_of_supervisor(shard_count: int) -> Role:
    return Role(None, shard_count) if shard_count > 1 else Role()


def _read_records(state: StateDirectory, role: Role) -> Recorded:
    """Move each record to the file of the shard that now owns it. Return the running ones."""
    numbers = [n for n in range(MAX_SHARDS) if n < role.shard_count or state.records(n).exists()]
    with contextlib.ExitStack() as stack:
        files = {
            number: stack.enter_context(contextlib.closing(Records(state.records(number))))
            for number in numbers
        }
        for records in files.values() if len(files) > 1 else ():
            records.distribute(lambda sandbox_id: files[role.shard_of(sandbox_id)])
        recorded = [each for records in files.values() for each in records.running()]
    for number in numbers[role.shard_count :]:
        state.records(number).unlink()
    with contextlib.suppress(sqlite3.OperationalError):  # The disk may be full.
        _distribute_summaries(state, role)
    return recorded


def _distribute_summaries(state: StateDirectory, role: Role) -> None:
    numbers = [n for n in range(MAX_SHARDS) if n < role.shard_count or state.summaries(n).exists()]
    if len(numbers) == 1:
        return
    with contextlib.ExitStack() as stack:
        files = {
            number: stack.enter_context(contextlib.closing(SummaryIndex(state.summaries(number))))
            for number in numbers
        }
        for number, index in files.items():
            index.distribute(lambda sandbox_id: files[role.shard_of(sandbox_id)])
            if number >= role.shard_count:
                index.give_calls_to(files[0])
    for number in numbers[role.shard_count :]:
        state.summaries(number).unlink()


def _upgrade(state: StateDirectory) -> None:
    """Give a directory of format 1 today's format, unless it has sandboxes that must stay together.

    Their ids do not share a bucket, so only a node with one shard can keep them.
    """
    with contextlib.closing(Records(state.records(0))) as records:
        has_relatives = any(
            info.group or info.rollout or info.graded or info.parent
            for info, _ in records.running()
        )
    if not has_relatives and not any(state.rollouts.glob("?" * 32)):
        with contextlib.suppress(OSError):  # The disk may be full.
            state.upgrade()


def _shard_count(config: Config, state: StateDirectory) -> int:
    if state.format < FORMAT:
        _upgrade(state)
    if state.format < FORMAT and config.shard_count > 1:
        cause = "it has groups, forks, graders or rollouts that release 0.1.0 has made"
        log.warning("the node keeps to one shard until its next start", extra={"cause": cause})
        return 1
    return config.shard_count


def _undo_leftovers() -> None:
    for description, error in leftovers.undo_abandoned():
        if error:
            log.warning("cannot undo a leftover", extra={"what": description, "cause": error})
        else:
            log.info("cleared a leftover", extra={"what": description})


def _cgroups(config: Config, state: StateDirectory, cleanups: contextlib.ExitStack) -> CgroupTree:
    # The swap file is taken away only after the cgroups, whose pages may be in it.
    after_the_cgroups = cleanups.enter_context(contextlib.ExitStack())
    cgroups = CgroupTree(state.node_id, state.cgroups, config.parent_cgroup, state.free_disk_space)
    cleanups.callback(cgroups.close)
    swap_bytes = config.swap_mb and config.swap_mb << 20
    after_the_cgroups.enter_context(swap.swap_file(state.swap, swap_bytes, cgroups.root(UNIFIED)))
    classes.set_up(cgroups)
    if len(placement.numa_nodes()) > 1:
        cgroups.offer_cpuset()
    return cgroups


@contextlib.contextmanager
def _clearing_scratch(state: StateDirectory) -> Iterator[None]:
    """Remove the scratch directories when the daemon ends, without hiding why it has failed."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):  # Layers may still be mounted there.
            state.clear_scratch()
        raise
    state.clear_scratch()


def lay(
    config: Config, state: StateDirectory, cleanups: contextlib.ExitStack, *, is_tied: bool
) -> tuple[Foundation, int, Recorded]:
    """Prepare the host and the state directory, once nothing of an earlier daemon is at work.

    Also return the lock for the supervisor's own launchers, and the sandboxes that are on record as
    running. This blocks.
    """
    pressure.check_available()
    cleanups.enter_context(_clearing_scratch(state))
    state.containers.mkdir(mode=0o700, exist_ok=True)
    lock_fd = wait_for_lock(state.containers)
    cleanups.callback(os.close, lock_fd)
    for path in state.containers.glob("*.lock"):
        os.close(wait_for_lock(path))

    role = role_of_supervisor(_shard_count(config, state))
    recorded = _read_records(state, role)
    if config.cluster:  # It has to exist before several processes open it at once.
        Claims(state.claims, is_shared=not role.is_alone).close()
    state.renew_scratch()
    _undo_leftovers()
    cgroups = _cgroups(config, state, cleanups)
    foundation = Foundation(
        config=config,
        state=state,
        shard_count=role.shard_count,
        is_tied=is_tied,
        descriptors=Descriptors.share_out(config),
        cgroups=cgroups,
        board_files=Board.create(role).files,
        network_watch=reuse.start_watch(cgroups.root(UNIFIED)),
    )
    return foundation, lock_fd, recorded
