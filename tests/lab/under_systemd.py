"""Tests a node that is installed on a host with systemd. `tools/dev lab --systemd` runs them."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lab.distribution import CHECKOUT, documented_steps
from lab.installed import DEBIAN, Survivors, shell, shown
from libdsec import DSecContainerRunArgs
from libdsec.sync import DSecClient
from support.nodes import text_or_nothing, wait_until

HOLDER = Path("/sys/fs/cgroup/system.slice/dsec-sandboxes.service")
SNAPSHOT = "find /etc /usr/local | sort; sysctl kernel.pid_max kernel.pty.max"


@pytest.fixture(scope="module", autouse=True)
def installed():
    """Install the node as the manual says. Afterwards, check that `uninstall` leaves no trace."""
    shell("sudo true")  # Its first use makes files of its own.
    shell("sysctl kernel.pty.max=2048")  # The usual size would do for so small a host.
    before = shell(SNAPSHOT)
    assert "write /etc/systemd/system/dsecd.service" in shell(f"{documented_steps()[2]} --yes")
    yield
    with DSecClient() as client:
        client.run_container(DEBIAN)
    shell("sudo dsecctl uninstall --yes")
    assert shell(SNAPSHOT) == before and not HOLDER.exists()


@pytest.fixture
def client():
    with DSecClient() as client:
        yield client


def restart_count():
    return int(shown("dsecd", "NRestarts"))


def test_the_readmes_example():
    example = re.search(r"(?s)```python\n(.*?)```", (CHECKOUT / "README.md").read_text())[1]
    # It runs as from a login, outside the tests' own cgroup.
    command = ["systemd-run", "--scope", "--quiet", sys.executable, "-Pc", example]
    assert subprocess.check_output(command, text=True) == "0 42\n"


def test_sandboxes_outlive_a_new_libc_with_needrestart_and_a_reexec_of_systemd(client):
    survivors = Survivors(client)
    daemon, holder = shown("dsecd", "MainPID"), shown("dsec-sandboxes", "InvocationID")
    shell("cd /usr/lib/x86_64-linux-gnu; cp -p libc.so.6 libc.new; mv libc.new libc.so.6")
    shell("needrestart -r a -l")
    assert shown("dsecd", "MainPID") != daemon
    shell("systemctl daemon-reexec")
    assert shown("dsec-sandboxes", "InvocationID") == holder
    survivors.check()


def test_sandboxes_outlive_a_restart_and_a_second_install(client):
    survivors = Survivors(client)
    shell("systemctl restart dsecd")
    assert "write" not in shell("sudo dsecctl install --yes")
    survivors.check()


def test_install_lowers_no_setting_and_replaces_no_options():
    ours = shell("sysctl -n kernel.pty.max")
    unit = Path("/etc/systemd/system/dsecd.service")
    text = unit.read_text()
    try:
        shell("sysctl kernel.pty.max=70000")
        assert "set kernel" not in shell("dsecctl install --dry-run; dsecctl uninstall --dry-run")
        unit.write_text(text.replace("--parent-cgroup", "--shards 2 --parent-cgroup"))
        assert "has options of your own" in shell("! dsecctl install --yes 2>&1")
    finally:
        shell(f"sysctl kernel.pty.max={ours}")
        unit.write_text(text)


def test_sandboxes_outlive_the_process_that_holds_their_unit(client):
    survivors = Survivors(client)
    pid = int(shown("dsec-sandboxes", "MainPID"))
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: shown("dsec-sandboxes", "MainPID") != str(pid))
    shell("systemctl daemon-reload")
    survivors.check()


def test_a_node_whose_unit_of_sandboxes_has_ended_starts_again(client):
    lost = client.run_container(DEBIAN)
    restarts = restart_count()
    (HOLDER / "cgroup.kill").write_text("1")
    wait_until(lambda: restart_count() > restarts and shown("dsecd", "SubState") == "running")
    assert "can no longer create sandboxes" in shell("journalctl --unit=dsecd --lines=20")
    assert client.inspect(lost.id).fault == "platform"
    Survivors(client).check()


def test_the_nodes_memory_limit_leaves_out_what_the_kernel_takes(client):
    limit = HOLDER / f"dsec-{client.node_info().node_id}/memory.max"
    before = int(limit.read_text())
    sandboxes = [client.run_container(DEBIAN) for _ in range(70)]
    assert 18 << 20 < before - int(limit.read_text()) < 20 << 20
    for sandbox in sandboxes:
        sandbox.stop()
    wait_until(lambda: int(limit.read_text()) == before)


def test_doctor_is_content_and_notices_needrestart_without_its_file():
    def statuses():
        return {each["name"]: each["status"] for each in json.loads(shell("dsecctl doctor --json"))}

    found = statuses()
    assert {found[name] for name in ("needrestart", "shared pools", "core dumps")} == {"ok"}
    shell("mv /etc/needrestart/conf.d/dsec.conf /root")
    try:
        assert statuses()["needrestart"] == "warning"
    finally:
        shell("mv /root/dsec.conf /etc/needrestart/conf.d")


def test_udev_probes_no_lazy_layer_and_no_sandboxs_disk(new_node):
    node = new_node(cache_dir=None, lazy_load=True)
    node.client.run_container(DSecContainerRunArgs("debian", disk_limit_mb=16))
    shell("mkfs.ext4 -q /var/tmp/other.img 8M")
    other = shell("losetup --find --show /var/tmp/other.img")
    shell("udevadm settle")
    assert "ID_FS_TYPE" in shell(f"udevadm info {other}; losetup --detach {other}")
    ours = {
        path.parts[3]: text
        for path in Path("/sys/block").glob("loop*/loop/backing_file")
        if re.search("/files/[0-9a-f]{64}|disk.img", text := text_or_nothing(path))
    }
    assert len(ours) >= 2
    for name, file in ours.items():
        assert "ID_FS_TYPE" not in shell(f"udevadm info /dev/{name}"), file


@pytest.mark.parametrize("kind", ["--scope", "--wait --pipe"], ids=["a login", "a plain unit"])
def test_a_daemon_that_leaves_its_callers_unit_keeps_that_units_limits(kind):
    script = """if True:
        from libdsec import DSecContainerRunArgs
        from libdsec.sync import DSecClient
        with DSecClient.embedded() as client:
            sandbox = client.run_container(DSecContainerRunArgs("debian", memory_limit_mb=32))
            print(sandbox.run_shell("tail /dev/zero").outcome)
            path = open(f"/proc/{client.node_info().pid}/cgroup").read()[3:].strip()
            scope = "/sys/fs/cgroup" + path.removesuffix("/dsec-host")
            tree = f"dsec-{client.node_info().node_id}"
            for file in ("memory.max", "cpu.max", "pids.max", f"{tree}/pids.max"):
                print(open(f"{scope}/{file}").read())
    """
    limits = "--property=MemoryMax=1G --property=TasksMax=400 --property=CPUQuota=150%"
    printed = shell(f"systemd-run --quiet {kind} {limits} {sys.executable} -P -", input=script)
    assert printed.split() == ["out_of_memory", str(1 << 30), "150000", "100000", "400", "300"]
