"""Finds the kernel that microVMs boot by default. An embedded daemon prepares it at first use."""

import subprocess
import sys

import trio

from dsec.dsecd.backends.base import Facilities
from dsec.dsecd.common.oom_score import without_oom_protection
from dsec.dsecd.common.single_flight import Report, SingleFlight
from dsec.dsecd.config.node_config import Config
from dsec.lazyfs.store.catalog import Image
from libdsec.errors import Unavailable, Unsupported
from libdsec.results import Progress


class DefaultKernel:
    """The layer that the setting `vm_kernel` names."""

    def __init__(self, node: Facilities) -> None:
        self._node = node
        self._name = node.config.vm_kernel
        self._may_prepare = node.is_embedded and self._name == Config.vm_kernel
        self._preparing = SingleFlight[str, None](node.nursery)

    async def find(self, deadline: float, report: Report) -> Image:
        catalog = self._node.host.images.layers.catalog
        kernel = await catalog.find(self._name)
        if not kernel and self._may_prepare:
            with trio.move_on_at(deadline) as waiting:
                await self._preparing.join(self._name, self._prepare, report)
            if waiting.cancelled_caught:
                raise Unavailable("the timeout passed while the guest kernel was being prepared")
            kernel = await catalog.find(self._name)
        if not kernel or len(kernel.layers) != 1:
            raise Unsupported(f"there is no guest kernel {self._name}; run `dsecctl vm prepare`")
        return kernel

    async def _prepare(self, report: Report) -> None:
        report(Progress("preparing the guest kernel"))
        command = [sys.executable, "-Pm", "dsec.tools.dsecctl"]
        command += [f"--address=unix://{self._node.config.socket}", "vm", "prepare"]
        done = await trio.run_process(
            without_oom_protection(command),
            stdout=subprocess.DEVNULL,
            capture_stderr=True,
            check=False,
        )
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip()[-1000:]
            raise Unsupported(
                "cannot prepare a guest kernel; `dsecctl vm prepare --kernel FILE` takes one of "
                f"your own. {cause}"
            )
