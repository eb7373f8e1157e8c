"""A daemon harms nothing that is not its own, and nothing on the host makes it wait for ever."""

import shutil
import signal
import subprocess

import pytest

from support.nodes import BIN, node_cgroups


def copy_state(node, scratch):
    """As a backup would. It leaves the sockets out, which a copy could not serve anyway."""
    copy = scratch() / "copy"
    copy.mkdir()
    for file in node.state.iterdir():
        if file.is_file():
            shutil.copy(file, copy)
    return copy


def assert_is_refused(node, copy):
    cgroups = node_cgroups(node.id)
    command = [BIN / "dsecd", "--config", node.config, "--state-dir", copy]
    command += ["--socket", copy / "socket"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "is a copy of another node's state folder" in done.stderr
    assert node_cgroups(node.id) == cgroups


@pytest.mark.parametrize("copied_while", ["running", "stopped"])
def test_a_copy_of_a_state_folder_cannot_take_the_originals_sandboxes(
    new_node, scratch, copied_while
):
    node = new_node()
    if copied_while == "stopped":
        node.stop()
        copy = copy_state(node, scratch)
        node.start()
    else:
        copy = copy_state(node, scratch)
    assert_is_refused(node, copy)  # its cgroups are still empty
    sandbox = node.run()
    sandbox.write_file("/kept", "kept")
    assert_is_refused(node, copy)
    node.stop(signal.SIGKILL)
    assert_is_refused(node, copy)
    node.start()
    assert node.client.attach(sandbox.id).run_shell("cat /kept").stdout == "kept"
