"""The HTTP gateway, with SandboxFusion's own client, and with requests as verl sends them."""

import asyncio
import base64
import json
import socket
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from dsec.dsecd import config
from libdsec import InvalidArgument
from support.nodes import free_address, wait_until

with warnings.catch_warnings(action="ignore"):  # it uses pydantic's old names
    import sandbox_fusion

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TOKEN = "a-token-for-the-tests"
CHECKED_SHELL = {"source": "main.sh", "run": ["bash", "main"]}
CHECKED_SHELL["compile"] = ["bash", "-c", "bash -n main.sh && cp main.sh main"]


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="module")
def node(start_node):
    table = {"container_image": "debian", "address": (address := free_address()), "token": TOKEN}
    settings = {"languages": {"go": CHECKED_SHELL}, "metrics_address": free_address()}
    with start_node(run_code=table, fncall_slots=1, **settings) as node:
        node.web, node.url = address, f"http://user:{TOKEN}@{address}"
        yield node


def as_verl(node, code, timeout=10, **more):
    body = {"compile_timeout": timeout, "run_timeout": timeout, "code": code, "stdin": None}
    body |= {"memory_limit_MB": None, "language": "python", "files": {}, "fetch_files": []} | more
    return requests.post(f"{node.url}/run_code", json=body, timeout=2 * timeout + 10)


def test_the_sandbox_fusion_client(node):
    def run(code, language="python", **more):
        request = sandbox_fusion.RunCodeRequest(code=code, language=language, **more)
        return sandbox_fusion.run_code(request, node.url, max_attempts=1)

    files = {"in/a": base64.b64encode(b"\xff").decode(), "skipped": None}
    copied = run(
        "cat in/a - >out; echo é", "bash", stdin="!", files=files, fetch_files=["out", "no"]
    )
    assert (copied.status.value, copied.run_result.stdout) == ("Success", "é\n")
    assert {name: base64.b64decode(text) for name, text in copied.files.items()} == {
        "out": b"\xff!"
    }

    def step(result):
        return result and (result.status.value, result.return_code)

    failures = [
        (run("exit(3)"), None, ("Finished", 3)),
        (run("import os; os.abort()"), None, ("Finished", -6)),
        (run("while 1: pass", run_timeout=0.2), None, ("TimeLimitExceeded", None)),
        (run("if", "go"), ("Finished", 2), None),
        (run("exit 4", "go"), ("Finished", 0), ("Finished", 4)),
    ]
    for response, *steps in failures:
        assert response.status.value == "Failed"
        assert [step(response.compile_result), step(response.run_result)] == steps
    request = sandbox_fusion.RunCodeRequest(code="print(1)", language="python")
    assert (
        asyncio.run(sandbox_fusion.run_code_async(request, node.url, 1)).run_result.stdout == "1\n"
    )


def test_verls_request(node):
    assert as_verl(node, "print(input())", stdin="hi").json()["run_result"]["stdout"] == "hi\n"
    hog = as_verl(node, "x = b'x' * (99 << 20)", memory_limit_MB=32)
    assert (hog.status_code, hog.json()["status"]) == (200, "Failed")


def test_overload_is_answered_with_504_in_time(node):
    with ThreadPoolExecutor(30) as pool:
        code = "import time; time.sleep(0.5); print(1)"
        responses = [*pool.map(lambda _: as_verl(node, code, timeout=1), range(30))]
    assert {each.status_code for each in responses} == {200, 504}
    assert {each.json()["status"] for each in responses if each.ok} == {"Success"}


def test_the_work_of_callers_that_have_gone_is_dropped(node):
    body = json.dumps({"code": "sleep 99", "language": "bash", "run_timeout": 99})
    head = f"POST /run_code HTTP/1.1|Host: x|Authorization: Bearer {TOKEN}|"
    head += f"Content-Length: {len(body)}||"
    callers = [socket.create_connection(node.web.split(":")) for _ in range(5)]
    for each in callers:
        each.sendall((head.replace("|", "\r\n") + body).encode())
    wait_until(lambda: node.metric("dsec_fncalls_waiting") == 4)
    for each in callers:
        each.close()
    assert as_verl(node, "").json()["status"] == "Success"


def test_the_platforms_faults_are_504(node):
    node.client.drain()
    try:
        assert as_verl(node, "").status_code == 504
    finally:
        node.client.drain(False)


def test_a_stopping_daemon_answers_504(new_node):
    table = {"container_image": "debian", "address": free_address()}
    node = new_node(run_code=table, metrics_address=free_address())
    node.url = f"http://{table['address']}"
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(as_verl, node, "import time; time.sleep(9)")
        wait_until(lambda: node.metric("dsec_fncall_lanes"))
        assert node.stop() == 0
    assert asked.result().status_code == 504


def test_bad_requests(node):
    def post(url=node.url, **options):
        return requests.post(f"{url}/run_code", timeout=30, **options).status_code

    good = {"code": "", "language": "python"}
    assert (
        post(f"http://{node.web}", json=good) == post(f"http://u:no@{node.web}", json=good) == 401
    )
    assert post(json=good, headers={"Origin": "http://a.test"}) == 403
    bad = [{"code": 1}, {"language": "cobol"}, {"files": {"../x": ""}}, {"files": {"x": "a"}}]
    assert {post(data="[" * 99999), *(post(json=good | each) for each in bad)} == {422}
    assert as_verl(node, "", language="cpp").json()["status"] == "SandboxError"
    assert requests.get(f"http://{node.web}/v1/ping", timeout=30).json() == "pong"


def test_beyond_loopback_it_needs_a_token():
    table = b'[run_code]\ncontainer_image = "debian"\n'
    assert config.parse(table).run_code.address == ("127.0.0.1", 8080)
    with pytest.raises(InvalidArgument, match="token is needed"):
        config.parse(table + b'address = "0.0.0.0:8080"')
