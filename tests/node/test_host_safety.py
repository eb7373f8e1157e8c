"""A daemon harms nothing that is not its own, and nothing on the host makes it wait for ever."""

import errno
import shutil
import signal
import subprocess

import pytest

from dsec.dsecd._native import remove_tree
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


@pytest.mark.parametrize("place", [".", "a/b"])
def test_removing_a_folder_spares_what_is_mounted_in_it(scratch, place):
    doomed, precious = scratch(), scratch()
    (precious / "file").write_text("kept")
    (doomed / place).mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "--bind", precious, doomed / place], check=True)
    try:
        with pytest.raises(OSError) as raised:
            remove_tree(doomed)
    finally:
        subprocess.run(["umount", doomed / place], check=True)
    assert (precious / "file").read_text() == "kept"
    assert raised.value.errno == errno.EXDEV
    remove_tree(doomed)
    assert not doomed.exists()
