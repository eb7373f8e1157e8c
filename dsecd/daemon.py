"""Runs the daemon: starts a node, serves its clients until a signal comes, and stops."""

import contextlib
import logging
import os
import signal
from collections.abc import AsyncIterator, Callable
from typing import NoReturn

import trio

from dsec.dsecd import foundation as foundations
from dsec.dsecd.assembly import Assembly
from dsec.dsecd.cluster.member import ClusterMember
from dsec.dsecd.common.board import Figure
from dsec.dsecd.common.helper_process import kill_job_workers
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.disk.writers import AllWriters
from dsec.dsecd.docker_socket.supervisor import DockerSocket
from dsec.dsecd.host import trial
from dsec.dsecd.host.essentials import Essentials
from dsec.dsecd.host.state import StateDirectory
from dsec.dsecd.run_code.supervisor import Supervisor as RunCode
from dsec.dsecd.server.listener import Clients
from dsec.dsecd.supervising import ShardProcesses, remove_unused_local_layers
from dsec.isolation import adoption, id_ranges
from libdsec.errors import Unavailable
from libdsec.local_sockets import listen

_SHARDS_ANSWER_S = 10

log = logging.getLogger("dsec")


class _Daemon:
    """The daemon's first process, which is the supervisor, and the shard too if there is one."""

    def __init__(
        self,
        config: Config,
        state: StateDirectory,
        nursery: trio.Nursery,
        cleanups: contextlib.ExitStack,
        *,
        is_tied: bool,
    ) -> None:
        self.foundation, lock_fd, self._recorded = foundations.lay(
            config, state, cleanups, is_tied=is_tied
        )
        self._config = config
        self._nursery = nursery
        role = foundations.role_of_supervisor(self.foundation.shard_count)
        self.others = None if role.is_alone else ShardProcesses(self.foundation, nursery)
        self._assembly = Assembly(
            self.foundation,
            role,
            lock_fd=lock_fd,
            nursery=nursery,
            cleanups=cleanups,
            shards=self.others.shards if self.others else (),
        )
        self.node = self._assembly.node
        self.failure: str | None = None
        """Why it has to stop, if that is not because it was asked to."""

    async def start(self) -> None:
        """Adopt what an earlier daemon left, and start the tasks of the node and of its shards."""
        assembly, host, others = self._assembly, self.node.host, self.others
        await adoption.remove_orphans(assembly.containers)
        if not self._recorded or host.cgroups.host_restarted:
            await trial.try_a_container(assembly.containers, self.foundation.state.imports)
            if others:
                assembly.containers.close()  # A supervisor starts no other container.
        await assembly.parts.network_keeper.adopt(self._recorded)
        if others:
            await host.images.layers.open(has_sandboxes=bool(self._recorded))
            await others.adopt(assembly)
            host.images.layers.recall_stacks = self._recall_stacks
        else:
            await assembly.adopt()
        self._recorded.clear()

        writers = others.writers(host.disk.gauge) if others else [assembly.writers]
        assembly.parts.disk_watch.start(AllWriters(writers, host.role.shard_of), self._nursery)
        if host.ksm_scanner:
            users = host.board[Figure.KSM_SANDBOXES]
            self._nursery.start_soon(host.ksm_scanner.tune, lambda: users.total() > 0)
        if others:
            await others.begin_work()
        else:
            assembly.start_shard_tasks()
        assembly.start_common_tasks()
        await remove_unused_local_layers(assembly)

    async def _recall_stacks(self) -> None:
        await self.node.on_each_shard(lambda shard: shard.drop_unused_stacks())

    def stop_when_broken(self, cleanups: contextlib.ExitStack) -> None:
        """Have the daemon stop with a failure once creates cannot work, so that it is restarted."""
        needed = [self._config.socket, self._assembly.containers.directory, id_ranges.LOCKS]
        essentials = Essentials([*needed, *self.foundation.cgroups.needed_paths()], cleanups)

        def report(loss: str) -> None:
            self.failure = loss
            log.error("the node can no longer create sandboxes", extra={"cause": loss})

        async def watch() -> None:
            report(await essentials.wait_for_a_loss())
            os.kill(os.getpid(), signal.SIGTERM)

        @cleanups.push
        def explain_a_crash(kind: object, error: BaseException | None, traceback: object) -> None:
            """Name the loss if another task has met it first, and has failed on that."""
            if error and (loss := essentials.loss()):
                report(loss)
                raise Unavailable(loss) from error

        self._nursery.start_soon(watch)

    async def stop(self, run_code: RunCode, docker_socket: DockerSocket) -> None:
        """End the node's sandboxes and helpers, or exit the process if sandboxes are to run on."""
        node, ends_all = self.node, self._config.stop_sandboxes_on_exit
        log.info("stopping", extra={"sandboxes": self._sandbox_count})
        if not (ends_all or await self._close_if_empty()):
            await self._exit_leaving_sandboxes()
        if ends_all or node.host.admission.draining:
            await run_code.stop()  # Otherwise it holds its callers for the next daemon.
        node.host.admission.closing = True
        try:
            await node.on_each_shard(lambda shard: shard.stop())
        except Unavailable:  # A shard cannot be started, so the next daemon has to see to its own.
            await self._exit_leaving_sandboxes()
        await docker_socket.stop()
        if self.others:
            await self.others.leave()
        await self._assembly.parts.network_keeper.close()
        await node.host.images.layers.close()

    @property
    def _sandbox_count(self) -> int:
        return int(self.node.host.board[Figure.SANDBOXES].total())

    async def _close_if_empty(self) -> bool:
        """Have the shards hold new work, and return True, unless any may have a sandbox."""
        with trio.move_on_after(_SHARDS_ANSWER_S), contextlib.suppress(Unavailable):
            if not any(await self.node.on_each_shard(lambda shard: shard.has_sandboxes())):
                return all(await self.node.on_each_shard(lambda shard: shard.close_if_empty()))
        return False

    async def _exit_leaving_sandboxes(self) -> NoReturn:
        """Exit at once, and leave the sandboxes running for the next daemon.

        Unwinding would end the calls in flight. So it goes as in a crash, which loses nothing.
        """
        if not self.failure:  # Otherwise the socket may be another daemon's by now.
            self._config.socket.unlink(missing_ok=True)
        if self.others:
            with trio.move_on_after(_SHARDS_ANSWER_S):
                await self.others.exit_at_once()
        self.node.sandboxes.records.catch_up()
        kill_job_workers()
        log.info("stopped", extra={"sandboxes_left_running": self._sandbox_count})
        os._exit(1 if self.failure else 0)


