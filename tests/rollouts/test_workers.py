"""Tests rollout workers, which run an agent's loop on the node and outlive their trainer."""

import contextlib
import dataclasses
import http.server
import json
import os
import signal
import threading
import time

import pytest

import libdsec
from libdsec import (
    AlreadyExists,
    Answer,
    DSecContainerRunArgs,
    DSecRolloutArgs,
    Forwarder,
    InvalidArgument,
    NotFound,
    RolloutLost,
    Unavailable,
)
from support.nodes import aether_of, wait_until
from support.signals import stopped

PRELUDE = """
import json, os, sys, urllib.error, urllib.request
import libdsec
from libdsec.sync import DSecClient

def post(path="/chat/completions", timeout=None, **fields):
    url = os.environ["OPENAI_BASE_URL"] + path
    try:
        return urllib.request.urlopen(url, json.dumps(fields).encode(), timeout).read().decode()
    except urllib.error.HTTPError as error:
        return error.code

def ask(text, **more):
    return json.loads(post(messages=[text], **more))["choices"][0]["message"]["content"]

def give(value):
    with open(os.environ["DSEC_RESULT_FILE"], "w") as file:
        json.dump(value, file)

client = DSecClient().open()
sandbox = client.attach(os.environ["DSEC_SANDBOX_ID"])
"""
PLAIN = DSecContainerRunArgs("debian")


def args_for(code, **more):
    fields = {"worker": PLAIN, "sandbox": PLAIN, "files": {"/loop.py": PRELUDE + code}} | more
    return DSecRolloutArgs(**{"command": ["python3", "/loop.py"]} | fields)


@pytest.fixture
def start(client, name):
    yield lambda code, **more: client.start_rollout(args_for(code, job=name, **more))
    for info in client.list_rollouts(job=name):
        client.attach_rollout(info.id).remove()


def test_calls_wait_for_a_trainer_and_are_kept_until_collected(client, start, name):
    code = "print('note'); give([sandbox.run_shell(ask(n * 'x')).stdout for n in (1, 3 << 20)])"
    rollout = start(code, key="k")
    first = rollout.next_call()
    assert (first.path, first.json()) == ("/v1/chat/completions", {"messages": ["x"]})
    with pytest.raises(TimeoutError):
        rollout.next_call(0.05)
    returned = start(code, key="k", replay=True)
    assert returned.next_call() == first and returned.info().waiting == 1
    attachment = {"token_ids": [*range(200_000)], "logprobs": [-0.1], 7: b"version"}
    returned.answer(first, Answer("echo one | tee /srv/a", attachment))
    with pytest.raises(AlreadyExists):
        rollout.answer(first, "echo late")
    result = client.attach_rollout(rollout.id[:10]).serve(lambda call: f"echo {len(call.body)}")
    assert (result.outcome, result.fault, result.log) == ("completed", None, "note\n")
    assert result.value == ["one\n", f"{(3 << 20) + 18}\n"]
    assert [(each.attachment, each.is_delivered) for each in result.calls] == [
        (attachment, True),
        (None, True),
    ]
    assert client.attach(rollout.sandbox_id).read_file("/srv/a") == b"one\n"
    with pytest.raises(AlreadyExists, match="another files"):
        start("", key="k", replay=True)
    assert rollout.collect() == result
    assert client.list(job=name) == client.list_rollouts(job=name) == []
    with pytest.raises(NotFound, match="collected"):
        start(code, key="k", replay=True)


def test_a_worker_can_drive_only_its_own_sandboxes(start, sandbox, client):
    code = """
def outcome(call):
    try:
        return call() and "ok" or "ok"
    except libdsec.DSecError as error:
        return type(error).__name__

Args, other = libdsec.DSecContainerRunArgs, ask("whose?")
own = client.run_container(Args("debian"))
worker = os.environ["HOSTNAME"]
create = lambda *image, **more: lambda: client.run_container(Args(*image, **more))
give({
    "ok": [*map(outcome, (own.stats, lambda: own.fork(1), lambda: client.trajectory(own.id)))],
    "InvalidArgument": [outcome(lambda: own.fork(1)), outcome(create("debian"))],
    "Unauthorized": [*map(outcome, (
        lambda: client.attach(other), lambda: client.inspect(other[:6]),
        lambda: client.attach(worker), lambda: client.trajectory(other),
        lambda: client.stop_job("any"), client.drain, client.list_images, client.list_rollouts,
        lambda: own.pack_diff("debian"), create("other"), create("debian", job="j"),
        libdsec.sync.Sandbox(libdsec.Sandbox(own._async._requester, other)).stop,
    ))],
    "4": [str(len(client.list()))],
    "404": [str(post("/../admin")), str(post("/load_lora_adapter"))],
    "1": [str(sandbox.run_shell(": </dev/tcp/127.0.0.1/8411").exit_code)],
})
"""
    result = start(code, max_sandboxes=3).serve(lambda call: sandbox.id)
    assert result.outcome == "completed", result.log
    assert all({*found} == {wanted} for wanted, found in result.value.items()), result.value
    assert sandbox.info().state == "running"


