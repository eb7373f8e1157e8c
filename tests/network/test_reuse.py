"""A link that outlasts its sandbox, or is made ahead of one, carries nobody else's rules."""

import os
import signal

import pytest

from dsec.tools.harness.private_network import OTHER, WEB
from support.nodes import wait_until
from support.probes import ECHO, reached
from support.trees import shell

FIRST, SECOND = (WEB, ECHO), (OTHER, ECHO)


def network_of(sandbox):
    return shell(sandbox, "readlink /proc/self/ns/net")


def test_a_link_that_was_never_used_serves_the_next_sandbox_by_that_ones_rules(new_node):
    node = new_node(shards=1, ready_made=False)
    # Names are judged by the gateway alone, so these two have the same chain in the firewall.
    with node.run(network_rules={"open.web.test": True}) as first:
        namespace, address = network_of(first), first.info().address
    node.wait_until_settled()

    with node.run() as unlinked:
        assert shell(unlinked, "tail -n +3 /proc/net/dev | cut -d: -f1").split() == ["lo"]
        with node.run(network_rules={"shut.web.test": True}) as second:
            assert (network_of(second), second.info().address) == (namespace, address)
            assert second.run_shell("getent hosts shut.web.test").exit_code == 0
            assert second.run_shell("getent hosts open.web.test").exit_code != 0


@pytest.mark.parametrize("shards", [1, 3])
def test_sandboxes_that_follow_each_other_have_only_their_own_rules(new_node, shards):
    node = new_node(shards=shards)
    for allowed, is_used in [(FIRST, False)] * 3 + [(FIRST, True), (SECOND, True)] * 3:
        node.wait_until_settled()
        with node.run(network_rules={allowed[0]: True}) as sandbox:
            assert sandbox.events() == []
            if is_used:
                assert reached(sandbox, FIRST, SECOND) == [allowed]


def test_a_shard_that_is_replaced_keeps_its_links_and_its_groups(new_node):
    node = new_node(shards=3)
    rules = {"network_rules": {WEB: True}}
    members = [node.run(group="pair", aliases=[name], **rules) for name in ("a", "b")]
    others = [node.run(**rules) for _ in range(4)]
    members[0].spawn(["python3", "-m", "http.server", "8000"])
    os.kill(node.shard_pid(members[0]), signal.SIGKILL)

    wait_until(lambda: members[1].run_shell("curl -sf a:8000").exit_code == 0)
    for sandbox in (*members, *others, node.run(**rules)):
        assert reached(sandbox, FIRST, SECOND) == [FIRST]
        assert sandbox.info().platform_faults == []
    assert len({each.info().address for each in (*members, *others)}) == 6
