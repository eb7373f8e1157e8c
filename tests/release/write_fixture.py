"""Have a release of DSec write the state directory that test_state.py opens.

Run this as root, with the Python of a checkout of the release after `tools/dev setup` there:

    RELEASE/.venv/bin/python tests/release/write_fixture.py ROOT.tar tests/release/0.1.0.tar.gz

ROOT.tar is a Debian root with Python, such as build/test-cache/debian-*.tar. It is needed to run
commands, and is removed from the store afterwards, so that the archive stays small. The archive
holds `state/`, as the daemon left it when it was killed, and `expected.json`, which is what the
release's SDK read from that daemon.
"""

import contextlib
import io
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from libdsec import Answer, DSecContainerRunArgs, Unavailable
from libdsec.sync import DSecClient
from release import scenario
from support.images import file, folder, oci_layout, symlink, tar

CONFIG = """
state_dir = "{top}/state"
socket = "{top}/socket"
registries = []
lazy_load = true
unmount_after_s = 1
stop_sandboxes_on_exit = true
[services]
"""


@contextlib.contextmanager
def running_daemon(top):
    """Start the release's daemon, and give its process and a client."""
    (top / "dsecd.toml").write_text(CONFIG.format(top=top))
    command = [Path(sys.executable).with_name("dsecd"), "--config", top / "dsecd.toml"]
    with subprocess.Popen(command) as process:
        try:
            with contextlib.closing(connect(process, f"unix://{top}/socket")) as client:
                yield process, client
        finally:
            process.terminate()


def connect(process, address):
    while process.poll() is None:
        with contextlib.suppress(Unavailable):
            return DSecClient(address).open()
        time.sleep(0.1)
    sys.exit("the daemon did not start")


def fill_store(client, top):
    """Store an image of two layers, a layer to stack on it, and a snapshot of the two."""
    lower = tar(
        folder("app"),
        file("app/text", scenario.TEXT),
        file("app/removed-by-image", b"old"),
        file("app/removed-by-snapshot", b"old"),
    )
    upper = tar(file("app/.wh.removed-by-image"), symlink("app/link", "text"))
    config = {"Env": ["MODE=test"], "WorkingDir": "/app"}
    client.import_image(oci_layout(top / "oci", [lower, upper], config), "base:v1")
    (top / "tools.tar").write_bytes(tar(file("grade", b"rules", mode=0o750, uid=1000)))
    client.build_layer(top / "tools.tar", "tools:v1", at="/opt")
    args = DSecContainerRunArgs(
        "base:v1", layers=["tools:v1"], disk_limit_mb=16, labels={"role": "packed"}
    )
    with client.run_container(args) as sandbox:
        sandbox.read_file("link")
        sandbox.write_file("answer", "42")
        sandbox.remove("removed-by-snapshot")
        sandbox.read_file("answer")
        sandbox.pack_diff("snapshot:v1")


def run_rollouts(client):
    """Leave one rollout collected, one completed, and one waiting for the model."""
    answer = Answer("echo $((6 * 7))", attachment={"policy_version": 3})
    for key in ("collected", "completed"):
        rollout = client.start_rollout(scenario.rollout_args(key))
        result = rollout.serve(lambda call: answer)
        if key == "collected":
            rollout.remove()
    client.start_rollout(scenario.rollout_args("waiting")).next_call()
    return scenario.as_json(result)


def leave_running(client):
    """Start sandboxes whose records use most fields. Return what the keyed one's command gave."""
    linked = DSecContainerRunArgs(
        "base:v1",
        layers=["tools:v1"],
        network_rules={"allowed.test": True},
        group="team",
        aliases=["db"],
        protected_paths=["/opt"],
        hidden_paths=["/app/text"],
        qos="latency_sensitive",
    )
    client.run_container(linked)
    parent = client.run_container(DSecContainerRunArgs("snapshot:v1"))
    parent.write_file("more", "for the fork")
    parent.fork(1)
    parent.pause()
    keyed = client.run_container(scenario.keyed_args("interrupted"))
    return scenario.as_json(keyed.run_shell("echo before the crash"))


def remove_what_is_not_ours(client, state):
    """Remove Debian and the workers' copy of the SDK, from the store and from the cache."""
    for rollout in client.list_rollouts():
        client.attach_rollout(rollout.id).remove()
    for info in client.list():
        client.attach(info.id).stop()
    for info in client.list_images() + client.list_layers():
        if not info.name.endswith(":v1"):
            client.remove_image(info.name)
    time.sleep(5)  # until the layers are unmounted
    client.gc_images()
    kept = {path.name for path in (state / "store/layers").iterdir()}
    for path in [*(state / "cache").glob("*.erofs"), *(state / "cache").glob("*.partial")]:
        if path.name.split(".")[0] not in kept:
            path.unlink()


def add_file(archive, name, data):
    entry, content = file(name, json.dumps(data, indent=1).encode())
    archive.addfile(entry, io.BytesIO(content))


def add_state(archive, state):
    """Add all but the store and the cache, as if the host had restarted since.

    Only the record of the cgroups is edited, since it names this host's boot and its cgroups.
    """
    for path in sorted(state.iterdir()):
        if path.name not in ("store", "cache", "cgroups.json"):
            archive.add(path, f"state/{path.name}")
    record = json.loads((state / "cgroups.json").read_text())
    record["boot_id"] = "an earlier one"
    for name, root in record["roots"].items():
        record["roots"][name] = f"/sys/fs/cgroup/gone/{name}/{Path(root).name}"
    add_file(archive, "state/cgroups.json", record)


def write(top, root, archive):
    state = top / "state"
    with running_daemon(top) as (_, client):
        fill_store(client, top)
    shutil.rmtree(state / "cache")  # so that the next run records a prefetch list
    with running_daemon(top) as (process, client):
        with client.run_container(DSecContainerRunArgs("snapshot:v1")) as sandbox:
            sandbox.read_file("text")
        client.import_image(shutil.copy(root, top / "root.tar"), "debian")
        expected = {"script": scenario.run_keyed_script(client)}
        expected["events"] = scenario.as_json(client.attach(expected["script"][0]).events())
        expected["rollout_result"] = run_rollouts(client)
        expected["before_the_crash"] = leave_running(client)
        expected["node"] = scenario.read_node(client)
        process.kill()
    with contextlib.ExitStack() as stack:
        try:
            add_state(archive, state)
        finally:  # only a daemon can end the sandboxes that are left
            _, client = stack.enter_context(running_daemon(top))
        remove_what_is_not_ours(client, state)
        expected["store"] = scenario.read_store(client)
    for name in ("store", "cache"):
        archive.add(state / name, f"state/{name}")
    add_file(archive, "expected.json", expected)


def main(root, target):
    top = Path(tempfile.mkdtemp(prefix="dsec-fixture-", dir="/var/tmp"))
    top.chmod(0o755)
    try:
        with tarfile.open(target, "w:gz") as archive:
            write(top, Path(root), archive)
    finally:
        shutil.rmtree(top)


if __name__ == "__main__":
    main(*sys.argv[1:])
