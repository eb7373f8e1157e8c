"""Starts one empty container, so that a host on which none can ever start is refused at once."""

import contextlib
import errno
import logging
import stat
from pathlib import Path

from dsec.dsecd import _native
from dsec.isolation.backend import Limits, Spec
from dsec.isolation.cgroups import CLASSES
from dsec.isolation.container import ContainerRuntime
from dsec.lazyfs.building.erofs import Inode
from dsec.lazyfs.erofs_mount import mount_tree
from libdsec.errors import DSecError, Unsupported

log = logging.getLogger("dsec.node")

EROFS_REMEDY = (
    "run `modprobe -a erofs loop`; on Ubuntu's cloud kernels, first install "
    "`linux-modules-extra-$(uname -r)`; with pages of over 4 KiB, use Linux 6.4 or later"
)
_LASTING_ERRORS = (errno.ENODEV, errno.EINVAL, errno.ENOENT, errno.EPERM, errno.EACCES)
_LIMITS = Limits(memory_bytes=64 << 20, cpu_cores=1, pids=16, shm_bytes=1 << 20, disk_bytes=None)


def _mount_empty_layer(layer: Path) -> None:
    try:
        mount_tree(Inode(stat.S_IFDIR | 0o755, entries={}), layer)
    except OSError as error:
        if error.errno in _LASTING_ERRORS:
            raise Unsupported(
                f"this kernel cannot mount a layer ({error}): {EROFS_REMEDY}"
            ) from None
        raise


async def try_a_container(containers: ContainerRuntime, scratch: Path) -> None:
    """Raise Unsupported, with the remedy, if the host lacks what every container needs.

    A failure that may pass, as on a full disk, is no reason to refuse the host.
    """
    name = containers.role.new_name("trial")
    layer = scratch / name / "layer"
    spec = Spec(
        id=name,
        layers=(str(layer),),
        limits=_LIMITS,
        qos=CLASSES[0],
        hostname="trial",
        user="0",
        workdir="/",
    )
    try:
        with contextlib.ExitStack() as stack:
            layer.mkdir(parents=True)
            stack.callback(_native.remove_tree, layer.parent)
            _mount_empty_layer(layer)
            stack.callback(_native.unmount, layer)
            container = await containers.create(spec, lambda new: None)
            await container.destroy()
    except Unsupported:
        raise
    except (OSError, DSecError) as error:
        log.warning("a trial container did not start", extra={"cause": str(error)})
