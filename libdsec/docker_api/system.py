"""The handlers that describe the engine."""

from collections import Counter
from typing import Any

from libdsec.client import DSecClient
from libdsec.docker_api.containers import Containers
from libdsec.docker_api.descriptions import state_of
from libdsec.docker_api.exchange import API_VERSION, Exchange
from libdsec.docker_api.images import Images

ENGINE_VERSION = "26.1.0"
"""The release of Docker that has this version of the API. Some clients compare it with theirs."""
_OLDEST_API_VERSION = "1.24"
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


async def ping(exchange: Exchange) -> None:
    # The builder's version makes Docker's client send its builds here, and not to BuildKit.
    headers = [("Builder-Version", "1"), ("Content-Type", "text/plain; charset=utf-8")]
    await exchange.reply(200, b"OK", headers)


class System:
    """Answers `version` and `info`."""

    def __init__(self, client: DSecClient, containers: Containers, images: Images) -> None:
        self._client = client
        self._containers = containers
        self._images = images
        self._release = ""

    async def version(self, exchange: Exchange) -> None:
        self._release = self._release or (await self._client.node_info()).version
        details = {
            "ApiVersion": API_VERSION,
            "MinAPIVersion": _OLDEST_API_VERSION,
            "Os": "linux",
            "Arch": await self._images.architecture(),
        }
        description: dict[str, Any] = {
            "Platform": {"Name": f"DSec {self._release}"},
            "Components": [{"Name": "Engine", "Version": ENGINE_VERSION, "Details": details}],
            "Version": ENGINE_VERSION,
        }
        await exchange.reply(200, description | details)

    async def info(self, exchange: Exchange) -> None:
        node = await self._client.node_info()
        states = Counter(map(state_of, await self._containers.all()))
        architecture = await self._images.architecture()
        description = {
            "ID": node.node_id,
            "Name": "dsec",
            "ServerVersion": ENGINE_VERSION,
            "OperatingSystem": f"DSec {node.version}",
            "OSType": "linux",
            "Architecture": _MACHINES.get(architecture, architecture),
            "Driver": "dsec",
            "LoggingDriver": "json-file",
            "CgroupVersion": str(node.cgroup_version),
            "MemTotal": (await self._client.node_load()).memory_bytes,
            "Containers": states.total(),
            "ContainersRunning": states["running"],
            "ContainersPaused": states["paused"],
            "ContainersStopped": states.total() - states["running"] - states["paused"],
            "Images": len(await self._images.all()),
            "ExperimentalBuild": False,
            "MemoryLimit": True,
            "SwapLimit": True,
            "CpuCfsPeriod": True,
            "CpuCfsQuota": True,
            "PidsLimit": True,
            "IndexServerAddress": "",
            "SecurityOptions": ["name=seccomp,profile=builtin", "name=userns"],
            "Swarm": {"LocalNodeState": "inactive"},
        }
        await exchange.reply(200, description)
