"""A link that outlasts its sandbox, or is made ahead of one, carries nobody else's rules."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from dsec.tools.harness.private_network import OTHER, WEB
from support.nodes import aether_of, wait_until
from support.probes import ECHO, reached
from support.signals import stopped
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


def test_the_gateway_has_no_part_in_a_life_that_sends_nothing(new_node):
    node, rules = new_node(shards=1, ready_made=False), {"open.web.test": True}
    node.run(network_rules=rules).stop()
    node.wait_for_cleanup()
    with stopped(node.gateway()):
        node.run(network_rules=rules).stop()
        node.wait_for_cleanup()
        later = node.run(network_rules=rules)
    # This waits until the gateway runs again. A lookup before then would meet its stall.
    assert later.events() == []
    assert later.run_shell("getent hosts open.web.test").exit_code == 0
    assert later.info().platform_faults == []


def test_rules_that_a_visitor_made_the_gateway_read_do_not_pass_to_the_next_sandbox(new_node):
    """An operator's process is outside the node's cgroup, so its sockets go unnoticed."""
    node = new_node(shards=1, ready_made=False)
    with node.run(network_rules={"open.web.test": True}) as first:
        namespace = network_of(first)
        enter = ["nsenter", f"--net=/proc/{aether_of(node, first)}/ns/net"]
        subprocess.run([*enter, "bash", "-c", f"echo >/dev/udp/{OTHER}/9"], check=False)
        assert [each.kind for each in first.events()] == ["denied_connection"]
    node.wait_until_settled()
    with node.run(network_rules={"shut.web.test": True}) as second:
        assert network_of(second) == namespace
        assert second.run_shell("getent hosts shut.web.test").exit_code == 0
        assert second.run_shell("getent hosts open.web.test").exit_code != 0


@pytest.mark.parametrize("names", [1, 500])
def test_the_first_packet_finds_the_rules_after_a_restart_and_a_change(new_node, names):
    """The larger rules do not fit where the gateway looks for a new sandbox's."""
    node = new_node(stop_sandboxes_on_exit=False)
    rules = {f"host-{n}.web.test": True for n in range(1, names)} | {"open.web.test": True}
    kept, changed, refused = (node.run(network_rules=rules) for _ in range(3))
    changed.set_network_rules({"shut.web.test": True})
    refused.run_shell(f"echo >/dev/udp/{OTHER}/9")
    refused.stop()
    assert [each.kind for each in refused.events()] == ["denied_connection"]

    gateway = node.gateway()
    node.restart()
    assert node.gateway() == gateway
    script = "getent hosts open.web.test shut.web.test | awk '{print $2}'"
    assert node.client.attach(kept.id).run_shell(script).stdout == "open.web.test\n"
    assert node.client.attach(changed.id).run_shell(script).stdout == "shut.web.test\n"


def test_a_gateway_outlives_the_daemon_for_a_sandbox_that_has_sent_nothing_yet(new_node):
    node = new_node(stop_sandboxes_on_exit=False)
    sandbox = node.run(network_rules={"open.web.test": True})
    job = sandbox.spawn(["sh", "-c", "sleep 2; getent hosts open.web.test && touch /found"])
    found = Path(f"/proc/{aether_of(node, sandbox)}/root/found")
    node.stop(signal.SIGKILL)
    wait_until(found.exists)
    node.start()
    assert node.client.attach(sandbox.id).attach_process(job.id).wait().exit_code == 0
