"""The handle on a process that runs on while the caller does other things."""

import signal as signals
from typing import Self

from libdsec import wire
from libdsec._commands import ask_for_result
from libdsec._inputs import Content
from libdsec._target import Target
from libdsec.protocol import operations
from libdsec.results import Result
from libdsec.streams import OnGap, OutputStream

Signal = int | str
"""A member of `signal.Signals`, a name such as "TERM", or Linux's number."""


class Process:
    """A process that `spawn` started. It outlives its client. Leaving `async with` closes it."""

    def __init__(
        self, target: Target, pid: int, offsets: tuple[int, int] = (0, 0), on_gap: OnGap = "raise"
    ) -> None:
        self._target = target
        self.id = target.id
        self.pid = pid
        """Its process id, as seen in the sandbox."""
        self.stdout = OutputStream(target, wire.STDOUT, offsets[0], on_gap)
        self.stderr = OutputStream(target, wire.STDERR, offsets[1], on_gap)

    def __repr__(self) -> str:
        return f"<Process {self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self._target.outlasts(*exception):
            await self.close()

    async def write(self, data: Content) -> None:
        """Write to its input until all is taken. A closed input raises BrokenPipeError."""
        await self._target.write(data)

    async def close_stdin(self) -> None:
        """End its input. On a terminal, this types Ctrl-D."""
        await self._target.call(operations.WRITE, close=True)

    async def wait(self, timeout: float | None = None) -> Result:
        """Return its result, with the retained output. A TimeoutError leaves it running."""
        target = self._target
        result = await ask_for_result(
            target.requester, operations.WAIT, target.arguments(timeout=timeout)
        )
        if result is None:
            raise TimeoutError(f"the process was still running after {timeout} s")
        return result

    async def send_signal(self, signal: Signal, *, group: bool = False) -> None:
        """Signal the process, or its process group. This does nothing once it has ended."""
        name = signal.name if isinstance(signal, signals.Signals) else signal
        await self._target.call(operations.SIGNAL, signal=name, group=group)

    async def kill(self, signal: Signal = "KILL") -> None:
        """Kill it and its whole tree, if it still runs. Other signals go to its group."""
        await self.send_signal(signal, group=True)

    async def resize(self, rows: int, columns: int) -> None:
        await self._target.call(operations.RESIZE, size=(rows, columns))

    async def hang_up(self) -> None:
        """Close its terminal, which sends SIGHUP. Its result need not be waited for."""
        await self._target.call(operations.HANG_UP)

    async def close(self) -> None:
        """Kill it if it still runs, and have the sandbox forget its output and result."""
        await self._target.close()
