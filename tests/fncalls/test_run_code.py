"""`POST /run_code`, with SandboxFusion's own client, and with requests as verl sends them."""

import asyncio
import base64
import contextlib
import json
import os
import signal
import socket
import time
import tomllib
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from libdsec import DSecFnCallArgs, Unavailable
from libdsec.sync import DSecClient
from support.certificates import self_signed
from support.nodes import (
    free_address,
    named,
    node_cgroups,
    text_or_nothing,
    wait_until,
    write_config,
)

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


@pytest.fixture
def web_node(new_node):
    """Starts a node with one slot. `reconfigure` changes the table for the next daemon."""

    def start(stop_sandboxes_on_exit=True, **table):
        table = {"container_image": "debian", "address": free_address()} | table
        settings = {"fncall_slots": 1, "metrics_address": free_address()}
        settings["stop_sandboxes_on_exit"] = stop_sandboxes_on_exit
        node = new_node(run_code=table, **settings)
        node.web, node.url = table["address"], f"http://{table['address']}"

        def reconfigure(**changes):
            new_table = table | changes if changes else None
            same = tomllib.loads(node.config.read_text())
            write_config(node.config.parent, **same | {"run_code": new_table})

        node.reconfigure = reconfigure
        return node

    return start


def web_processes(node):
    directories = [path for path in node_cgroups(node.id) if path.endswith("-helpers")]
    pids = {pid for path in directories for pid in text_or_nothing(f"{path}/cgroup.procs").split()}
    return [int(pid) for pid in pids if "dsecd.run_code" in text_or_nothing(f"/proc/{pid}/cmdline")]


def end_sleeps(node):
    """Kill each `sleep` that runs on the node, so that the program which waits for it goes on."""
    for pid in named(node, "sleep"):
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


def printed(response):
    assert (response.status_code, response.json()["status"]) == (200, "Success"), response.text
    return response.json()["run_result"]["stdout"]


def assert_refused(node):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(node.web.split(":"))


def as_verl(node, code, timeout=10, **more):
    body = {"compile_timeout": timeout, "run_timeout": timeout, "code": code, "stdin": None}
    body |= {"memory_limit_MB": None, "language": "python", "files": {}, "fetch_files": []} | more
    return requests.post(f"{node.url}/run_code", json=body, timeout=2 * timeout + 10)


def test_sandbox_fusions_own_client_works(node):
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


def test_a_request_as_verl_sends_it_is_answered(node):
    assert as_verl(node, "print(input())", stdin="hi").json()["run_result"]["stdout"] == "hi\n"


def test_a_kill_for_memory_is_named(node):
    hog = as_verl(node, "x = b'x' * (99 << 20)", memory_limit_MB=32).json()
    assert (hog["status"], hog["run_result"]["return_code"]) == ("Failed", -9)
    assert hog["message"] == "The process was killed for exceeding the memory limit."
    assert hog["run_result"]["stderr"] == hog["message"] + "\n"
    child = as_verl(node, "tail /dev/zero; exit 1", language="bash", memory_limit_MB=32).json()
    assert child["message"] == "A child process was killed for exceeding the memory limit."
    other = as_verl(node, "import os; os.kill(os.getpid(), 9)").json()
    assert (other["message"], other["run_result"]["stderr"]) == ("", "")


def test_a_mistyped_image_or_layer_is_named_at_the_start(web_node):
    node = web_node(container_image="debain", layers=["debian", "nunpy"])

    def errors():
        return [each["event"].split(",")[0] for each in node.events() if each["level"] == "error"]

    wait_until(lambda: len(errors()) >= 2)
    assert errors() == ["run_code.container_image names debain", "run_code.layers names nunpy"]


def test_a_successful_runs_output_is_whole_and_a_failed_runs_is_shortened(node):
    assert printed(as_verl(node, "print('x' * (5 << 20))")) == "x" * (5 << 20) + "\n"
    flood = as_verl(node, "print('a' * (5 << 20) + 'z'); exit(1)").json()["run_result"]["stdout"]
    assert (len(flood), flood[0], flood[-2:]) == (1 << 20, "a", "z\n")


@pytest.mark.slow
def test_a_request_waits_in_the_queue_for_longer_than_its_caller_waits_for_a_byte(node):
    """With time limits of 1 s, verl gives up after 12 s of silence."""
    with ThreadPoolExecutor(20) as pool:
        slow = [pool.submit(as_verl, node, "import time; time.sleep(7)", 60) for _ in range(2)]
        wait_until(lambda: node.metric("dsec_fncalls_waiting") == 1)
        waiting = [pool.submit(as_verl, node, "print(1)", timeout=1) for _ in range(10)]
    assert [printed(each.result()) for each in slow + waiting] == ["", "", *["1\n"] * 10]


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


def test_a_request_outlasts_a_fault(node):
    node.client.drain()
    try:
        body = {"code": "print(1)", "language": "python"}
        held = requests.post(f"{node.url}/run_code", json=body, timeout=30, stream=True)
    finally:
        node.client.drain(False)
    assert printed(held) == "1\n"


@pytest.mark.parametrize(("max_wait_s", "status"), [(0, 504), (5, 200)])
def test_a_fault_that_outlasts_max_wait_is_never_a_result(web_node, max_wait_s, status):
    node = web_node(max_wait_s=max_wait_s)
    node.client.drain()
    response = as_verl(node, "print(1)")
    assert response.status_code == status and "draining" in response.text
    assert status == 504 or response.json()["status"] == "SandboxError"


