"""What a handler is given beside its request."""

from collections.abc import Awaitable, Callable
from typing import Any

from dsec.dsecd.core.call import Call
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.sandbox import Sandbox, ended_error
from libdsec.results import SandboxInfo


class Context:
    """The node and the call that a request is served on.

    It also finds the request's sandbox. The access checks, the log, the fault checks and the
    handler all need that, and only the first of them has to search the registry.
    """

    __slots__ = ("_prefix", "_sandbox", "call", "node")

    def __init__(self, node: Node, call: Call) -> None:
        self.node = node
        self.call = call
        self._prefix: object = None
        self._sandbox: Sandbox | None = None

    @property
    def listed_project(self) -> str | None:
        """The project that a listing is limited to, or None if the caller sees all."""
        return None if self.call.sees_all_projects else self.call.caller.project

    def find(self, prefix: object) -> Sandbox | SandboxInfo:
        """Return the sandbox that an id or a prefix names, or its record if it has gone."""
        sandbox = self._sandbox
        if sandbox and prefix == self._prefix and sandbox.info.state != "ended":
            return sandbox
        found = self.node.sandboxes.find(prefix)
        if isinstance(found, Sandbox):
            self._prefix = prefix
            self._sandbox = found
        return found

    def info(self, prefix: object) -> SandboxInfo:
        """Return what is known of a sandbox, whether or not it has ended."""
        found = self.find(prefix)
        return found.info if isinstance(found, Sandbox) else found

    def running(self, prefix: str) -> Sandbox:
        """Return a sandbox that is on the node. For one that has gone, raise its ending error."""
        found = self.find(prefix)
        if isinstance(found, SandboxInfo):
            raise ended_error(found)
        return found

    async def awake(self, prefix: str) -> Sandbox:
        """Return a sandbox to work in. A paused one is first resumed, if the call may do that."""
        self.call.needs_sandbox_awake = True
        sandbox = self.running(prefix)
        if self.call.resumes_sandbox:
            await self.node.manager.wake(sandbox)
        return sandbox


Arguments = dict[str, Any]
"""A request's arguments as they came. The log and the fingerprints use this form."""
WireHandler = Callable[[Context, Arguments], Awaitable[object]]
"""A handler that takes its arguments, and gives its reply, in their form on the wire."""
