"""The run arguments under which a sandbox stands in for a framework's Docker container."""

from collections.abc import Mapping
from typing import Any, Literal

from libdsec.args import DSecContainerRunArgs, DSecMicroVMRunArgs, NetworkRules
from libdsec.errors import InvalidArgument

Backend = Literal["container", "microvm"]
OPEN_NETWORK: NetworkRules = {"*": True}

_KINDS = {"container": DSecContainerRunArgs, "microvm": DSecMicroVMRunArgs}
# Docker sets no memory limit, so a sandbox gets as much as its node can deliver. These bounds keep
# a large node's headroom small, and let a memory bomb end soon. A guest's is lower, because its
# kernel takes a sixtieth of its memory even while it is idle.
_MEMORY_UP_TO_MB = {"container": 64 << 10, "microvm": 16 << 10}


def run_args(
    backend: str, image: str, *settings: Mapping[str, Any]
) -> DSecContainerRunArgs | DSecMicroVMRunArgs:
    """Later settings win, and `env` and `labels` add up."""
    if backend not in _KINDS:
        raise InvalidArgument(f'backend must be "container" or "microvm", not {backend!r}')
    # A long wait for a model must not cost the agent its sandbox.
    fields: dict[str, Any] = {"container_image": image, "on_idle": "pause"}
    for name, value in (pair for each in settings for pair in each.items()):
        if name not in _KINDS[backend].__dataclass_fields__:  # type: ignore[attr-defined]
            raise InvalidArgument(f"{name!r} is not a run argument")
        adds_up = name in ("env", "labels") and isinstance(value, Mapping)
        fields[name] = {**fields.get(name, {}), **value} if adds_up else value
    if fields.get("memory_limit_mb") is None:
        fields.setdefault("memory_up_to_mb", _MEMORY_UP_TO_MB[backend])
    made: DSecContainerRunArgs | DSecMicroVMRunArgs = _KINDS[backend](**fields)
    return made
