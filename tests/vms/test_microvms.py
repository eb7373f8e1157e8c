"""What a microVM is made of, and what its root may do."""

import os
import sys
from pathlib import Path

import pytest

from libdsec import (
    DSecContainerRunArgs,
    DSecMicroVMRunArgs,
    InvalidArgument,
    Unavailable,
    Unsupported,
)
from libdsec.sync import DSecClient
from support.crashes import expected_limit
from support.nodes import node_cgroups, qemu_of, wait_until, write_config
from support.stores import MIB, checksums, noise_layer
from support.trees import shell


@pytest.mark.parametrize("device", ["pmem", "blk"])
def test_a_microvm_has_a_kernel_of_its_own_and_a_containers_layers(
    create, client, tmp_path, device
):
    data = noise_layer(client, tmp_path, [MIB, 1, 70_000])
    sandbox = create(layers=[data.name], layer_device=device)
    assert checksums(sandbox) == data.sums
    assert shell(sandbox, "cat /proc/sys/kernel/random/boot_id") != _hosts_boot_id()
    assert ("pmem0" in shell(sandbox, "ls /dev").split()) == (device == "pmem")
    info = sandbox.info()
    assert (info.backend, info.is_emulated) == ("microvm", "KVM" not in shell(sandbox, "dmesg"))


def _hosts_boot_id():
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def test_qemu_is_unprivileged_confined_and_in_the_sandboxs_cgroup(node, sandbox):
    proc = Path(f"/proc/{qemu_of(node, sandbox)}")
    status = dict(line.split(":\t", 1) for line in (proc / "status").read_text().splitlines())
    assert min(map(int, status["Uid"].split())) > 65535
    assert (int(status["CapEff"], 16), status["Seccomp"], status["NoNewPrivs"]) == (0, "2", "1")
    for name in ("user", "pid", "mnt", "net", "ipc"):
        assert os.readlink(proc / "ns" / name) != os.readlink(f"/proc/self/ns/{name}")
    assert not (proc / "root" / "var").exists()


def test_writes_to_pmem_are_dropped(create, client, tmp_path):
    data = noise_layer(client, tmp_path, [MIB])
    writer, neighbour = create(layers=[data.name]), create(layers=[data.name])
    assert checksums(writer) == data.sums
    shell(writer, "dd if=/dev/zero of=/dev/pmem0p2 bs=1M count=2 oflag=direct")
    shell(writer, "echo 3 >/proc/sys/vm/drop_caches")
    with client.run_container(data.args) as container:
        assert checksums(writer) == checksums(neighbour) == checksums(container) == data.sums


@pytest.mark.thorough
def test_root_has_what_docker_needs(create):
    script = """
        mount() {
            python3 -c 'import ctypes, sys; kind, place, options = map(str.encode, sys.argv[1:])
sys.exit(ctypes.CDLL(None).mount(kind, place, kind, 0, options))' "$@"
        }
        cd /var/lib/docker; stat -fc %T .; mkdir lower upper work root; echo seen >lower/file
        mount overlay root lowerdir=lower,upperdir=upper,workdir=work
        mkdir /sys/fs/cgroup/inner; grep -o pids /sys/fs/cgroup/cgroup.controllers
        unshare -mnpfU cat root/file
        mount binfmt_misc /mnt ""; grep -c binfmt_misc /proc/modules
        ! fallocate -l 65M large
    """
    assert shell(create(data_disk_mb=64), script).split() == ["ext2/ext3", "pids", "seen", "1"]


def test_copies_of_a_template_differ_in_randomness(create):
    assert len({shell(create(), "od -An -N16 -tx8 /dev/urandom") for _ in range(2)}) == 2


def test_the_console(sandbox):
    shell(sandbox, "echo hello >/dev/ttyS0")
    assert wait_until(lambda: b"hello\r\n" in sandbox.read_console())


@pytest.mark.parametrize(
    "args", [{"protected_paths": ["/etc"]}, {"hidden_paths": ["/etc"]}, {"gpus": 1}], ids=str
)
def test_what_cannot_work_is_unsupported(create, args):
    with pytest.raises(Unsupported, match=next(iter(args))):
        create(**args)


