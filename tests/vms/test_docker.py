"""Debian's Docker runs in a microVM, by the manual's recipe."""

import contextlib
import re
from pathlib import Path

import pytest

from dsec.tools.images.guests import store_kernel
from libdsec.sync import Sandbox
from support import guests, starter
from support.nodes import Node
from support.trees import shell

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(900)]

MANUAL = Path(__file__).parents[2] / "docs/vms.md"


@pytest.fixture
def docker_node(scratch):
    """A node with a store of its own, so that other tests do not find the image."""
    with contextlib.closing(Node(scratch(), store=scratch() / "store", lazy_load=False)) as node:
        store_kernel(node.client, guests.kernel_directory(), "dsec-kernel")
        node.client.import_image(starter.tarball("docker"), "docker")
        yield node


def test_docker_runs_with_a_bridge_a_memory_limit_and_a_port(docker_node, monkeypatch, capsys):
    section = MANUAL.read_text().split("### Docker in a microVM")[1]
    assert f"--name docker --include {starter.MORE['docker']}\n" in section
    recipe = re.findall(r"```py\n(.*?)```", section, re.DOTALL)[0]
    monkeypatch.setenv("DSEC_ADDRESS", docker_node.address)
    monkeypatch.setattr(Sandbox, "__exit__", lambda *_: None)  # so that the test can look further
    exec(recipe, {})
    assert capsys.readouterr().out.split() == re.findall(r"print\(.*\)  # (.*)", recipe)

    [info] = docker_node.client.list()
    sandbox = docker_node.client.attach(info.id)
    # Another container reaches the first across the bridge, and is then killed at its own limit.
    script = "wget -qO- 172.17.0.2/debian_version; dd if=/dev/zero of=/dev/null bs=64M count=1"
    done = sandbox.exec(["docker", "run", "-m", "32m", "tiny", "/bin/busybox", "sh", "-c", script])
    served = sandbox.read_file("/etc/debian_version")
    assert (done.exit_code, done.stdout_bytes) == (137, served), done.stderr
    # The containers' cgroups are below the one that has the sandbox's limit.
    limits = shell(sandbox, "cd /sys/fs/cgroup; cat memory.max docker/*/memory.max").split()
    assert limits == [str(info.memory_limit_mb << 20), str(128 << 20)]
