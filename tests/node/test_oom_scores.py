"""Tests that when the host runs out of memory, the kernel kills sandboxes' work first."""

from pathlib import Path

from libdsec import DSecFnCallArgs
from support.nodes import aether_of, children, text_or_nothing

SHOW = "cat /proc/self/oom_score_adj"


def score_of(pid):
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text())


def test_commands_sessions_and_calls_go_before_aether(node, create):
    sandbox = create(init_user="nobody")
    call = DSecFnCallArgs("debian", "print(open('/proc/self/oom_score_adj').read())")
    results = [
        sandbox.run_shell(SHOW),
        sandbox.session().run_shell(SHOW),
        node.client.run_fncall(call),
        node.client.run_fncall(DSecFnCallArgs("debian", SHOW, language="bash")),
    ]
    assert [int(each.stdout) for each in results] == [500] * 4
    assert 0 <= score_of(aether_of(node, sandbox)) < 500


def test_a_helper_does_not_inherit_the_daemons_protection(node, sandbox):
    """The daemon has that protection only where it has CAP_SYS_RESOURCE, as in the lab."""
    sandbox.run_shell("touch /changed")
    sandbox.fork(1)[0].stop()
    helpers = [
        pid
        for pid in children(node.pid)
        if "snapshots.worker" in text_or_nothing(f"/proc/{pid}/cmdline")
    ]
    assert {score_of(pid) for pid in helpers} == {max(0, score_of(node.pid))}
