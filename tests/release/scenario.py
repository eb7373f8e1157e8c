"""The calls that the release made to write the fixture, and that the tests make again.

The release's own Python imports this module too, so it uses only names that the release had.
A change to any call here needs a new fixture, since a replay must repeat its calls exactly.
"""

import dataclasses
import hashlib
import tempfile
from pathlib import Path

from libdsec import DSecContainerRunArgs, DSecRolloutArgs

JOB = "step-1"
SECRET = "tk-1234"
TEXT = b"line\n" * 1_000_000  # a layer is loaded on demand only if it is over 4 MiB
WORKER = """
import json, os, urllib.request
from libdsec.sync import DSecClient

body = json.dumps({"messages": [{"role": "user", "content": "What is 6 * 7?"}]}).encode()
reply = json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
with DSecClient() as client:
    sandbox = client.attach(os.environ["DSEC_SANDBOX_ID"])
    result = sandbox.run_shell(reply["choices"][0]["message"]["content"])
print("graded")
with open(os.environ["DSEC_RESULT_FILE"], "w") as file:
    json.dump({"reward": float(result.stdout == "42\\n")}, file)
"""


def as_json(value):
    """Return a value of the SDK as plain data. Bytes become their size and their digest."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, bytes):
        return f"{len(value)} bytes, {hashlib.sha256(value).hexdigest()[:16]}"
    return value


def keyed_args(key, **changes):
    args = DSecContainerRunArgs(
        "debian",
        job=JOB,
        key=key,
        replay=True,
        memory_limit_mb=256,
        cpu_cores_limit=1.5,
        env={"TOKEN": SECRET},
        secrets=[SECRET],
        labels={"task": "17"},
        shell_init="greeting=hello",
        command=["python3", "-m", "http.server", "80"],
        healthcheck=": </dev/tcp/localhost/80",
    )
    return dataclasses.replace(args, **changes)


def rollout_args(key):
    return DSecRolloutArgs(
        worker=DSecContainerRunArgs("debian"),
        command=["python3", "/loop.py"],
        files={"/loop.py": WORKER},
        sandbox=DSecContainerRunArgs("debian"),
        timeout=600,
        job=JOB,
        key=key,
        replay=True,
    )


def _use_commands(sandbox):
    yield sandbox.run_shell("echo $greeting $TOKEN; echo warning >&2; exit 3")
    yield sandbox.exec(["cat"], stdin=b"0123456789" * 60_000, cwd="/tmp", user="nobody")
    yield sandbox.run_shell("sleep 60", timeout=0.2)
    yield sandbox.run_shell("unshare --user true", env={"LANG": "C"}, merge_stderr=True)
    with sandbox.session(cwd="/tmp") as session:
        yield session.run_shell("count=1")
        yield session.run_shell("echo $count $PWD")
    with sandbox.spawn(["sh", "-c", "read line; echo $line; exit 5"]) as process:
        process.write("ping\n")
        yield process.stdout.readline()
        yield process.wait()


def _use_files(sandbox):
    sandbox.write_file("/task/note", "kept", mode=0o600)
    yield sandbox.read_file("/task/note")
    yield sandbox.stat("/task/note")
    with tempfile.TemporaryDirectory() as name:
        source = Path(name, "source")
        source.write_text("uploaded")
        source.chmod(0o644)
        yield sandbox.upload(source, "/task/copy")
        yield sandbox.download("/task/copy", Path(name, "target"))
        yield Path(name, "target").read_text()
    yield sandbox.list_dir("/task")
    sandbox.remove("/task/copy")
    try:
        sandbox.read_file("/task/copy")
    except FileNotFoundError as error:
        yield error.errno


def _use_the_rest(sandbox):
    yield sandbox.http("GET", 80, "/task/note")
    with sandbox.connect(80) as connection:
        connection.write("HEAD / HTTP/1.0\r\n\r\n")
        yield connection.read(12)
    yield sandbox.pause()
    sandbox.resume()
    with sandbox.fork(1)[0] as fork:
        yield fork.id
        yield fork.run_shell("cat /task/note")
    yield sandbox.verify("cat /task/note", paths=["/task"])
    yield sandbox.pack_diff("of-debian", exclude=["/task/note"])


def run_keyed_script(client):
    """Make calls of every usual kind on a keyed sandbox, stop it, and return what they gave."""
    with client.run_container(keyed_args("finished")) as sandbox:
        results = [sandbox.id, *_use_commands(sandbox), *_use_files(sandbox)]
        results += _use_the_rest(sandbox)
    return as_json(results)


def read_node(client):
    """Return all that a node tells of its sandboxes, their logs and its rollouts."""
    sandboxes = {info.id: info for info in client.list(include_ended=True)}
    rollouts = {info.key: info for info in client.list_rollouts()}
    return as_json(
        {
            "node_id": client.node_info().node_id,
            "sandboxes": sandboxes,
            "logs": {id: client.trajectory(id) for id in sandboxes},
            "rollouts": rollouts,
            "model_calls": {
                key: client.attach_rollout(info.id).model_calls() for key, info in rollouts.items()
            },
        }
    )


def read_store(client):
    """Return each image and layer in a node's store, with the layers that it is made of."""
    found = {}
    for info in client.list_images() + client.list_layers():
        layers = client.inspect_image(info.name).layers
        facts = [(x.digest, x.size_bytes, x.stored_bytes, x.prefetch_chunks) for x in layers]
        found[info.name] = {"info": info, "layers": facts}
    return as_json(found)
