"""The handlers that save a VM to the store with its memory, and start one from there."""

from dsec.dsecd.api import lifecycle, snapshots
from dsec.dsecd.backends.vm import saved
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.lifecycle import copies
from dsec.lazyfs.names import canonical_name
from libdsec.errors import Unauthorized
from libdsec.protocol import operations, requests
from libdsec.results import Snapshot


@handles(operations.SAVE)
async def save(context: Context, request: requests.Save) -> Snapshot:
    node = context.node
    name = snapshots.new_name(request.name)
    with context.running(request.id) as sandbox:
        return await saved.save(
            node.host,
            node.manager.backend_of(sandbox),
            sandbox,
            context.call,
            name=name,
            project=sandbox.info.project,
            with_log=False,
        )


@handles(operations.RESTORE)
async def restore(context: Context, request: requests.Restore) -> str:
    node, call = context.node, context.call
    deadline = lifecycle.deadline_after(request.timeout)
    name = canonical_name(request.name)
    [image] = await node.host.images.layers.catalog.get_all([name], call.caller.project)
    if image.saved_vm and image.project != call.caller.project:
        raise Unauthorized(f"{name} is a VM of the project {image.project}")
    async with saved.opened(node.host, image, call) as vm:
        spec = copies.for_restore(vm, call, node.sandboxes.id_for(call.request_id))
        await node.manager.create(spec, deadline, call.report)
    call.undo = node.manager.undo_creates(spec.id)
    return spec.id