@pytest.mark.parametrize(
    ("code", "more", "outcome", "exit_code", "said"),
    [
        ("raise KeyError('bug')", {}, "crashed", 1, "KeyError: 'bug'"),
        ("", {"command": ["/missing"]}, "crashed", 127, ""),
        ("", {"command": "echo shell; sleep 60", "timeout": 2}, "timed_out", 137, "shell"),
    ],
)
def test_a_crash_is_the_environments_fault(start, code, more, outcome, exit_code, said):
    result = start(code, **more).wait()
    assert (result.outcome, result.fault, result.exit_code) == (outcome, "environment", exit_code)
    assert said in result.log


@pytest.mark.parametrize("victim", ["sandbox_id", "worker_id"])
def test_a_fault_of_the_platforms_is_never_a_result(node, client, start, victim):
    rollout = start("ask('')\ntry: sandbox.exec(['true'])\nexcept Exception: give(0)")
    call = rollout.next_call()
    os.kill(aether_of(node, client.attach(getattr(rollout.info(), victim))), signal.SIGKILL)
    rollout.answer(call, "go on")
    with pytest.raises(RolloutLost, match="aether died") as lost:
        rollout.wait()
    assert lost.value.retryable and len(lost.value.result.calls) == 1


def test_stopping(start):
    rollout = start("ask('')")
    rollout.next_call()
    rollout.stop()
    assert rollout.next_call() is None
    assert (rollout.wait().outcome, rollout.wait().fault) == ("stopped", "caller")


@pytest.mark.alone  # A worker that is held up for 3 s runs out of time.
def test_waiting_for_the_trainer_is_idle_time_and_not_the_workers(client, start, name):
    idle = dataclasses.replace(PLAIN, ttl_running_stop=0.5)
    ask = "curl() { python3 -Sc 'import urllib.request as u; u.urlopen(\"'$1'\", b\"{}\")'; }"
    command = f"{ask}; sleep 1; curl $OPENAI_BASE_URL/completions"
    rollout = start("", command=command, worker=idle, sandbox=idle, timeout=4)
    call = rollout.next_call(30)
    wait_until(lambda: {each.state for each in client.list(job=name)} == {"paused"})
    time.sleep(3)
    rollout.answer(call, "back")
    assert rollout.wait(30).outcome == "completed"


def test_a_busy_worker_is_not_taken_for_idle_after_a_stall_of_the_daemon(new_node):
    node = new_node()
    command = "touch /began; until [ -e /go ]; do sleep 0.05; done"
    idle = dataclasses.replace(PLAIN, ttl_running_stop=0.5)
    rollout = node.client.start_rollout(DSecRolloutArgs(command=command, worker=idle))
    [worker] = node.client.list()
    sandbox = node.client.attach(worker.id)
    wait_until(lambda: sandbox.run_shell("test -e /began").exit_code == 0)
    for _ in range(4):
        with stopped(node.pid):
            time.sleep(0.6)
        time.sleep(0.1)
        assert sandbox.info().state == "running"
    sandbox.write_file("/go", b"")
    assert rollout.wait(30).outcome == "completed"


def test_a_call_that_is_given_up_and_made_again_is_one_call(start):
    rollout = start("try: ask('a', timeout=0.1)\nexcept OSError: ask('sign')\ngive(ask('a'))")
    calls = [rollout.next_call(), rollout.next_call()]
    for call in calls:
        rollout.answer(call, f"answer {call.number}")
    result = rollout.wait(30)
    assert (result.value, len(result.calls)) == ("answer 0", 2)


def test_a_rollout_goes_on_through_restarts(new_node):
    node = new_node()
    code = """
waiting = "echo ran >> /tmp/count; until [ -e /tmp/go ]; do sleep 0.02; done; cat /tmp/count"
give([ask("x" * (2 << 20))[-3:], sandbox.run_shell(waiting).stdout, ask("again")])
"""
    rollout = node.client.start_rollout(args_for(code))
    call = rollout.next_call()
    node.restart()
    node.client.attach_rollout(rollout.id).answer(call, "y" * (5 << 20) + "end")
    node.restart()
    wait_until(lambda: node.client.attach(rollout.sandbox_id).run_shell("cat /tmp/count").stdout)
    node.restart()
    node.client.attach(rollout.sandbox_id).write_file("/tmp/go", "")
    result = node.client.attach_rollout(rollout.id).serve(lambda call: "last")
    assert result.value == ["end", "ran\n", "last"], result.log
    node.restart()
    assert node.client.attach_rollout(rollout.id).collect() == result
    assert not os.listdir(node.state / "rollouts")


