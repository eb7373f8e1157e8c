"""The handle on a session, which is a lasting shell."""

from typing import Self, Unpack

from libdsec import _commands
from libdsec._commands import ProgramOptions, SessionCommandOptions
from libdsec._inputs import to_bytes
from libdsec._target import Target
from libdsec.errors import InvalidArgument
from libdsec.protocol import operations
from libdsec.results import Result


class Session:
    """A shell that keeps its directory, variables and functions. Leaving `async with` closes it."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.id = target.id

    def __repr__(self) -> str:
        return f"<Session {self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self._target.outlasts(*exception):
            await self.close()

    async def run_shell(
        self, command: str | bytes, **options: Unpack[SessionCommandOptions]
    ) -> Result:
        """Run shell text in the session. Commands run one at a time, in order.

        A timeout or a cancellation ends the command, and keeps the session.
        """
        if misplaced := ProgramOptions.__optional_keys__ & options.keys():
            raise InvalidArgument(
                f"{min(misplaced)} belongs to the whole session: pass it to session(), "
                "or use cd, export or su"
            )
        arguments = {
            "id": self._target.sandbox_id,
            "session": self.id,
            "script": to_bytes("command", command),
        }
        requester = self._target.requester
        return await _commands.run(
            requester, operations.RUN_IN_SESSION, arguments, options, SessionCommandOptions
        )

    async def interrupt(self) -> None:
        """End the running command, if any, as Ctrl-C would. What ignores that is killed."""
        arguments = {"id": self._target.sandbox_id, "session": self.id}
        await self._target.requester.call(operations.INTERRUPT, arguments)

    async def close(self) -> None:
        """End the session, and wait until the shell and all that it started are gone."""
        await self._target.close()
