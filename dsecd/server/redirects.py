"""Sends a local client on to the process that serves its request, on a node with several shards."""

from dsec.dsecd.core.call import ClientCall, Failed
from dsec.dsecd.handling.context import Arguments
from dsec.dsecd.node import Node
from dsec.dsecd.server import dispatch
from libdsec.errors import InvalidArgument, again
from libdsec.protocol import operations, shards
from libdsec.protocol.entry import Destination

_ID_FIELDS = {Destination.SANDBOX: "id", Destination.ROLLOUT: "rollout"}


async def _shard_of_prefix(node: Node, prefix: str, *, is_rollout: bool) -> int | None:
    """Return the shard with the one id that starts so, or None if none does."""
    matches = await node.matches(prefix, None, is_rollout=is_rollout)
    if len(matches) > 1:
        kind = "rollouts" if is_rollout else "sandboxes"
        raise InvalidArgument(f"several {kind}' ids start with {prefix!r}; give more of it")
    return node.host.role.shard_of(matches[0][0]) if matches else None


async def serve(node: Node, call: ClientCall, name: str, arguments: Arguments) -> object:
    """Serve a request as `dispatch.serve` does, or fail with an error that names its shard.

    The supervisor asks the shards for an id's prefix, and the one that has it then serves it.
    """
    role = node.host.role
    shard = shards.shard_of_request(name, call.request_id, arguments, role.shard_count)
    if shard is None and (operation := operations.NODE_OPERATIONS.get(name)):
        field = _ID_FIELDS.get(operation.route)
        if field and isinstance(prefix := arguments.get(field), str):
            shard = role.shard
            if role.is_supervisor:
                shard = await _shard_of_prefix(node, prefix, is_rollout=field == "rollout")
    if shard != role.shard:
        raise Failed(again("another of the node's processes serves this") | {"shard": shard})
    return await dispatch.serve(node, call, name, arguments)
