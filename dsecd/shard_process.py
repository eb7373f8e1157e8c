"""The main program of a shard, on a node that has several. The supervisor starts it."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass

import trio

from dsec.dsecd import _native
from dsec.dsecd.assembly import Assembly
from dsec.dsecd.cluster.coordinators import Coordinators, Credentials
from dsec.dsecd.common import inbox
from dsec.dsecd.common.helper_process import end_with_parent, kill_job_workers
from dsec.dsecd.common.remote import Link
from dsec.dsecd.common.role import Role
from dsec.dsecd.disk.writers import Writers
from dsec.dsecd.foundation import Foundation
from dsec.dsecd.server.listener import Clients
from dsec.dsecd.shard import Shard
from libdsec import logs


@dataclass(frozen=True, kw_only=True)
class Brief:
    """What the supervisor tells a new shard. The shard inherits the descriptors."""

    foundation: Foundation
    number: int
    lock_fd: int
    inbox_fd: int


class ShardProcess:
    """The steps of a shard's start and end, which the supervisor calls for."""

    _assembly: Assembly
    _brief: Brief

    def __init__(self, link: Link, nursery: trio.Nursery, cleanups: contextlib.ExitStack) -> None:
        self._link = link
        self._nursery = nursery
        self._cleanups = cleanups

    async def adopt(self, brief: Brief) -> None:
        """Build the shard, and take over its sandboxes."""
        self._brief = brief
        foundation = brief.foundation
        for fd in (*foundation.fds, brief.lock_fd, brief.inbox_fd):
            os.set_inheritable(fd, False)
        logs.configure(foundation.config.log_level)
        role = Role(brief.number, foundation.shard_count)
        self._assembly = assembly = Assembly(
            foundation,
            role,
            lock_fd=brief.lock_fd,
            nursery=self._nursery,
            cleanups=self._cleanups,
            supervisor=self._link,
        )
        assembly.node.host.images.layers.mounts.unmount_all()  # those of its predecessor
        foundation.state.renew_scratch(role.file_prefix)
        self._link.offer({Shard: assembly.shard, Writers: assembly.writers})
        await assembly.adopt()

    async def begin_work(self) -> None:
        foundation, node = self._brief.foundation, self._assembly.node
        config = foundation.config
        self._assembly.start_shard_tasks()
        self._assembly.start_common_tasks()

        clients = Clients(node, config.group, foundation.descriptors.connections)
        serve: dict[inbox.Peer, Callable[[socket.socket], None]] = {}
        serve[inbox.Peer.CLIENT] = clients.start_serving
        if config.cluster:
            coordinators = await Coordinators.start(
                Credentials(config.cluster), node, foundation.state.claims, self._cleanups
            )
            serve[inbox.Peer.COORDINATOR] = coordinators.start_serving
        self._nursery.start_soon(inbox.receive_all, self._brief.inbox_fd, serve)

    def exit_at_once(self) -> None:
        """Exit as in a crash, and leave the sandboxes running."""
        self._assembly.node.sandboxes.records.catch_up()
        kill_job_workers()
        os._exit(0)

    def leave(self) -> None:
        """Take the shard apart and exit. It must have been stopped."""
        self._nursery.cancel_scope.cancel()


async def _serve(link_fd: int) -> None:
    with contextlib.ExitStack() as cleanups:
        async with trio.open_nursery() as nursery:
            connected = socket.socket(fileno=link_fd)
            connected.set_inheritable(False)
            link = Link(connected, nursery)
            link.offer({ShardProcess: ShardProcess(link, nursery, cleanups)})
            await link.serve()
            os._exit(1)  # The supervisor has gone. Unwinding would end the calls in flight.


def main() -> None:
    parent, link_fd = map(int, sys.argv[1:])
    end_with_parent(parent)
    _native.reuse_large_buffers()
    _native.use_one_heap()
    trio.run(_serve, link_fd)


if __name__ == "__main__":
    main()