@pytest.mark.parametrize(
    "args",
    [{"layer_device": "nvme"}, {"data_disk_mb": 0}, {"data_disk_path": "/a/../b"}],
    ids=str,
)
def test_a_bad_argument_is_named(create, args):
    with pytest.raises(InvalidArgument, match=next(iter(args))):
        create(**args)


def test_calls_for_another_backend_are_refused(client, sandbox):
    with client.run_container(DSecContainerRunArgs("debian")) as container:
        for call in (sandbox.screenshot, container.read_console, lambda: container.save("x")):
            with pytest.raises(Unsupported):
                call()
    with pytest.raises(InvalidArgument, match="DSecMicroVMRunArgs"):
        client.run_microvm(DSecContainerRunArgs("debian"))
    with pytest.raises(InvalidArgument, match="not a saved VM"):
        client.restore("debian")


def test_a_missing_kernel_says_what_to_do(new_node):
    with pytest.raises(Unsupported, match="dsecctl vm prepare"):
        new_node(vm_kernel="none").microvm()


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_an_embedded_daemon_prepares_the_kernel_at_first_use(scratch, starter_tarball):
    with DSecClient.embedded(config=write_config(scratch())) as client:
        client.import_image(starter_tarball, "debian")
        with pytest.raises(Unavailable, match="kernel was being prepared"):
            client.run_microvm(DSecMicroVMRunArgs("debian"), timeout=0.2)
        with client.run_microvm(DSecMicroVMRunArgs("debian")) as sandbox:
            assert "cloud" in sandbox.run_shell("uname -r").stdout


def test_an_embedded_daemon_says_why_it_cannot_prepare_a_kernel(scratch, monkeypatch):
    (settings := scratch() / "apt.conf").write_text(f'Dir "{scratch()}";')  # It knows no package.
    monkeypatch.setenv("APT_CONFIG", str(settings))
    with (
        DSecClient.embedded(config=write_config(scratch())) as client,
        pytest.raises(Unsupported, match="vm prepare --kernel FILE.*apt"),
    ):
        client.run_microvm(DSecMicroVMRunArgs("debian"))


def test_a_qemu_that_is_too_old_says_what_to_do_and_earns_no_retry(new_node):
    """The real QEMU is asked for a machine that it lacks, as an old one lacks the true machine."""
    script = "from dsec.isolation.vm import qemu; qemu.MACHINE = 'pc-q35-99.0'"
    node = new_node(
        command=[sys.executable, "-Pc", f"{script}; import dsec.dsecd.__main__"], shards=1
    )
    with pytest.raises(Unsupported, match=r"install QEMU 7\.2 or later"):
        node.microvm()


def test_nothing_is_left_by_vms_that_ran_or_did_not_start(node):
    node.microvm().stop()
    before = node.footprint()
    with node.microvm() as sandbox:
        sandbox.fork(1, processes=True)[0].stop()
        sandbox.pause()
    with pytest.raises(InvalidArgument, match="ghost"):
        node.microvm(init_user="ghost")
    with pytest.raises(InvalidArgument, match="/etc/passwd"):
        node.client.run_microvm(
            DSecMicroVMRunArgs("debian", data_disk_mb=8, data_disk_path="/etc/passwd")
        )
    assert node.footprint() == before
    assert not any(sandbox.id in path for path in node_cgroups(node.id))


@pytest.mark.thorough
def test_the_command_line(dsecctl):
    done = dsecctl("run", "--backend", "microvm", "debian", "--", "sh", "-c", "uname -r; exit 3")
    assert (done.returncode, "cloud" in done.stdout) == (3, True), done.stderr


def test_qemu_writes_no_core(node, sandbox):
    """A limit of one byte also keeps the kernel from starting the host's core handler."""
    with open(f"/proc/{qemu_of(node, sandbox)}/limits") as limits:
        [row] = [line.split() for line in limits if line.startswith("Max core")]
    assert row[-3:] == [str(expected_limit())] * 2 + ["bytes"]
