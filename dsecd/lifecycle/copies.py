"""Specifies the sandboxes that are copies of another: forks, graders and restored VMs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from dsec.dsecd.backends.base import Copy
from dsec.dsecd.backends.vm.saved import SavedVm
from dsec.dsecd.core.call import Call
from dsec.dsecd.host import gpus
from dsec.dsecd.lifecycle.run_args import default_hostname
from dsec.dsecd.lifecycle.spec import MemoryLimit, SandboxSpec
from dsec.dsecd.sandboxes.sandbox import Setup
from dsec.isolation.network.rules import Rules, parse_rules
from dsec.lazyfs.stacks import MAX_STACK_LAYERS, layers_of
from dsec.lazyfs.store.catalog import Image
from libdsec.errors import InvalidArgument
from libdsec.results import SandboxInfo

_GRADER_IDLE_S = 120


@dataclass(frozen=True, kw_only=True)
class GraderOptions:
    """How a grader differs from the sandbox whose work it grades."""

    tests: Sequence[Image]
    """The layers that lie above the agent's changes."""
    rules: Rules
    hidden_paths: list[str]
    qos: str
    verify_step: str
    awaits_report: bool


def for_fork(
    parent: SandboxInfo, setup: Setup, copy: Copy, call: Call, request_id: bytes, sandbox_id: str
) -> SandboxSpec:
    """Specify a sandbox that has its parent's settings, and starts from a copy of its state."""
    has_default_hostname = parent.hostname.removesuffix("x") == parent.id[:12]
    hostname = default_hostname(sandbox_id) if has_default_hostname else parent.hostname
    environment = setup.environment
    if environment.get("HOSTNAME") == parent.hostname:
        environment = environment | {"HOSTNAME": hostname}
    return SandboxSpec(
        request_id=request_id,
        origin={"parent": parent.id, "parent_step": call.request_id.hex()},
        caller=call.caller._replace(project=parent.project),
        info=dataclasses.replace(
            parent,
            id=sandbox_id,
            state="running",
            # The parent may have ended since it was copied.
            ended_at=None,
            reason=None,
            fault=None,
            detail=None,
            hostname=hostname,
            key=parent.key and f"fork-{sandbox_id}",
            parent=parent.id,
            rollout=call.rollout,
            group=None,
            aliases=[],
            address=None,
            platform_faults=[],
        ),
        setup=dataclasses.replace(
            setup, environment=environment, local_layers=copy.local_layers, faults={}, note=""
        ),
        rules=parse_rules(parent.network_rules),
        gpus=gpus.Request(parent.gpus, parent.gpu_mode),
        memory_limit=MemoryLimit.INHERITED,
        images=setup.found_images(),
        state=copy.state,
    )


def as_parent(ended: SandboxInfo) -> SandboxInfo:
    """Return the settings for forks of a kept disk. They are for a look, and no part of the job."""
    mounts = [each for each in ended.mounts if each["type"] == "tmpfs"]
    return dataclasses.replace(
        ended, job=None, key=None, on_idle="stop", keep_disk="never", mounts=mounts
    )


def for_grader(fork: SandboxSpec, agent: SandboxInfo, options: GraderOptions) -> SandboxSpec:
    """Specify a grader. `fork` would make a plain fork with the same changes."""
    images = [*fork.images, *options.tests]
    layer_count = len(layers_of(images))
    if layer_count >= MAX_STACK_LAYERS:
        raise InvalidArgument(
            f"a grader can have {MAX_STACK_LAYERS - 1} layers, and these are more"
        )
    return dataclasses.replace(
        fork,
        origin={"graded": agent.id},
        info=dataclasses.replace(
            fork.info,
            parent=None,
            graded=agent.id,
            layers=[*agent.layers, *(each.name for each in options.tests)],
            layer_digests=[each.digest for each in images[1:]],
            qos=options.qos,
            ksm=False,
            ksm_fixed_layout=False,
            ttl_running_stop=_GRADER_IDLE_S,
            on_idle="pause" if fork.info.key or fork.info.rollout else "stop",
            network_rules=options.rules.given,
            protected_paths=[],
            mounts=[],
            keep_disk="never",
            hidden_paths=options.hidden_paths,
        ),
        setup=dataclasses.replace(
            fork.setup,
            main=None,
            healthcheck=None,
            verify_step=options.verify_step,
            awaits_report=options.awaits_report,
        ),
        rules=options.rules,
        gpus=fork.gpus._replace(names=agent.gpu_names),
        images=images,
        local_at=layer_count - len(layers_of(options.tests)),
    )


def for_restore(saved: SavedVm, call: Call, sandbox_id: str) -> SandboxSpec:
    """Specify a new sandbox that goes on from a saved VM."""
    copy = Copy(state=saved.state)
    fork = for_fork(saved.info, saved.setup, copy, call, call.request_id, sandbox_id)
    return dataclasses.replace(
        fork,
        origin={"restored": saved.name},
        info=dataclasses.replace(fork.info, key=None),
        memory_limit=MemoryLimit.SAVED,
    )


def for_move(saved: SavedVm, call: Call) -> SandboxSpec:
    """Specify a VM that another node has saved, and that is to go on here as the same sandbox."""
    restored = for_restore(saved, call, saved.info.id)
    return dataclasses.replace(
        restored,
        info=dataclasses.replace(saved.info, state="running", address=None),
        setup=dataclasses.replace(restored.setup, faults=saved.setup.faults),
        has_moved=True,
    )
