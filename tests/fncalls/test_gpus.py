"""Tests how GPUs are handed out.

The GPUs are simulated by a CDI description that gives /dev/zero and /dev/full other names.
"""

import errno
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from dsec.isolation import gpus
from libdsec import DSecContainerRunArgs, DSecFnCallArgs, NoCapacity, Unsupported
from support.capacity import create_briefly
from support.nodes import wait_until
from support.trees import shell

LOOK = """import ctypes, glob
libc = ctypes.CDLL(None, use_errno=True)
libc.ioctl(-1, ctypes.c_ulong(0xC020462A), 0)  # with a bad descriptor, only the filter says ENOTTY
print(*sorted(glob.glob("/dev/nvidia*")), ctypes.get_errno())
print(ctypes.CDLL("libcuda.so.1").answer(), ctypes.CDLL("libcuda.so").answer())"""


@pytest.fixture(scope="module")
def cdi(scratch):
    def device(name, path, host_path):
        return {
            "name": name,
            "containerEdits": {"deviceNodes": [{"path": path, "hostPath": host_path}]},
        }

    library = (directory := scratch()) / "libcuda.so.570.1"
    command = ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
    subprocess.run(command, input=b"int answer(void) { return 42; }", check=True)
    common = {
        "deviceNodes": [{"path": "/dev/nvidiactl", "major": 1, "minor": 3}],
        "mounts": [{"hostPath": str(library), "containerPath": f"/usr/lib/{library.name}"}],
        "hooks": [{"args": ["hook", "create-symlinks", "--link", "libcuda.so.1::/lib/libcuda.so"]}],
    }
    devices = [device(name, "/dev/nvidia0", "/dev/zero") for name in ("0", "GPU-a", "all")]
    devices.append(device("1", "/dev/nvidia1", "/dev/full"))
    spec = {"kind": "nvidia.com/gpu", "devices": devices, "containerEdits": common}
    (directory / "nvidia.yaml").write_text(yaml.safe_dump(spec))
    return directory


@pytest.fixture(scope="module")
def node(start_node, cdi):
    with start_node(cdi_dirs=[cdi], gpu_shares=2, fncall_slots=4) as node:
        yield node


def is_full(client, **args):
    try:
        create_briefly(client, DSecContainerRunArgs("debian", gpus=1, **args)).stop()
    except NoCapacity:
        return True
    return False


def test_with_no_gpu_the_request_is_unsupported(new_node, scratch):
    if gpus.from_driver().gpus:
        pytest.skip("this host has a GPU")
    node = new_node(cdi_dirs=[scratch()])
    with pytest.raises(Unsupported, match="has no GPU"):
        node.run(gpus=1)
    with pytest.raises(Unsupported, match="has no GPU"):
        node.client.run_fncall(DSecFnCallArgs("debian", "", gpus=1))


def test_each_sees_only_its_own_device_and_the_driver(create, call):
    held = create(gpus=1)
    assert held.info().gpu_names == ["0"]
    expected = f"/dev/nvidia{{}} /dev/nvidiactl {errno.EBADF}\n42 42\n"
    assert held.exec(["python3", "-c", LOOK]).stdout == expected.format(0)
    assert held.verify("python3 -", stdin=LOOK, paths=[]).stdout == expected.format(0)
    assert call(LOOK, gpus=1).stdout == expected.format(1)
    assert call(LOOK).stdout == create().exec(["python3", "-c", LOOK]).stdout == f"{errno.ENOTTY}\n"
    assert "Read-only" in held.run_shell("touch /dev/.gpu/lib/x").stderr
    with pytest.raises(Unsupported, match="has 2 GPU"):
        create(gpus=3)


def test_shared_and_exclusive(client, create):
    shared = [create(gpus=1, gpu_mode="shared") for _ in range(3)]
    assert [each.info().gpu_names for each in shared] == [["0"], ["1"], ["0"]]
    assert is_full(client) and not is_full(client, gpu_mode="shared")
    shared[1].stop()
    assert create(gpus=1).info().gpu_names == ["1"]
    assert is_full(client, gpu_mode="shared")


def test_calls_wait_for_a_gpu_and_do_not_pass_an_exclusive_one(client, create, call):
    holder = create(gpus=2, gpu_mode="shared")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(call, "exit(3)", gpus=2, timeout=5)
        wait_until(lambda: is_full(client, gpu_mode="shared"))
        holder.stop()
    assert waiting.result().exit_code == 3


def test_compiling_needs_no_gpu(new_node, cdi):
    recipe = {
        "source": "s",
        "compile": ["sh", "-c", "ls /dev/nv* >main; sh s"],
        "run": ["cat", "main"],
    }
    node = new_node(cdi_dirs=[cdi], languages={"cuda": recipe})
    args = DSecFnCallArgs("debian", "exit 9", "cuda", gpus=1, queue_timeout=5)
    with node.run(gpus=2):
        assert node.client.run_fncall(args).outcome == "compile_error"
    args.code = ""
    assert node.client.run_fncall(args).stdout == ""


def test_a_restart_keeps_who_has_which(new_node, cdi):
    node = new_node(cdi_dirs=[cdi], stop_sandboxes_on_exit=False)
    held = node.run(gpus=1).id
    node.restart()
    assert node.run(gpus=1).info().gpu_names == ["1"] and is_full(node.client)
    assert shell(node.client.attach(held), "ls /dev/.gpu/lib/libcuda.so.1")


def test_without_cdi_the_drivers_own_files_give_gpus_and_mig_instances(tmp_path):
    def put(path, text):
        (file := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    for bus, minor in (("a", 2), ("b", 0), ("c", 1)):
        about = f"Model: \t X\nGPU UUID: \t GPU-{bus}\nDevice Minor: \t {minor}\n"
        put(f"proc/driver/nvidia/gpus/{bus}/information", about)
    for directory, minor in (("gi1", 12), ("gi1/ci0", 13)):
        put(
            f"proc/driver/nvidia/capabilities/gpu0/mig/{directory}/access",
            f"DeviceFileMinor: {minor}",
        )
    common, keys = (
        ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"],
        ["nvidia-caps/nvidia-cap12", "nvidia-caps/nvidia-cap13"],
    )
    for name in (*common, *keys, "nvidia0", "nvidia2"):
        put(f"dev/{name}", "")
    found = gpus.from_driver(tmp_path).gpus
    assert {name: [each.path for each in devices] for name, devices in found.items()} == {
        "a": [*common, "nvidia2"],
        "b/gi1/ci0": [*common, "nvidia0", *keys],
    }
