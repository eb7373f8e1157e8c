"""Tests how `Forwarder` treats an inference server that fails after it has sent HTTP 200."""

import http.server
import json
import threading

import pytest

from libdsec import DSecContainerRunArgs, DSecRolloutArgs, Forwarder, ModelCall, Unavailable

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
DONE = "data: [DONE]\n\n"


def events(*documents):
    return "".join(f"data: {json.dumps(each)}\n\n" for each in documents)


def named_events(*documents):
    return "".join(
        f"event: {each['type']}\r\ndata:{json.dumps(each)}\r\n\r\n" for each in documents
    )


def chunk(text, finish_reason=None, index=0):
    choice = {"index": index, "delta": {"content": text}, "finish_reason": finish_reason}
    return {"choices": [choice]}


def error(code, message="EngineCore encountered an issue"):
    return {"error": {"message": message, "type": "SomeError", "code": code}}


def text_delta(text):
    return {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}}


def response_event(kind, **response):
    return {"type": f"response.{kind}", "response": {"error": None} | response}


WHOLE = events(chunk("half"), chunk(" and half", "stop")) + DONE
START, STOP = {"type": "message_start"}, {"type": "message_stop"}
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
CREATED = response_event("created", status="in_progress")


@pytest.fixture
def server(monkeypatch):
    """Run a server that sends `replies` in order. Each is a body to send under 200, or a status."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            reply = server.replies.pop(0)
            status, body = (reply, "{}") if isinstance(reply, int) else (200, reply)
            self.send_response(status)
            is_json = body.startswith("{")
            self.send_header("Content-Type", "application/json" if is_json else "text/event-stream")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "*")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def forward(server, path, *replies, **options):
    server.replies = [*replies]
    return Forwarder(server.url, **options)(ModelCall("rollout", 0, "POST", path, b"{}", 0))


FAILURES = {
    "an error in mid-stream": (CHAT, events(chunk("half"), error(500)) + DONE),
    "one that calls itself a bad request": (CHAT, events(chunk("half"), error(400)) + DONE),
    "an error before any output": (CHAT, events(error(500)) + DONE),
    "a rate limit in a stream": (CHAT, events(error(429)) + DONE),
    "a flat error object": (CHAT, events(chunk("a"), {"object": "error", "code": 500}) + DONE),
    "an error event in plain text": (CHAT, f"{events(chunk('a', 'stop'))}event: error\ndata: x"),
    "an aborted choice": (CHAT, events(chunk("half"), chunk("", "abort")) + DONE),
    "no last event": (CHAT, events(chunk("half"))),
    "half a chunk": (CHAT, WHOLE[:30] + "\n\n" + DONE),
    "no finish reason": (CHAT, events(chunk("a", "stop"), chunk("b", index=1)) + DONE),
    "no chunk": (CHAT, DONE),
    "an error body": (CHAT, json.dumps(error(503))),
    "an error body in plain text": (CHAT, '{"error": "the engine is loading"}'),
    "an aborted completion": ("/v1/completions", json.dumps(chunk("half", "abort"))),
    "half a body": (CHAT, json.dumps(chunk("whole", "stop"))[:30]),
    "no body": (CHAT, ""),
    "a proxy's page": (CHAT, "<html>Please sign in</html>"),
    "a redirect": (CHAT, 307),
    "embeddings: an error body": ("/v1/embeddings", json.dumps(error(500))),
    "messages: an error event": (MESSAGES, named_events(START, OVERLOADED, STOP)),
    "messages: an error body": (MESSAGES, json.dumps(OVERLOADED)),
    "messages: text like the end": (MESSAGES, named_events(START, text_delta("message_stop"))),
    "responses: failed": (RESPONSES, named_events(CREATED, response_event("failed", **error(0)))),
    "responses: an error event": (
        RESPONSES,
        named_events(CREATED, {"type": "error", "code": None}, response_event("completed")),
    ),
    "responses: cancelled": (RESPONSES, '{"status": "cancelled", "error": null}'),
}


@pytest.mark.parametrize(("path", "reply"), FAILURES.values(), ids=FAILURES)
def test_a_failure_is_never_an_answer(server, path, reply):
    with pytest.raises(Unavailable, match="the inference server"):
        forward(server, path, reply)


@pytest.mark.parametrize(
    ("path", "reply"),
    [
        (CHAT, f": keep-alive\n\n{WHOLE}"),
        (CHAT, events(chunk(events(error(500))), chunk("abort", "length"), {"choices": []}) + DONE),
        (CHAT, 'data: {"choices":\ndata: [{"finish_reason": "stop"}]}\n\ndata: [DONE]'),
        (CHAT, json.dumps(chunk('{"error": 1}', "tool_calls") | {"error": None})),
        (f"{MESSAGES}?beta=true", named_events(START, text_delta("error"), STOP) + DONE),
        (RESPONSES, named_events(CREATED, response_event("incomplete", status="incomplete"))),
    ],
)
def test_a_whole_answer_passes_whatever_the_model_says(server, path, reply):
    answer = forward(server, path, reply, attach=bool)
    assert (answer.status, answer.body, answer.attachment) == (200, reply.encode(), True)


def test_a_refusal_inside_a_stream_goes_to_the_worker_if_the_server_is_well(server):
    too_long = events(refusal := error(400, "The input is longer than the context")) + DONE
    answer = forward(server, CHAT, too_long, too_long, attach=bool)
    assert (answer.status, json.loads(answer.body), answer.attachment) == (400, refusal, None)

    dying = events(error(400)) + DONE
    with pytest.raises(Unavailable, match="500"):
        forward(server, CHAT, dying, 500)
    assert forward(server, CHAT, dying, WHOLE).body == WHOLE.encode()


def test_the_call_goes_on_waiting_when_the_server_dies_in_mid_stream(client, server):
    loop = """import os, urllib.request
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
print(urllib.request.urlopen(url, b'{"stream": true}').read().decode(), end="")"""
    args = DSecRolloutArgs(worker=DSecContainerRunArgs("debian"), command=["python3", "-c", loop])
    rollout, policy = client.start_rollout(args), Forwarder(server.url)
    server.replies = [events(chunk("half"), error(500)) + DONE, WHOLE]
    try:
        with pytest.raises(Unavailable, match="EngineCore"):
            rollout.serve(policy)
        assert [call.response for call in rollout.model_calls()] == [None]
        result = rollout.serve(policy)
        assert (result.outcome, result.log, len(result.calls)) == ("completed", WHOLE, 1)
    finally:
        rollout.remove()
