"""The blocking client, and what both clients share."""

import multiprocessing
import os
import signal
import subprocess
import sys

import pytest

import libdsec
from libdsec import DSecContainerRunArgs, InvalidArgument, Unavailable, Unsupported, sync
from support.nodes import node_cgroups, wait_until

PREAMBLE = """
import os, sys, time
from libdsec import DSecContainerRunArgs
from libdsec.sync import DSecClient
"""


def start_script(body, *arguments):
    command = [sys.executable, "-Pc", PREAMBLE + body, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("name", ["DSecClient", "Sandbox"])
def test_both_clients_have_the_same_names(name):
    def public(module):
        return {each for each in dir(getattr(module, name)) if each[0] != "_"} - {"address"}

    assert public(sync) == public(libdsec)


def test_only_the_platforms_errors_are_retryable():
    errors = [getattr(libdsec, name) for name in libdsec.__all__]
    retryable = {each.__name__ for each in errors if getattr(each, "retryable", False)}
    assert retryable == {"SandboxLost", "RolloutLost", "Unavailable", "QuotaExceeded", "NoCapacity"}


def test_the_sdk_loads_none_of_the_node():
    with start_script("print({'dsec', 'trio', 'cffi', 'click'} & {*sys.modules})") as script:
        assert script.stdout.read() == "set()\n"


@pytest.mark.parametrize(
    ("address", "error", "cause"),
    [
        ("unix:///no/such.sock", Unavailable, "Start `dsecd`"),
        ("dsec.sock", InvalidArgument, "unix:///"),
        ("tls://127.0.0.1:1", Unavailable, "cannot reach a coordinator"),
    ],
)
def test_bad_addresses(address, error, cause):
    with pytest.raises(error, match=cause):
        sync.DSecClient(address).open()


def test_a_misspelt_option_is_a_type_error(sandbox):
    with pytest.raises(TypeError, match="timeuot"):
        sandbox.run_shell("true", timeuot=1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_children_use_the_parents_client(embedded_config):
    with sync.DSecClient.embedded(config=embedded_config) as client:
        sandbox = client.run_container(DSecContainerRunArgs("debian"))

        def work(name):
            assert all(sandbox.exec(["echo", name]).stdout == f"{name}\n" for _ in range(50))

        def child(name):
            work(name)
            client.close()

        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=child, args=[str(number)]) for number in range(4)]
        for process in processes:
            process.start()
        work("parent")
        for process in processes:
            process.join()
        assert [process.exitcode for process in processes] == [0] * 4
        work("after")


def test_ctrl_c_ends_the_command_and_the_client_goes_on(node, sandbox):
    body = """
sandbox = DSecClient(sys.argv[1]).open().attach(sys.argv[2])
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    sandbox.run_shell("sleep 900")
except KeyboardInterrupt:
    print(sandbox.exec(["pgrep", "-c", "sleep"]).stdout, end="")
"""
    with start_script(body, node.address, sandbox.id) as script:
        wait_until(lambda: sandbox.exec(["pgrep", "sleep"]).stdout)
        script.send_signal(signal.SIGINT)
        assert script.stdout.read() == "0\n"


def test_a_dead_client_leaves_nothing(node):
    body = """
client = DSecClient(sys.argv[1]).open()
sandbox = client.run_container(DSecContainerRunArgs("debian", ttl_running_stop=5))
sandbox.run_shell("echo; sleep 900", on_output=lambda *_: print(sandbox.id, flush=True))
"""
    with start_script(body, node.address) as script:
        sandbox = node.client.attach(script.stdout.readline().strip())
        script.kill()
    assert wait_until(lambda: sandbox.info().reason) == "ttl"
    wait_until(lambda: not any(sandbox.id in path for path in node_cgroups(node.id)))


def test_an_embedded_daemon_ends_with_its_killed_owner(embedded_config):
    body = """
client = DSecClient.embedded(config=sys.argv[1]).open()
client.run_container(DSecContainerRunArgs("debian"))
print(client.node_info().node_id, client.node_info().pid, flush=True)
time.sleep(900)
"""
    with start_script(body, embedded_config) as script:
        node_id, pid = script.stdout.readline().split()
        assert node_cgroups(node_id)
        script.kill()
    # Path.exists would raise PermissionError if the process went during the look.
    wait_until(lambda: not os.path.exists(f"/proc/{pid}/exe"))
    assert node_cgroups(node_id) == []


def test_an_embedded_daemon_does_not_inherit_the_last_ones_drain(embedded_config):
    with sync.DSecClient.embedded(config=embedded_config) as client:
        client.drain()
    with sync.DSecClient.embedded(config=embedded_config) as client:
        client.run_container(DSecContainerRunArgs("debian")).stop()


def test_embedded_says_why_it_cannot_start(tmp_path, monkeypatch):
    (tmp_path / "bad.toml").write_text("colour = 1")
    with pytest.raises(InvalidArgument, match="colour"):
        sync.DSecClient.embedded(config=tmp_path / "bad.toml").open()
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(Unsupported, match="sudo"):
        sync.DSecClient.embedded()
