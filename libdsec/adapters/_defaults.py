"""The run arguments under which a sandbox stands in for a framework's Docker container."""

from collections.abc import Mapping
from typing import Any, Literal

from libdsec.args import DSecContainerRunArgs, DSecMicroVMRunArgs, NetworkRules
from libdsec.errors import InvalidArgument

Backend = Literal["container", "microvm"]
OPEN_NETWORK: NetworkRules = {"*": True}

_ARGS_CLASSES = {"container": DSecContainerRunArgs, "microvm": DSecMicroVMRunArgs}
# Docker sets no memory limit, so a sandbox gets as much as its node can deliver. These bounds keep
# a large node's headroom small, and let a memory bomb end soon. A guest's is lower, because its
# kernel takes a sixtieth of its memory even while it is idle.
_MEMORY_UP_TO_MB = {"container": 64 << 10, "microvm": 16 << 10}


def run_args(
    backend: str, image: str, *settings: Mapping[str, Any]
) -> DSecContainerRunArgs | DSecMicroVMRunArgs:
    """Build the run arguments for an image from several maps of settings.

    A later map overrides an earlier one, except that `env` and `labels` are merged.
    """
    if backend not in _ARGS_CLASSES:
        raise InvalidArgument(f'backend must be "container" or "microvm", not {backend!r}')
    # A long wait for a model must not cost the agent its sandbox.
    fields: dict[str, Any] = {"container_image": image, "on_idle": "pause"}
    known = _ARGS_CLASSES[backend].__dataclass_fields__  # type: ignore[attr-defined]
    for each in settings:
        for name, value in each.items():
            if name not in known:
                raise InvalidArgument(f"{name!r} is not a run argument")
            if name in ("env", "labels") and isinstance(value, Mapping):
                fields[name] = {**fields.get(name, {}), **value}
            else:
                fields[name] = value
    if fields.get("memory_limit_mb") is None:
        fields.setdefault("memory_up_to_mb", _MEMORY_UP_TO_MB[backend])
    made: DSecContainerRunArgs | DSecMicroVMRunArgs = _ARGS_CLASSES[backend](**fields)
    return made
