"""Tests an upgrade of the last release under systemd, by the steps of each release's manual."""

import subprocess
import sys

import pytest

from lab.installed import shell, shown
from libdsec.sync import DSecClient

OLD_CLIENT = """
import sys
from libdsec import DSecContainerRunArgs
from libdsec.sync import DSecClient
with DSecClient() as client:
    client.import_image(sys.argv[1], "old")
    sandbox = client.run_container(DSecContainerRunArgs("old", memory_limit_mb=32))
    sandbox.write_file("/note", "kept")
    print(sandbox.id, sandbox.spawn(["sh", "-c", "read line; echo $line; exit 3"]).id)
"""


def pip_install(name):
    options = "--quiet --no-index --no-deps --no-compile --force-reinstall"
    shell(f"/opt/dsec/bin/pip install {options} /root/wheels/{name}/*.whl")


@pytest.fixture
def old_state():
    """Give the release a state directory of its own, and uninstall the node afterwards."""
    shell("""mkdir /etc/dsec; echo 'state_dir = "/var/lib/old"' >/etc/dsec/dsecd.toml""")
    yield
    shell("/opt/dsec/bin/dsecctl uninstall --yes; rm -r /etc/dsec")


def test_sandboxes_outlive_an_upgrade_from_the_release(old_state, tmp_path):
    shell(f"""cd {tmp_path}; mkdir -p root/bin; cp /usr/bin/busybox root/bin
        for name in sh cat echo tail; do ln -s busybox root/bin/$name; done
        tar --create --file image.tar -C root .""")
    pip_install("release")
    try:
        shell("cp /root/release/packaging/*.service /etc/systemd/system/")
        shell("systemctl enable --now dsecd")
        command = [sys.executable, "-Pc", OLD_CLIENT, tmp_path / "image.tar"]
        sandbox_id, process_id = subprocess.check_output(command, text=True).split()
    finally:
        pip_install("dsec")
    old_pid = shown("dsecd", "MainPID")
    assert "move /etc/systemd/system/dsecd.service" in shell("/opt/dsec/bin/dsecctl install --yes")
    assert shown("dsecd", "MainPID") != old_pid

    with DSecClient() as client:
        sandbox = client.attach(sandbox_id)
        process = sandbox.attach_process(process_id)
        process.write("adopted\n")
        result = process.wait()
        assert (result.exit_code, result.stdout) == (3, "adopted\n")
        assert sandbox.run_shell("cat /note").stdout == "kept"
        assert sandbox.run_shell("tail /dev/zero").outcome == "out_of_memory"
    assert shell("dsecctl run old -- echo new") == "new"
