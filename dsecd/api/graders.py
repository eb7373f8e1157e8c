"""A grader: a fresh sandbox with some of an agent's changes. The SDK's `verify` drives it."""

import dataclasses
import posixpath
from collections.abc import Sequence

from dsec.dsecd.api import lifecycle, ops, snapshots
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.core.call import Call
from dsec.dsecd.lifecycle import guards
from dsec.dsecd.node import Node, fork_requests
from dsec.dsecd.sandboxes import common_checks
from dsec.dsecd.sandboxes.sandbox import Sandbox, Setup
from dsec.isolation.cgroups import CLASSES
from dsec.isolation.network.rules import Rules
from dsec.lazyfs.snapshots.selection import GraderFiles
from dsec.lazyfs.snapshots.taking import Subject
from dsec.lazyfs.stacks import MAX_LAYERS, layers_of
from dsec.lazyfs.store.catalog import Image
from libdsec import checks
from libdsec.errors import InvalidArgument
from libdsec.results import SandboxInfo

_MAX_PATHS, _MAX_RESERVED = 256, 8192
_IDLE_S = 120


class _Grader(snapshots.Inheritance):
    def __init__(
        self,
        agent: Sandbox,
        subject: Subject,
        tests: list[Image],
        rules: Rules,
        hidden: list[str],
        qos: str,
        call: Call,
    ) -> None:
        super().__init__(agent.info, agent.setup, [call.request_id.hex()], call)
        self.found_images, self.rules, self.ksm = [*subject.images, *tests], rules, False
        self.layers = [*self.layers, *(each.name for each in tests)]
        self._hidden, self.gpus = hidden, self.gpus._replace(names=agent.info.gpu_names)
        self._qos = qos
        self.origin = {"graded": agent.info.id}
        if len(digests := layers_of(self.found_images)) >= MAX_LAYERS:
            raise InvalidArgument(f"a grader can have {MAX_LAYERS - 1} layers, and these are more")
        self.local_at = len(digests) - len(layers_of(tests))

    def settle(
        self, sandbox_id: str, images: Sequence[Image], numa_node: int | None
    ) -> tuple[SandboxInfo, Setup]:
        info, setup = super().settle(sandbox_id, images, numa_node)
        info = dataclasses.replace(
            info,
            parent=None,
            graded=info.parent,
            layers=self.layers,
            layer_digests=[each.digest for each in images[1:]],
            qos=self._qos,
            ksm=False,
            ksm_fixed_layout=False,
            ttl_running_stop=_IDLE_S,
            on_idle="pause" if info.key or info.rollout else "stop",
            network_rules=self.rules.given,
            protected_paths=[],
            hidden_paths=self._hidden,
        )
        return info, dataclasses.replace(setup, main=None, healthcheck=None)


def _paths(agent: Sandbox, name: str, value: object, most: int) -> list[str]:
    paths = [checks.word(f"a path in {name}", each) for each in checks.items(name, value, most)]
    if not all(paths):
        raise InvalidArgument(f"a path in {name} is empty")
    if any(map(ops.starts_at_home, paths)):  # the agent could move its home, in /etc/passwd
        raise InvalidArgument(f"a path in {name} starts with ~; write the home folder out")
    return [
        posixpath.join(agent.info.workdir, each.decode(errors="surrogateescape")) for each in paths
    ]


@operation(
    "verify",
    "id",
    "script",
    "paths",
    "layers",
    "exclude",
    "reserved",
    "reveal",
    "network_rules",
    "qos",
    judged=True,
)
async def verify(node: Node, call: Call, arguments: Arguments) -> object:
    """Gives the grader's id, or why the work cannot be graded. `script` is only for the log."""
    agent = node.running(arguments.get("id"))
    paths = _paths(agent, "paths", arguments.get("paths"), _MAX_PATHS)
    reserved = _paths(
        agent, "files and fetch_files", arguments.get("reserved") or [], _MAX_RESERVED
    )
    exclude = snapshots.patterns("exclude", arguments.get("exclude"))
    rules = Rules(arguments.get("network_rules") or {})
    qos = checks.choice("qos", arguments.get("qos", agent.info.qos), CLASSES)
    revealed = guards.checked("reveal", arguments.get("reveal") or [])
    for path in {*revealed}.difference(agent.info.hidden_paths):
        raise InvalidArgument(f"reveal has {path!r}, which is not one of the hidden_paths")
    hidden = [each for each in agent.info.hidden_paths if each not in revealed]
    node.admission.check_open(for_a_grader=True)
    names = common_checks.layer_names(arguments.get("layers"))
    tests = await node.layers.catalog.get_all(names, agent.info.project)
    [request_id] = fork_requests(call.request_id, 1)
    async with snapshots.subject_of(node, agent, call) as subject:
        recipe = _Grader(agent, subject, tests, rules, hidden, qos, call)
        with node.layers.local.held(local := recipe.local_layers):
            files = GraderFiles(
                paths=paths,
                exclude=exclude,
                reserved=reserved,
                workdir=agent.info.workdir,
                hidden=agent.info.hidden_paths,
                protected=agent.info.protected_paths,
            )
            taken = await node.snapshots.make_for_grader(subject, local[0], files, tests)
            if taken.refusal:
                agent.tally.note("limit", "verify")
                return {"refusal": taken.refusal}
            for path in taken.dropped:
                agent.tally.note("escaping_link", path)
            grader = await lifecycle.make(node, request_id, recipe, None, call.report)
    call.undo = node.undo_creates(grader.info.id)
    return {"id": grader.info.id}