def test_behind_a_balancer_a_pending_request_gets_504_when_the_node_shuts_down(web_node):
    node = web_node(max_wait_s=0)
    body = {"code": "import time; time.sleep(60)", "language": "python", "run_timeout": 90}
    with ThreadPoolExecutor() as pool:
        url = f"{node.url}/run_code"
        in_hand = [pool.submit(requests.post, url, json=body, timeout=60) for _ in range(2)]
        wait_until(lambda: node.metric("dsec_fncalls_waiting") == 1)
        time.sleep(5)  # past the time at which a heartbeat would have committed the status
        assert node.stop() == 0
    assert [each.result().status_code for each in in_hand] == [504, 504]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_no_request_is_lost_to_a_restart(web_node, number):
    node = web_node(stop_sandboxes_on_exit=False)
    [first_process] = web_processes(node)
    code = "import os; os.system('exec sleep 900'); print(input())"
    with ThreadPoolExecutor() as pool:
        in_flight = [pool.submit(as_verl, node, code, timeout=40, stdin=text) for text in "ab"]
        wait_until(lambda: node.metric("dsec_fncalls_waiting") == 1)
        node.stop(number)
        assert requests.get(f"{node.url}/v1/ping", timeout=30).json() == "pong"
        meanwhile = pool.submit(as_verl, node, "print('c')")
        node.start()
        wait_until(lambda: end_sleeps(node) or all(each.done() for each in in_flight))
    assert [printed(each.result()) for each in [*in_flight, meanwhile]] == ["a\n", "b\n", "c\n"]
    wait_until(lambda: first_process not in web_processes(node))
    assert printed(as_verl(node, "print('d')")) == "d\n"

    node.client.drain()  # so that nothing is left running
    assert node.stop() == 0
    assert_refused(node)
    assert node_cgroups(node.id) == []


def test_a_daemon_that_stops_for_good_during_calls_leaves_nothing(web_node):
    node = web_node()
    code = "import time; time.sleep(60)"
    with DSecClient(node.address, reconnect_timeout=0) as client, ThreadPoolExecutor() as pool:
        over_http = pool.submit(as_verl, node, code, timeout=99)
        direct = pool.submit(client.run_fncall, DSecFnCallArgs("debian", code, timeout=99))
        wait_until(lambda: node.metric("dsec_fncalls_waiting") == 1)
        assert node.stop() == 0, node.log.read_text()
        # It gets 504, or SandboxError if a heartbeat has already committed the status.
        response = over_http.result()
        assert response.status_code == 504 or response.json()["status"] == "SandboxError"
        assert isinstance(direct.exception(), Unavailable)
    assert_refused(node)
    assert node_cgroups(node.id) == [] and not (node.state / "layers").exists()


def test_a_process_that_dies_is_replaced_and_the_port_stays_open(web_node):
    node = web_node()
    [pid] = web_processes(node)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: pid not in web_processes(node))
    assert printed(as_verl(node, "print(1)")) == "1\n"


def test_a_restart_moves_the_address_or_closes_it(web_node):
    node = web_node()
    node.reconfigure(address=(address := free_address()))
    node.restart()
    assert_refused(node)
    node.web, node.url = address, f"http://{address}"
    assert printed(as_verl(node, "print(1)")) == "1\n"
    node.reconfigure()
    node.restart()
    assert_refused(node)
    wait_until(lambda: not web_processes(node))


def test_tls_and_a_token_that_is_in_no_url_and_can_be_replaced(web_node, tmp_path, monkeypatch):
    cert_file, key_file = self_signed(tmp_path)
    node = web_node(token=TOKEN, cert_file=cert_file, key_file=key_file)
    with pytest.raises(requests.ConnectionError):
        as_verl(node, "")
    node.url = f"https://{node.web}"
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", cert_file)
    monkeypatch.setenv("NETRC", str(netrc := tmp_path / "netrc"))

    def status_with(token):
        netrc.write_text(f"machine 127.0.0.1 login dsec password {token}\n")
        return as_verl(node, "").status_code

    new_token = "the-token-that-replaces-it"
    assert [status_with(TOKEN), status_with(new_token)] == [200, 401]
    node.reconfigure(token=[TOKEN, new_token])
    node.restart()
    assert [status_with(TOKEN), status_with(new_token)] == [200, 200]

    cert_file, key_file = self_signed(tmp_path, "renewed")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", cert_file)
    node.reconfigure(token=new_token, cert_file=cert_file, key_file=key_file)
    node.restart()
    assert [status_with(TOKEN), status_with(new_token)] == [401, 200]
    assert printed(as_verl(node, "import time; time.sleep(5); print(1)")) == "1\n"
    assert TOKEN not in node.log.read_text()


def test_bad_requests_are_refused(node):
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
    assert post(data=iter([b"{}"])) == post(data=bytes((64 << 20) + 1)) == 413
    with socket.create_connection(node.web.split(":"), timeout=30) as caller:
        caller.sendall(b"this is not HTTP\r\n\r\n")
        assert caller.recv(100).startswith(b"HTTP/1.1 400")
