"""What only VMs have: saving to the store, a console, and a screen with its keys."""

import contextlib
import dataclasses
import functools
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import trio

from dsec.dsecd import checks
from dsec.dsecd.api import lifecycle, ops, snapshots
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.call import Call
from dsec.dsecd.node import Node
from dsec.dsecd.sandbox import Sandbox, Setup
from dsec.isolation.vm import desk, qemu
from dsec.isolation.vm.machine import Machine
from dsec.isolation.vm.qemu import Shape
from dsec.isolation.vm.seed import Seed
from dsec.lazyfs.names import canonical_name, is_digest
from dsec.lazyfs.stacks import layers_of
from dsec.lazyfs.store.catalog import Image, image_digest
from libdsec import wire
from libdsec.errors import InvalidArgument, Unavailable, Unsupported
from libdsec.results import SandboxInfo, from_wire

T = TypeVar("T")

SAVED_FORMAT = 1
_RECORD = "sandbox.json"  # in the layer, since it has secrets and a name's record is widely read
_MAX_TYPED, _MAX_KEYS = 4096, 8


def _machine(sandbox: Sandbox) -> Machine:
    if not sandbox.machine:
        raise Unsupported("only a VM has that, and this is a container")
    return sandbox.machine


@operation("save", "id", "name")
async def save(node: Node, call: Call, arguments: Arguments) -> object:
    if is_digest(name := canonical_name(checks.text("name", arguments.get("name")))):
        raise InvalidArgument(f"{name} is a digest, which cannot be given as a name")
    with node.running(arguments.get("id")) as sandbox:
        machine, images = _machine(sandbox), snapshots.images_of(sandbox)
        kernel = (sandbox.setup.machine or {}).get("kernel")
        images += [from_wire(Image, kernel)] if kernel else []
        parts = {"info": sandbox.info, "setup": sandbox.setup, "shape": machine.shape}
        record = {key: vars(each) for key, each in parts.items()}
        flags = [*qemu.cpu_flags()] if machine.shape.uses_kvm else []
        image = Image(
            name=name,
            digest="",
            layers=[*layers_of(images)],
            config={},
            size_bytes=sum(each.size_bytes for each in images),
            created_at=time.time(),
            source=f"vm:{sandbox.info.id}",
            saved_vm={"format": SAVED_FORMAT, "cpu_flags": flags},
        )
        copying = node.vms.seeds.copy_of(machine, call.request_id.hex(), with_memory=True)
        async with copying as seed:
            (seed.folder / _RECORD).write_text(json.dumps(record))
            kept_free = node.disk.kept_free
            return vars(
                await node.snapshots.publish_folder(seed.folder, image, kept_free, call.report)
            )


class _Restoring(snapshots.Inheritance):
    def __init__(self, record: dict[str, Any], layer: Image, folder: str, call: Call) -> None:
        seed = Seed(Path(folder), Shape(**record["shape"]), has_processes=True, is_paged=True)
        info, setup = from_wire(SandboxInfo, record["info"]), from_wire(Setup, record["setup"])
        super().__init__(info, setup, [], call, seed)
        self.vm = self.vm and self.vm._replace(saved=layer)
        self.origin = {"restored": layer.name}

    def settle(
        self, sandbox_id: str, images: Sequence[Image], numa_node: int | None
    ) -> tuple[SandboxInfo, Setup]:
        info, setup = super().settle(sandbox_id, images, numa_node)
        return dataclasses.replace(info, key=None), setup


@operation("restore", "name", "timeout")
async def restore(node: Node, call: Call, arguments: Arguments) -> object:
    deadline = lifecycle.deadline_of(arguments)
    name = canonical_name(checks.text("name", arguments.get("name")))
    [saved] = await node.layers.catalog.get_all([name])
    if not saved.saved_vm:
        raise InvalidArgument(f"{name} is not a saved VM")
    if saved.saved_vm["format"] > SAVED_FORMAT:
        raise Unsupported(f"{name} was saved by a newer release; upgrade DSec")
    if missing := " ".join(sorted({*saved.saved_vm["cpu_flags"]} - qemu.cpu_flags())):
        raise Unsupported(f"{name} needs a processor that has {missing}")
    top = saved.layers[-1:]
    layer = dataclasses.replace(saved, layers=top, digest=image_digest(top, {}), saved_vm=None)
    with contextlib.ExitStack() as stack:
        mounted = await node.layers.stacks.acquire([layer], call.report)
        stack.callback(node.layers.stacks.release, mounted, has_run=False)
        try:
            text = await trio.to_thread.run_sync(Path(mounted.folders[0], _RECORD).read_bytes)
        except OSError as error:
            raise Unavailable(f"cannot read {name}: {error.strerror}") from None
        recipe = _Restoring(json.loads(text), layer, mounted.folders[0], call)
        sandbox = await lifecycle.make(node, call.request_id, recipe, deadline, call.report)
    call.undo = functools.partial(node.stop, sandbox.info.id)
    return sandbox.info.id


@operation("screenshot", "id")
async def screenshot(node: Node, call: Call, arguments: Arguments) -> None:
    with await ops.awake(node, call, arguments) as sandbox:
        await call.write(wire.STDOUT, await desk.screenshot(_machine(sandbox)))


@operation("read_console", "id")
async def read_console(node: Node, call: Call, arguments: Arguments) -> None:
    with await ops.awake(node, call, arguments) as sandbox:
        await call.write(wire.STDOUT, await desk.read_console(_machine(sandbox)))


async def _give(
    node: Node,
    call: Call,
    arguments: Arguments,
    send: Callable[[Machine, T], Awaitable[None]],
    given: T,
) -> None:
    with (
        await ops.awake(node, call, arguments) as sandbox,
        (machine := _machine(sandbox)).at_most_once(call.request_id) as is_due,
    ):
        if is_due:
            await send(machine, given)


@operation("write_console", "id", "data")
async def write_console(node: Node, call: Call, arguments: Arguments) -> None:
    if len(data := checks.data("data", arguments.get("data"))) > _MAX_TYPED:
        raise InvalidArgument(f"the console takes {_MAX_TYPED} bytes at a time")
    await _give(node, call, arguments, desk.write_console, data)


@operation("keyboard", "id", "text", "keys")
async def keyboard(node: Node, call: Call, arguments: Arguments) -> None:
    text = checks.text("text", arguments.get("text", ""), _MAX_TYPED)
    keys = checks.items("keys", arguments.get("keys", []), _MAX_KEYS)
    chord = desk.chord(checks.text("a key", each, 32) for each in keys) if keys else ()
    await _give(node, call, arguments, desk.send_input, [*desk.typing(text), *chord])


@operation("pointer", "id", "x", "y", "button", "action")
async def pointer(node: Node, call: Call, arguments: Arguments) -> None:
    x, y = (checks.number(name, arguments.get(name), 0, 1) for name in "xy")
    button = checks.choice("button", arguments.get("button"), desk.BUTTONS)
    states = desk.ACTIONS[checks.choice("action", arguments.get("action"), desk.ACTIONS)]
    await _give(node, call, arguments, desk.send_input, [*desk.pointing(x, y, button, states)])
