"""A full VM's screen, keyboard and pointer, and any VM's serial console."""

import os
import string
from collections.abc import Iterable, Iterator

import trio

from dsec.isolation.vm.machine import Machine
from dsec.isolation.vm.monitor import QemuError
from dsec.isolation.vm.process import CONSOLE_BYTES, CONSOLE_STREAM, stream_size
from libdsec.errors import InvalidArgument, Unsupported

BUTTONS = ("left", "middle", "right", "wheel-up", "wheel-down")
ACTIONS = {"move": (), "press": (True,), "release": (False,), "click": (True, False)}
"""For each action of the pointer, the states that its button goes through. True is down."""
_MAX_SCREEN_BYTES = 64 << 20
_BATCH_INTERVAL_S = 0.01  # The emulated keyboard's queue is short.
_MAX_COORDINATE = 0x7FFF

# These map the characters of a US keyboard, and the SDK's names for keys, to QEMU's names.
_PLAIN = "`-=[]\\;',./"
_SHIFTED = '~_+{}|:"<>?'
_NAMES = "grave_accent minus equal bracket_left bracket_right backslash semicolon apostrophe"
_KEYS = dict(zip(_PLAIN, [*_NAMES.split(), "comma", "dot", "slash"], strict=True))
_KEYS |= {each: each for each in string.ascii_lowercase + string.digits}
_KEYS |= {" ": "spc", "\n": "ret", "\t": "tab"}
_UNSHIFTED = dict(zip(_SHIFTED + ")!@#$%^&*(", _PLAIN + string.digits, strict=True))
_UNSHIFTED |= {each.upper(): each for each in string.ascii_lowercase}
_ALIASES = {"enter": "ret", "space": "spc", "escape": "esc", "super": "meta_l", "control": "ctrl"}
_ALIASES |= {"pageup": "pgup", "pagedown": "pgdn"}

Event = dict[str, object]


def _key(name: str, is_down: bool) -> Event:
    return {"type": "key", "data": {"down": is_down, "key": {"type": "qcode", "data": name}}}


def chord(names: Iterable[str]) -> Iterator[list[Event]]:
    """Yield the batches of events that press some keys together, and then release them."""
    keys = [_KEYS.get(name) or _ALIASES.get(name, name) for name in map(str.lower, names)]
    yield [_key(name, True) for name in keys]
    yield [_key(name, False) for name in reversed(keys)]


def typing(text: str) -> Iterator[list[Event]]:
    """Yield the batches of events that type a text."""
    for letter in text:
        if letter not in _KEYS and letter not in _UNSHIFTED:
            raise InvalidArgument(f"a US keyboard has no key for {letter!r}")
        yield from chord([letter] if letter in _KEYS else ["shift", _UNSHIFTED[letter]])


def pointing(x: float, y: float, button: str, states: Iterable[bool]) -> Iterator[list[Event]]:
    """Yield the batches of events that move the pointer, and then press or release a button.

    `x` and `y` are shares of the screen's width and height, from 0 to 1.
    """
    position = {"x": round(x * _MAX_COORDINATE), "y": round(y * _MAX_COORDINATE)}
    yield [
        {"type": "abs", "data": {"axis": axis, "value": value}} for axis, value in position.items()
    ]
    for is_down in states:
        yield [{"type": "btn", "data": {"down": is_down, "button": button}}]


def _check_screen(machine: Machine) -> None:
    if machine.hardware.is_micro:
        raise Unsupported("a microVM has no screen, keyboard or pointer")


async def send_input(machine: Machine, batches: list[list[Event]]) -> None:
    _check_screen(machine)
    async with machine.guest.running() as runner:
        for events in batches:
            try:
                await runner.call("input-send-event", {"events": events})
            except QemuError as error:
                if "does not accept value" in str(error):
                    raise InvalidArgument(f"there is no such key: {error}") from None
                raise
            await trio.sleep(_BATCH_INTERVAL_S)


async def screenshot(machine: Machine) -> bytes:
    """Return the screen as a PNG image."""
    _check_screen(machine)
    with open(os.memfd_create("screen"), "rb") as file:
        async with machine.guest.running() as runner:
            assert runner.process
            monitor = await runner.process.monitor()
            with open(f"/proc/self/fd/{file.fileno()}", "wb") as writer:
                await monitor.call("add-fd", {"fdset-id": 1000}, writer.fileno())
            await monitor.call("screendump", {"filename": "/dev/fdset/1000", "format": "png"})
            await monitor.call("remove-fd", {"fdset-id": 1000})
        return file.read(_MAX_SCREEN_BYTES)


async def read_console(machine: Machine) -> bytes:
    """Return the end of what the serial console has shown since the current QEMU started."""
    async with machine.guest.running() as runner:
        assert runner.process
        async with await runner.process.join() as op:
            total = await stream_size(op, CONSOLE_STREAM)
            text = bytearray()
            at = max(0, total - CONSOLE_BYTES)
            while at < total:
                data = await op.read(CONSOLE_STREAM, at, total - at)
                if not data.content:
                    break
                text += data.content
                at = data.offset + len(data.content)
    return bytes(text)


async def write_console(machine: Machine, data: bytes) -> None:
    """Write to the serial console. This waits for as long as the guest does not read."""
    async with machine.guest.running() as runner:
        assert runner.process
        running = runner.process
    async with await running.join() as op:
        await op.write(0, [data], last=False)
