"""Tests that any mix of use and faults agrees with a model, and leaves nothing on the host."""

import contextlib
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)

import support
from libdsec import DSecContainerRunArgs, InvalidArgument, NotFound, SandboxEnded, Unavailable
from libdsec.sync import DSecClient
from support.nodes import aether_of, text_or_nothing, wait_until

pytestmark = pytest.mark.slow

FAULTY_DAEMON = [sys.executable, "-P", Path(support.__file__).with_name("faulty_daemon.py")]
DISKS = st.sampled_from([None, 16])
SIGNALS = st.sampled_from([signal.SIGKILL, signal.SIGTERM])


class Lifecycle(RuleBasedStateMachine):
    """A state machine that uses and breaks a real node, and keeps a model of its sandboxes."""

    sandboxes = Bundle("sandboxes")

    def __init__(self, node):
        super().__init__()
        self.node, self.client = node, DSecClient(node.address).open()
        self.reasons, self.counts, self.root_ids, self.helpers = {}, {}, set(), set()
        self.before = self.footprint()

    def footprint(self):
        """Return what the node holds on the host, after a create on each launcher.

        The creates make sure that the layer is mounted and that no launcher is dead.
        """
        creates = dict.fromkeys(self.node.client.node_info().shard_pids, 0)
        while min(creates.values()) < 8:
            with self.node.run() as sandbox:
                creates[self.node.shard_pid(sandbox)] += 1
        found = self.node.footprint()
        self.helpers |= {*found["children"]}
        mounts = [line.split()[4] for line in found["mounts"].splitlines()]
        return found | {"mounts": mounts, "children": len(found["children"])}

    @contextlib.contextmanager
    def as_modelled(self, sandbox):
        reason = None
        try:
            yield
        except SandboxEnded as error:
            reason = error.reason
        assert reason == self.reasons[sandbox.id]

    def ends(self, sandbox, reason):
        self.reasons[sandbox.id] = self.reasons[sandbox.id] or reason

    @rule(target=sandboxes, disk=DISKS, main=st.sampled_from([None, "sleep 900"]))
    def create(self, disk, main):
        args = DSecContainerRunArgs("debian", disk_limit_mb=disk, command=main, memory_limit_mb=64)
        sandbox = self.client.run_container(args)
        self.reasons[sandbox.id], self.counts[sandbox.id] = None, 0
        self.root_ids.add(sandbox.exec(["cat", "/proc/self/uid_map"]).stdout.split()[1])
        return sandbox

    @rule(step=st.integers(0, 90), disk=DISKS)
    def fail_a_step_of_a_create(self, step, disk):
        args = DSecContainerRunArgs("debian", pids_limit=step + 1, disk_limit_mb=disk)
        with pytest.raises((Unavailable, NotFound, InvalidArgument)):
            self.client.run_container(args)

    @rule(sandbox=sandboxes, number=st.none() | SIGNALS)
    def count(self, sandbox, number):
        """Run a command that counts its own runs. With a signal, restart the daemon meanwhile."""
        with self.as_modelled(sandbox), ThreadPoolExecutor() as pool:
            running = pool.submit(sandbox.run_shell, "echo >>/log; sleep .05; wc -l </log")
            if number:
                self.restart(number)
            self.counts[sandbox.id] += 1
            assert int(running.result().stdout) == self.counts[sandbox.id]

    @rule(sandbox=sandboxes)
    def leave_things_running(self, sandbox):
        with self.as_modelled(sandbox):
            sandbox.session().run_shell("setsid sleep 900 & exec 3>/tmp/open; rm /tmp/open")
            sandbox.spawn(["yes"], pty=True, lossless=True)
            assert sandbox.run_shell("sleep 900", timeout=0.01).outcome == "timed_out"

    @rule(sandbox=sandboxes)
    def stop(self, sandbox):
        sandbox.stop()
        self.ends(sandbox, "stopped")

    @rule(sandbox=sandboxes)
    def kill_aether(self, sandbox):
        if not self.reasons[sandbox.id]:
            os.kill(aether_of(self.node, sandbox), signal.SIGKILL)
            wait_until(lambda: sandbox.info().reason)
        self.ends(sandbox, "aether_died")

    @rule()
    def kill_the_launchers(self):
        self.node.kill_launchers()

    @rule(number=SIGNALS)
    def restart(self, number):
        self.helpers |= {*self.node.children()}
        self.node.restart(number)

    @invariant()
    def the_node_agrees(self):
        assert {each: self.client.inspect(each).reason for each in self.reasons} == self.reasons
        running = {each for each, reason in self.reasons.items() if not reason}
        assert {info.id for info in self.client.list()} == running

    def teardown(self):
        for sandbox_id in self.reasons:
            self.client.attach(sandbox_id).stop()
        self.client.close()
        self.client.open().node_info()
        for _ in range(10):  # the daemon may not yet have seen the client's old connections go
            if (after := self.footprint()) == self.before:
                break
        self.client.close()
        assert after == self.before
        for process in Path("/proc").glob("[0-9]*"):
            owners = re.findall(r"/dsec-([0-9a-f]{12})", text_or_nothing(process / "cgroup"))
            if owners and self.node.id not in owners:
                continue  # Another node may take the ids that this one has given up.
            status = text_or_nothing(process / "status")
            if status and "\nState:\tZ" not in status:
                roots = text_or_nothing(process / "uid_map").split()[1:2]
                assert not self.root_ids & {*roots}
                is_old_helper = int(process.name) in self.helpers - {*self.node.children()}
                assert not (is_old_helper and "dsec-launcher" in status)


@pytest.mark.timeout(1800)
def test_the_lifecycle_leaks_nothing(request, new_node):
    node = new_node(command=FAULTY_DAEMON, stop_sandboxes_on_exit=False)
    thorough = request.config.getoption("thorough")
    run_state_machine_as_test(
        lambda: Lifecycle(node),
        settings=settings(
            max_examples=40 if thorough else 4,
            stateful_step_count=20,
            phases=[Phase.generate],
            suppress_health_check=[*HealthCheck],
        ),
    )
