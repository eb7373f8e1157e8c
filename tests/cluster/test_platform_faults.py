"""A sandbox's platform faults reach its caller through a coordinator, and move with a VM."""

import os
import signal

import pytest

from libdsec import DSecMicroVMRunArgs, PlatformFault, Unavailable
from support.nodes import wait_until
from support.repeats import Request

pytestmark = pytest.mark.timeout(400)
RULES = {"192.0.2.1": True}
"""These rules make a sandbox depend on the gateway. Nothing is sent to that address."""
LOOKUPS = "for n in $(seq 600); do getent hosts denied.test; sleep .2; done"
"""The gateway refuses these look-ups by itself."""


def fail_the_gateway(node, sandbox):
    """Stall the gateway while a process needs it, kill it, and wait for its replacement."""
    sandbox.spawn(["sh", "-c", LOOKUPS])
    gateway = node.gateway()
    os.kill(gateway, signal.SIGSTOP)
    try:
        wait_until(lambda: sandbox.info().platform_faults)
    finally:
        os.kill(gateway, signal.SIGKILL)
    wait_until(lambda: node.gateway() not in (None, gateway))
    sandbox.set_network_rules(RULES)


def test_a_fault_between_calls_is_raised_once_and_stays_on_record(cluster, client, create):
    sandbox = create(network_rules=RULES, job="touched")
    node = cluster.node_of(sandbox)
    fail_the_gateway(node, sandbox)
    unlucky = Request("run", id=sandbox.id, script=b"echo >>/n")
    with pytest.raises(Unavailable, match="since the last call.*gateway"):
        unlucky.send(client)
    with cluster.client(through=1) as other:
        assert other.attach(sandbox.id).run_shell("echo on").stdout == "on\n"
    faults = sandbox.info().platform_faults
    assert {(type(each), each.part) for each in faults} == {(PlatformFault, "gateway")}

    node.restart()
    cluster.await_nodes()
    with pytest.raises(Unavailable, match="gateway"):  # As if that error had been lost on its way.
        unlucky.repeat(client)
    assert sandbox.exec(["test", "-e", "/n"]).exit_code == 1
    sandbox.stop()
    [ended] = client.list(job="touched", include_ended=True)
    assert ended.platform_faults == sandbox.info().platform_faults == faults


@pytest.mark.slow
def test_a_vm_takes_its_faults_and_its_finished_requests_with_it(cluster, client, guest_kernel):
    args = DSecMicroVMRunArgs("debian", memory_limit_mb=256, network_rules=RULES)
    sandbox = client.run_microvm(args)

    def move():
        old = cluster.node_of(sandbox)
        sandbox.pause()
        try:
            assert client.drain_node(old.id) == 1
        finally:
            client.drain_node(old.id, False)
        assert cluster.node_of(sandbox) is not old

    done = [
        Request("run", id=sandbox.id, script=b"echo >>/n"),
        Request("write_console", id=sandbox.id, data=b"\n"),
    ]
    for request in done:
        request.send(client)
    fail_the_gateway(cluster.node_of(sandbox), sandbox)
    move()
    faults = sandbox.info().platform_faults
    assert {each.part for each in faults} == {"gateway"}
    with pytest.raises(Unavailable, match="since the last call.*gateway"):
        sandbox.run_shell("true")
    for request in done:
        with pytest.raises(Unavailable, match="not run again|done before"):
            request.repeat(client)

    faults = sandbox.info().platform_faults
    assert {each.part for each in faults} == {"gateway", "daemon"}  # A lost result is a fault.

    move()  # The faults have been raised by now, and are not raised again.
    assert sandbox.run_shell("wc -l </n").stdout == "1\n"
    assert sandbox.info().platform_faults == faults
    cluster.await_nodes()
