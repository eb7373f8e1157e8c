"""Release 0.1.0 itself runs sandboxes that today's daemon adopts, and its SDK then drives them.

The release is built from the repository's history.
"""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dsec.tools.harness.private_network import PrivateNetwork
from support.nodes import BIN, Node

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(600)]

RELEASE = "f7f0559"
LOOK_UP = "getent hosts open.web.test shut.web.test | awk '{print $2}'"
OLD_CLIENT = """
import sys, libdsec
from libdsec.sync import DSecClient
assert libdsec.__file__.startswith(sys.argv[2])
with DSecClient(sys.argv[1]) as client:
    adopted = [client.attach(each.id) for each in client.list(job="old")]
    new = client.create_many([libdsec.DSecContainerRunArgs("debian", job="new")] * 6)
    for number, sandbox in enumerate(new):
        sandbox.write_file("/number", str(number))
    for sandbox in (*adopted, *new):
        print(sandbox.run_shell("cat /number").stdout)
        sandbox.stop()
    print(client.run_fncall(libdsec.DSecFnCallArgs("debian", "print(6 * 7)")).stdout)
"""


@pytest.fixture(scope="module")
def release(scratch):
    """Return a directory in which the release is installed."""
    source, site = scratch(), scratch()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[2])
    subprocess.run(["tar", "--extract", "-C", source], input=archive, check=True)
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], env=env, check=True)
    return site


@pytest.mark.parametrize("shards", [1, 3])
def test_a_running_node_of_the_release_is_adopted(release, scratch, starter_tarball, shards):
    directory = scratch()
    with contextlib.ExitStack() as stack:
        network = PrivateNetwork(scratch(), stack)
        network.put("open.web.test/index", b"open")
        dsecd = (*network.on_the_host, "env", f"PYTHONPATH={release}", release / "bin/dsecd")
        old = Node(directory, command=dsecd, stop_sandboxes_on_exit=False)
        stack.callback(old.process.kill)
        assert str(release) in Path(f"/proc/{old.pid}/maps").read_text()
        old.client.import_image(starter_tarball, "debian")
        rules = {"open.web.test": True}
        ids = [old.run(job="old", network_rules=rules).id for _ in range(6)]
        members = [old.run(job="pair", group="pair", aliases=[name]).id for name in "abc"]
        for sandbox_id in ids:
            old.client.attach(sandbox_id).write_file("/number", "old")
        waiting = old.client.attach(ids[0]).spawn(["sh", "-c", "read line; echo $line; exit 3"])
        old.stop(signal.SIGKILL)

        new = Node(directory, command=(*network.on_the_host, BIN / "dsecd"), shards=shards)
        stack.callback(new.close)
        process = new.client.attach(ids[0]).attach_process(waiting.id)
        process.write("adopted\n")
        result = process.wait()
        assert (result.exit_code, result.stdout) == (3, "adopted\n")
        for sandbox in (*map(new.client.attach, ids), new.run(network_rules=rules)):
            assert sandbox.run_shell(LOOK_UP).stdout == "open.web.test\n"
            assert sandbox.info().platform_faults == []
        for member in map(new.client.attach, members):
            assert member.run_shell("getent hosts a b c | wc -l").stdout == "3\n"
        new.client.stop_job("pair")

        # A group from before shards keeps the node at one process until its next start.
        new.restart()
        assert len(new.client.node_info().shard_pids) == shards
        command = [sys.executable, "-Pc", OLD_CLIENT, new.address, release]
        printed = subprocess.check_output(command, env={"PYTHONPATH": release}, text=True)
        assert printed.split() == [*["old"] * 6, *"012345", "42"]
