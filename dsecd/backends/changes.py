"""Presents a sandbox to `lazyfs/snapshots`, which turns its changes into a layer."""

import contextlib
import functools
from collections.abc import AsyncIterator

from dsec.dsecd.backends.base import Backend
from dsec.dsecd.common.single_flight import Report
from dsec.dsecd.host.host import Host
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.lazyfs.snapshots.taking import SourceSandbox
from libdsec.errors import InvalidArgument, Unavailable


def check_can_be_copied(sandbox: Sandbox) -> None:
    """Raise the sandbox's ending error if it has ended, and InvalidArgument if it is a grader."""
    sandbox.aether.check()
    if sandbox.info.graded:
        raise InvalidArgument("a grader cannot be copied")


@contextlib.asynccontextmanager
async def snapshot_subject(
    host: Host, backend: Backend, sandbox: Sandbox, report: Report
) -> AsyncIterator[SourceSandbox]:
    """Keep a sandbox in use, and its layers mounted, while its changes are taken."""
    check_can_be_copied(sandbox)
    backend.check_has_layers()
    layers = host.images.layers
    images = sandbox.setup.found_images()
    with sandbox, layers.local.held(sandbox.setup.local_layers):
        stack = await layers.stacks.acquire(images, report)
        try:
            yield SourceSandbox(
                id=sandbox.info.id,
                project=sandbox.info.project,
                images=images,
                stack=stack,
                local=sandbox.setup.local_layers,
                freeze=functools.partial(backend.changes, sandbox, stack),
                kept_free=host.disk.kept_free,
                variables=sandbox.setup.environment,
                has_ended=sandbox.gone.is_set,
            )
        except OSError as error:
            raise Unavailable(f"cannot take the changes: {error}") from None
        finally:
            layers.stacks.release(stack, has_run=False)
