"""What only VMs have: a console, and a screen with its keys."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from dsec.dsecd.api import ops
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.backends.vm.backend import machine_of
from dsec.dsecd.core.call import Call
from dsec.dsecd.node import Node
from dsec.isolation.vm import console
from dsec.isolation.vm.machine import Machine
from libdsec import checks, wire
from libdsec.errors import InvalidArgument

T = TypeVar("T")

_MAX_TYPED, _MAX_KEYS = 4096, 8


@operation("screenshot", "id")
async def screenshot(node: Node, call: Call, arguments: Arguments) -> None:
    with await ops.awake(node, call, arguments) as sandbox:
        await call.write(wire.STDOUT, await console.screenshot(machine_of(sandbox)))


@operation("read_console", "id")
async def read_console(node: Node, call: Call, arguments: Arguments) -> None:
    with await ops.awake(node, call, arguments) as sandbox:
        await call.write(wire.STDOUT, await console.read_console(machine_of(sandbox)))


async def _give(
    node: Node,
    call: Call,
    arguments: Arguments,
    send: Callable[[Machine, T], Awaitable[None]],
    given: T,
) -> None:
    with (
        await ops.awake(node, call, arguments) as sandbox,
        (machine := machine_of(sandbox)).at_most_once(call.request_id) as is_due,
    ):
        if is_due:
            await send(machine, given)


@operation("write_console", "id", "data")
async def write_console(node: Node, call: Call, arguments: Arguments) -> None:
    if len(data := checks.data("data", arguments.get("data"))) > _MAX_TYPED:
        raise InvalidArgument(f"the console takes {_MAX_TYPED} bytes at a time")
    await _give(node, call, arguments, console.write_console, data)


@operation("keyboard", "id", "text", "keys")
async def keyboard(node: Node, call: Call, arguments: Arguments) -> None:
    text = checks.text("text", arguments.get("text", ""), _MAX_TYPED)
    keys = checks.items("keys", arguments.get("keys", []), _MAX_KEYS)
    chord = console.chord(checks.text("a key", each, 32) for each in keys) if keys else ()
    await _give(node, call, arguments, console.send_input, [*console.typing(text), *chord])


@operation("pointer", "id", "x", "y", "button", "action")
async def pointer(node: Node, call: Call, arguments: Arguments) -> None:
    x, y = (checks.number(name, arguments.get(name), 0, 1) for name in "xy")
    button = checks.choice("button", arguments.get("button"), console.BUTTONS)
    states = console.ACTIONS[checks.choice("action", arguments.get("action"), console.ACTIONS)]
    await _give(
        node, call, arguments, console.send_input, [*console.pointing(x, y, button, states)]
    )