async def _stop_with_owner(pidfd: int) -> None:
    """Stop an embedded daemon when the process that started it exits."""
    await trio.lowlevel.wait_readable(pidfd)
    os.kill(os.getpid(), signal.SIGTERM)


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
        run_code = RunCode(config, state.run_code, state.layers)
        stack.callback(run_code.close)
        await run_code.listen()
        member = None
        if config.cluster:
            member = stack.enter_context(contextlib.closing(ClusterMember(config.cluster)))
        if config.metrics_address:
            from dsec.dsecd import metrics_server

            metrics_server.listen(config)

        async with trio.open_nursery() as nursery:
            daemon = _Daemon(config, state, nursery, stack, is_tied=owner_pidfd is not None)
            await daemon.start()
            node, others, descriptors = daemon.node, daemon.others, daemon.foundation.descriptors
            nursery.start_soon(run_code.report_missing_images, node.host.images.layers.catalog)
            await nursery.start(run_code.start, node.host.cgroups.take_helper)

            inbox_of = others.inbox_of if others else None
            clients = Clients(node, config.group, descriptors.connections, inbox_of)
            nursery.start_soon(clients.accept, listener)
            take_helper = node.host.cgroups.take_helper
            docker_socket = DockerSocket(config, state.docker_api, state.layers, take_helper)
            await nursery.start(docker_socket.run)
            if config.metrics_address:
                metrics_server.publish(node)
            if member:
                await member.start(node, state, others.inboxes if others else (), stack)
            if owner_pidfd is not None:
                nursery.start_soon(_stop_with_owner, owner_pidfd)
            else:  # Nothing would restart an embedded daemon, and its sandboxes would end with it.
                daemon.stop_when_broken(stack)
            facts = {
                "socket": config.socket,
                "node": node.host.node_id,
                "shards": len(node.shards),
                "max_sandboxes": descriptors.sandboxes,
                "max_connections": descriptors.connections,
            }
            log.info("ready", extra=facts)
            on_ready()

            await anext(signals)
            await daemon.stop(run_code, docker_socket)
            nursery.cancel_scope.cancel()
    log.info("stopped")
    if daemon.failure:
        raise Unavailable(daemon.failure)
