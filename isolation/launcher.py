"""Keeps a launcher process running, and hands it plans. `_native/launcher/` is that program."""

import array
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Sequence

import trio

from dsec.dsecd._native import LAUNCHER, lib
from dsec.isolation import aether_frames as frames
from dsec.isolation import plan
from dsec.isolation.plan import Action
from libdsec.errors import Unsupported
from libdsec.wire import Buffer

log = logging.getLogger("dsec.launcher")


class LauncherDied(Exception):
    """A launcher was killed before it had carried out a plan, so another one can be tried."""


def action_failure(actions: list[Action], payload: Buffer) -> str:
    """Return the message for an ACTION_FAILED frame about this plan."""
    index, number = frames.parse_pair(payload)
    action = plan.describe(actions[index]) if index < len(actions) else "?"
    return f"the set-up step `{action}` failed: {os.strerror(number)}"


class Launcher:
    """One launcher process, which is started again if it dies.

    Each new process first runs `first_plan`, which comes with its channel and then `first_fds`.
    """

    def __init__(self, first_plan: list[Action], first_fds: Sequence[int]) -> None:
        self._first_plan = first_plan
        self._first_fds = first_fds
        self._send_lock = trio.Lock()
        self._start()

    async def submit(self, message: bytes, fds: Sequence[int]) -> None:
        """Send an encoded plan with its descriptors. The outcome is reported on the first."""
        try:
            self._send(message, fds)
        except (BlockingIOError, ConnectionError):
            async with self._send_lock:
                await self._send_when_able(message, fds)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._end()

    def _end(self) -> int:
        """Kill the process if it still runs, and return its exit code, or minus its signal."""
        self._socket.close()
        os.kill(self._pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    async def _send_when_able(self, message: bytes, fds: Sequence[int]) -> None:
        while True:
            try:
                return self._send(message, fds)
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._socket)
            except ConnectionError:
                log.warning("restarting the launcher", extra={"pid": self._pid})
                self.close()
                self._start()

    def _send(self, message: bytes, fds: Sequence[int]) -> None:
        if self._socket.fileno() < 0:
            raise BrokenPipeError
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))
        self._socket.sendmsg([message], [rights])

    def _start(self) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._pid = os.posix_spawn(
                LAUNCHER,
                [LAUNCHER.name],
                {},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                ],
                # Commands inherit from it, whatever state the daemon was started in.
                setsid=True,
                setsigmask=(),
                setsigdef=signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP},
            )
        self._socket = ours
        report, their_report = socket.socketpair()
        answer = []
        with report, contextlib.suppress(ConnectionError):  # It may have been killed at once.
            with their_report:
                self._send(plan.encode(self._first_plan), [their_report.fileno(), *self._first_fds])
            answer = frames.FrameReader().feed(report.recv(4096))
        ours.setblocking(False)
        if answer and answer[0][0] == lib.FRAME_LAUNCHED:
            return
        exit_code = self._end()
        if not answer and exit_code in (-signal.SIGKILL, -signal.SIGTERM):
            raise LauncherDied
        cause = action_failure(self._first_plan, answer[0][2]) if answer else "it exited"
        raise Unsupported(f"the launcher cannot start: {cause}. Try `dsecctl doctor`")
