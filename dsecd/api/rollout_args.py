"""Checks the arguments of a rollout, which the SDK sends as the `args` of `start_rollout`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from dsec.dsecd.lifecycle import run_args
from dsec.dsecd.sandboxes import common_checks
from libdsec import checks
from libdsec.errors import InvalidArgument
from libdsec.protocol import fields, requests
from libdsec.protocol.decoding import EMPTY_IS_ABSENT, NIL_IS_ABSENT, Check, Request, decode

_MAX_FILES = 1024
_MAX_SANDBOXES = 1024


def _files(name: str, value: object) -> dict[bytes, bytes]:
    if not isinstance(value, dict) or len(value) > _MAX_FILES:
        raise InvalidArgument(f"{name} must map at most {_MAX_FILES} paths to their content")
    return {
        checks.word("path", path): checks.data("a file's content", content)
        for path, content in value.items()
    }


def _command(name: str, value: object) -> dict[str, object]:
    """Return a worker's command as the arguments of `spawn`, in which form it is stored."""
    arguments = {"script" if isinstance(value, bytes) else "argv": value}
    decode(requests.Command, arguments)
    return arguments


_RUN_ARGUMENTS = Check(fields.nested_map, label="args")


class RolloutArgs(Request):
    """The fields of `libdsec.DSecRolloutArgs`, checked one by one."""

    worker: Annotated[Mapping[str, object], _RUN_ARGUMENTS]
    command: Annotated[dict[str, object], _command]
    sandbox: Annotated[Mapping[str, object] | None, _RUN_ARGUMENTS, EMPTY_IS_ABSENT] = None
    files: Annotated[Mapping[bytes, bytes] | None, _files, EMPTY_IS_ABSENT] = None
    timeout: requests.Timeout = None
    images: requests.Unchecked = None
    max_sandboxes: Annotated[int, Check(checks.integer, 1, _MAX_SANDBOXES)] = 8
    job: Annotated[str | None, Check(checks.text, 256), NIL_IS_ABSENT] = None
    key: Annotated[str | None, lambda name, value: common_checks.key(value)] = None
    replay: requests.Flag = False

    def check_together(self) -> None:
        if self.replay and self.key is None:
            raise InvalidArgument("replay needs a key")


@dataclass(frozen=True)
class RolloutSpec:
    """A rollout's arguments, with what follows from them."""

    args: RolloutArgs
    worker: dict[str, Any]
    sandbox: dict[str, Any] | None
    """With `worker`, the run arguments of the two sandboxes that the rollout starts with."""
    images: list[str]
    """The images and layers that the worker may make sandboxes from."""
    network_rules: dict[str, Any]
    group: str | None
    origin: dict[str, Any]
    """The arguments that a replay has to repeat."""


def _in_job(name: str, given: Mapping[str, object], job: str | None) -> dict[str, Any]:
    """Check the run arguments of the worker or the sandbox, and give them the rollout's job."""
    info = run_args.to_spec(given).info
    if info.key or info.job not in (None, job):
        raise InvalidArgument(f"give key and job to the rollout, and not to its {name}")
    return {**given, "job": job}


def to_spec(given: Mapping[str, object]) -> RolloutSpec:
    args = decode(RolloutArgs, given)
    worker = _in_job("worker", args.worker, args.job) | {"on_idle": "pause"}
    sandbox = _in_job("sandbox", args.sandbox, args.job) if args.sandbox else None
    agent = run_args.to_spec(sandbox) if sandbox else None
    images = common_checks.layer_names(args.images)
    if agent:
        images += [agent.info.container_image, *agent.info.layers]
    origin = {name: value for name, value in given.items() if name != "replay"}
    origin["worker"] = run_args.set_fields(args.worker)
    origin["sandbox"] = run_args.set_fields(args.sandbox)
    return RolloutSpec(
        args=args,
        worker=worker,
        sandbox=sandbox,
        images=images,
        network_rules=agent.rules.given if agent else {},
        group=agent.info.group if agent else None,
        origin=origin,
    )
