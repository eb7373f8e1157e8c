"""A rollout's worker serves OpenAI's and Anthropic's own client packages, with no settings."""

import http.server
import json
import threading
from pathlib import Path

import pytest

from libdsec import DSecContainerRunArgs, DSecRolloutArgs, Forwarder, ModelCall
from libdsec.model_calls import encode_answer

pytestmark = [pytest.mark.framework("model-clients"), pytest.mark.timeout(300)]

LOOP = Path(__file__).with_name("programs") / "model_clients.py"
TEXT = "héllo\n\nworld"
ARGUMENTS = {"command": "ls 'é'"}
FUNCTION = {"name": "bash", "arguments": json.dumps(ARGUMENTS)}
CALLS = [{"id": "1", "type": "function", "function": FUNCTION}]
CHOICE = {"index": 0, "message": {"role": "assistant", "tool_calls": CALLS}}
WITH_A_TOOL = {
    "chat/completions": {"id": "1", "choices": [CHOICE | {"finish_reason": "tool_calls"}]},
    "messages": {
        "id": "1",
        "type": "message",
        "role": "assistant",
        "model": "policy",
        "content": [
            {"type": "thinking", "thinking": "Let me look.", "signature": "signed"},
            {"type": "tool_use", "id": "2", "name": "bash", "input": ARGUMENTS},
        ],
        "stop_reason": "tool_use",
        "usage": {"input_tokens": 3, "output_tokens": 5},
    },
}
SEEN = dict.fromkeys(["chat", "chat stream", "message", "message stream"], TEXT) | {
    "chat tool": ARGUMENTS,
    "message tool": ARGUMENTS,
    "thinking": ["Let me look.", "signed"],
    "ending": ["tool_use", 3, 5],
    "count": 7,
    "other route": 404,
}


def policy(call):
    if call.route == "messages/count_tokens":
        return {"input_tokens": 7}
    return TEXT if call.json()["messages"][0]["content"] == "text" else WITH_A_TOOL[call.route]


@pytest.fixture
def node(new_node):
    return new_node()


@pytest.fixture
def rollout(client, environment):
    layer = client.build_layer(environment, "model-clients", at="/clients").name
    env = {"PYTHONPATH": "/clients", "ANTHROPIC_API_KEY": "the-workers-own-key"}
    worker = DSecContainerRunArgs("debian", layers=[layer], env=env)
    files = {"/loop.py": LOOP.read_text()}
    return client.start_rollout(DSecRolloutArgs(worker, ["python3", "/loop.py"], files=files))


def test_a_policys_answers_reach_both_clients_whole_or_as_streams(rollout, node):
    rollout.serve(policy)
    node.restart()
    assert b"the-workers-own-key" not in (node.state / "rollouts" / rollout.id).read_bytes()
    result = node.client.attach_rollout(rollout.id).collect()
    assert result.value == SEEN, result.log
    version = {"anthropic-version": "2026-10-21"}  # as this release of the client sends it
    with_betas = version | {"anthropic-beta": "one,two"}
    assert [x.headers for x in result.calls] == [{}, {}, {}, version, version, with_betas, version]


def test_a_forwarder_passes_the_headers_on_with_its_own_key(rollout):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            requests.append((self.path, self.headers, json.loads(body)))
            call = ModelCall("server", 0, "POST", self.path, body, 0)
            fields, answer = encode_answer(call, policy(call))
            self.send_response(200)
            self.send_header("Content-Type", fields["content_type"])
            self.end_headers()
            self.wfile.write(answer[: fields["size"]])

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        rollout.serve(Forwarder(url, api_key="trainers", extra={"logprobs": True}))
        server.shutdown()
    result = rollout.collect()
    assert result.value == SEEN, result.log
    (path, headers, body), (_, _, count) = requests[-2:]
    assert (path, headers["anthropic-beta"]) == ("/v1/messages", "one,two")
    assert (headers["x-api-key"], body["logprobs"]) == ("trainers", True)
    assert "logprobs" not in count
