"""The handlers for what only VMs have: a console, and a screen with its keyboard and pointer."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from dsec.dsecd.backends.vm.backend import machine_of
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.isolation.vm import console
from dsec.isolation.vm.machine import Machine
from libdsec import wire
from libdsec.protocol import operations, requests

T = TypeVar("T")


@handles(operations.SCREENSHOT)
async def screenshot(context: Context, request: requests.OnSandbox) -> None:
    with await context.awake(request.id) as sandbox:
        await context.call.write(wire.STDOUT, await console.screenshot(machine_of(sandbox)))


@handles(operations.READ_CONSOLE)
async def read_console(context: Context, request: requests.OnSandbox) -> None:
    with await context.awake(request.id) as sandbox:
        await context.call.write(wire.STDOUT, await console.read_console(machine_of(sandbox)))


async def _send_once(
    context: Context,
    request: requests.OnSandbox,
    send: Callable[[Machine, T], Awaitable[None]],
    given: T,
) -> None:
    """Send input to a VM, unless an earlier try of the same request may have sent it."""
    with await context.awake(request.id) as sandbox:
        machine = machine_of(sandbox)
        with machine.at_most_once(context.call.request_id) as is_due:
            if is_due:
                await send(machine, given)


@handles(operations.WRITE_CONSOLE)
async def write_console(context: Context, request: requests.WriteConsole) -> None:
    await _send_once(context, request, console.write_console, request.data)


@handles(operations.KEYBOARD)
async def keyboard(context: Context, request: requests.Keyboard) -> None:
    events = list(console.typing(request.text))
    if request.keys:
        events += console.chord(request.keys)
    await _send_once(context, request, console.send_input, events)


@handles(operations.POINTER)
async def pointer(context: Context, request: requests.Pointer) -> None:
    states = console.ACTIONS[request.action]
    events = list(console.pointing(request.x, request.y, request.button, states))
    await _send_once(context, request, console.send_input, events)