@contextlib.contextmanager
def mock_inference_server(statuses):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            body = json.dumps(
                {"ids": [1, 2], "asked": request, "key": self.headers["Authorization"]}
            )
            is_stream = request.get("stream")
            self.send_response(statuses.pop(0))
            self.send_header(
                "Content-Type", "text/event-stream" if is_stream else "application/json"
            )
            self.end_headers()
            self.wfile.write((f"data: {body}\n\ndata: [DONE]\n\n" if is_stream else body).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


@pytest.mark.anyio
async def test_forwarding_to_an_inference_server(node, start, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    started = start("give([post(n=1), post(stream=True), post(n=3)])")
    with mock_inference_server([503, 200, 200, 400]) as url:
        policy = Forwarder(url, api_key="k", extra={"logprobs": True}, attach=lambda it: it)
        async with libdsec.DSecClient(node.address) as client:
            rollout = await client.attach_rollout(started.id)
            with pytest.raises(Unavailable, match="503"):
                await rollout.serve(policy)
            result = await rollout.serve(policy)
    plain, streamed, refused = result.value
    assert json.loads(plain) == result.calls[0].attachment
    assert json.loads(plain) == {
        "ids": [1, 2],
        "asked": {"n": 1, "logprobs": True},
        "key": "Bearer k",
    }
    assert streamed.endswith("data: [DONE]\n\n") and result.calls[1].attachment[0]["ids"] == [1, 2]
    assert refused == 400


def test_a_whole_answer_to_a_streamed_call_is_a_stream(start):
    tool_call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    response = {
        "choices": [{"index": 0, "message": {"tool_calls": [tool_call]}}],
        "usage": {"a": 1},
    }
    rollout = start("give(post(stream=True, stream_options={'include_usage': True}))")
    *chunks, done = rollout.serve(lambda call: response).value.strip().split("\n\n")
    first, usage = (json.loads(chunk.removeprefix("data: ")) for chunk in chunks)
    assert first["choices"][0]["delta"]["tool_calls"] == [{"index": 0, **tool_call}]
    assert (usage["usage"], done) == ({"a": 1}, "data: [DONE]")


@pytest.mark.parametrize(
    ("more", "error"),
    [
        ({"command": []}, InvalidArgument),
        ({"worker": None}, InvalidArgument),
        ({"worker": dataclasses.replace(PLAIN, key="k")}, InvalidArgument),
        ({"files": {"/etc": "a directory"}}, IsADirectoryError),
        ({"sandbox": dataclasses.replace(PLAIN, layers=["missing"])}, NotFound),
    ],
)
def test_a_start_that_fails_leaves_nothing(client, start, name, more, error):
    with pytest.raises(error):
        start("", **more)
    assert client.list(job=name) == client.list_rollouts(job=name) == []


def test_dsecctl_rollout(start, dsecctl, name):
    (rollout := start("ask('')", key="first")).next_call()
    assert dsecctl("rollout", "ls", "--job", name).stdout.split()[-4:] == [
        "waiting",
        "1",
        name,
        "first",
    ]
    assert dsecctl("rollout", "rm", rollout.id[:8]).stdout == f"{rollout.id}\n"
    assert dsecctl("rollout", "ls", "-q", "--job", name).stdout == ""


def test_the_trainers_forks_are_its_own_and_a_bad_attachment_is_refused(client, start):
    rollout = start("ask(''); give(len(client.list()))")
    call = rollout.next_call()
    with pytest.raises(InvalidArgument, match="unhashable"):
        rollout.answer(call, Answer("", {(0, 1): 2}))
    with client.attach(rollout.sandbox_id).fork(1)[0] as fork:
        rollout.answer(call, "")
        assert rollout.collect().value == 2
        assert fork.info().state == "running"


def test_a_worker_that_opens_its_client_while_no_daemon_runs_waits(new_node):
    node = new_node()
    late = "import time; time.sleep(1)\n" + PRELUDE + "give(1)"
    rollout = node.client.start_rollout(args_for("", files={"/loop.py": late}))
    wait_until(node.client.attach(rollout.info().worker_id).processes)
    node.stop(signal.SIGKILL)
    time.sleep(2.5)
    node.start()
    assert node.client.attach_rollout(rollout.id).wait(30).value == 1


def test_a_worker_can_verify_and_cannot_widen_the_network(start):
    code = """
def refused(work):
    try:
        work()
    except libdsec.Unauthorized:
        return True
rules = {"*": True}
args = libdsec.DSecContainerRunArgs("debian", network_rules=rules)
sandbox.set_network_rules({})
give([
    sandbox.verify("exit 3", paths=["/srv"]).exit_code,
    refused(lambda: sandbox.set_network_rules(rules)),
    refused(lambda: sandbox.verify("true", paths=[], network_rules=rules)),
    refused(lambda: client.run_container(args)),
])"""
    assert start(code).wait().value == [3, True, True, True]
