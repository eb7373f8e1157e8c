"""The handler that lists what a sandbox has changed since its image."""

import contextlib
import functools
import os
import posixpath

from dsec.dsecd.backends.changes import snapshot_subject
from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.lazyfs import differences
from libdsec.errors import Unavailable
from libdsec.protocol import operations, requests


@handles(operations.DIFF)
async def diff(context: Context, request: requests.Diff) -> None:
    """Compare a copy of the changes with the image, so that the sandbox goes on meanwhile."""
    node, call = context.node, context.call
    layers = node.host.images.layers
    found = context.find(request.id)
    info = context.info(request.id)
    async with contextlib.AsyncExitStack() as held:
        if isinstance(found, Sandbox) and info.state != "ended":
            taking = snapshot_subject(node.host, node.manager.backend_of(found), found, call.report)
            subject = await held.enter_async_context(taking)
            stack = subject.stack
            names = await node.host.images.snapshots.copy_for_forks(subject, held)
        else:
            await node.manager.wait_until_finished(info.id)
            setup = held.enter_context(node.manager.kept_disks.opened(info))
            stack = await layers.stacks.acquire(setup.found_images(), call.report)
            held.callback(layers.stacks.release, stack, has_run=False)
            names = [*setup.local_layers]
        changes = [await layers.local.mount(name) for name in names]
        paths = [posixpath.join(info.workdir, os.fsdecode(each)) for each in request.paths]
        find = functools.partial(differences.find, with_content=request.with_content)
        try:
            rows = await run_blocking(find, stack.directories, changes, paths or ["/"])
        except OSError as error:
            raise Unavailable(f"cannot compare the changes with the image: {error}") from None
    await call.write_rows(rows)
