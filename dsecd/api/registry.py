"""The table of operations."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from dsec.dsecd.call import Call
from dsec.dsecd.node import Node

Arguments = dict[str, Any]
Handler = Callable[[Node, Call, Arguments], Awaitable[object]]


class Operation(NamedTuple):
    handler: Handler
    fields: frozenset[str]
    is_step: bool


OPERATIONS: dict[str, Operation] = {}


def operation(name: str, *fields: str, logged: bool = True) -> Callable[[Handler], Handler]:
    """Registers a handler, with the names of all the arguments that it understands.

    One that takes a sandbox's `id` is a step in its trajectory, unless it is not `logged`.
    """

    def register(handler: Handler) -> Handler:
        OPERATIONS[name] = Operation(handler, frozenset(fields), logged and "id" in fields)
        return handler

    return register
