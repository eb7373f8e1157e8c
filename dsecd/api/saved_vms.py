"""Saving a VM to the store with its memory, and starting one from there."""

from dsec.dsecd.api import lifecycle
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.backends.vm import saved
from dsec.dsecd.core.call import Call
from dsec.dsecd.lifecycle import copies
from dsec.dsecd.node import Node
from dsec.lazyfs.names import canonical_name, is_digest
from libdsec import checks
from libdsec.errors import InvalidArgument, Unauthorized


@operation("save", "id", "name", judged=True)
async def save(node: Node, call: Call, arguments: Arguments) -> object:
    if is_digest(name := canonical_name(checks.text("name", arguments.get("name")))):
        raise InvalidArgument(f"{name} is a digest, which cannot be given as a name")
    with node.sandboxes.running(arguments.get("id")) as sandbox:
        snapshot = await saved.save(
            node.host,
            node.manager.backend_of(sandbox),
            sandbox,
            call,
            name=name,
            project=sandbox.info.project,
            with_log=False,
        )
    return vars(snapshot)


@operation("restore", "name", "timeout")
async def restore(node: Node, call: Call, arguments: Arguments) -> object:
    deadline = lifecycle.deadline_of(arguments)
    name = canonical_name(checks.text("name", arguments.get("name")))
    [image] = await node.host.images.layers.catalog.get_all([name], call.caller.project)
    if image.saved_vm and image.project != call.caller.project:
        raise Unauthorized(f"{name} is a VM of the project {image.project}")
    async with saved.opened(node.host, image, call) as vm:
        spec = copies.for_restore(vm, call, node.sandboxes.id_for(call.request_id))
        await node.manager.create(spec, deadline, call.report)
    call.undo = node.manager.undo_creates(spec.id)
    return spec.id
