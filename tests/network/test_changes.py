"""New rules, groups, and the node's own faults."""

import contextlib
import os
import signal
import socket
import subprocess

import pytest

from dsec.tools.harness.private_network import OTHER, WEB
from libdsec import AlreadyExists, InvalidArgument, Unavailable
from support.nodes import text_or_nothing, wait_until
from support.probes import ECHO, events, output, reached
from support.trees import shell

TCP, ELSEWHERE = (WEB, ECHO), (OTHER, ECHO)
FETCH = "curl -fsS open.web.test"
TALKER = """import socket, sys
connection = socket.socket(type=int(sys.argv[3]))
connection.connect((sys.argv[1], int(sys.argv[2])))
connection.settimeout(20)
for line in sys.stdin:
    try:
        connection.send(b"\\0")
        print("echo" if connection.recv(9) else "cut", flush=True)
    except ConnectionError:
        print("cut", flush=True)"""
SERVER = f"""import socket
server = socket.create_server(("", {ECHO}))
while connection := server.accept()[0]:
    connection.send(connection.recv(99))"""
SERVING = {"command": ["python3", "-c", SERVER], "healthcheck": "grep -q :1B58 /proc/net/tcp"}


def talker(sandbox, host, kind=1):
    process = sandbox.spawn(["python3", "-c", TALKER, host, str(ECHO), str(kind)])

    def talk():
        process.write(b"\n")
        return process.stdout.readline().decode().strip()

    assert talk() == "echo"
    return talk


def test_set_up_can_be_online_and_solving_offline(create):
    sandbox = create()
    assert output(sandbox, FETCH) is None
    sandbox.set_network_rules({"open.web.test": True})
    assert output(sandbox, FETCH) == "open"
    sandbox.set_network_rules({})
    assert output(sandbox, FETCH) is None
    assert sandbox.info().network_rules == {}
    sandbox.stop()
    assert [*events(sandbox, "denied_name")] == ["open.web.test"]


def test_a_change_cuts_the_open_connections_that_it_denies(online):
    sandbox = online({WEB: True, OTHER: True, f"db.test:{ECHO}": True})
    talks = [talker(sandbox, *each) for each in ([OTHER], [WEB], [WEB, 2], ["db.test"])]
    sandbox.set_network_rules({OTHER: True})
    assert [talk() for talk in talks] == ["echo", "cut", "cut", "cut"]


def test_equal_rules_are_not_shared_rules(online):
    first, second = online({WEB: True}), online({WEB: True})
    for port in range(1, 80):  # more than the router keeps chains for
        first.set_network_rules({f"{OTHER}:{port}-{ECHO}": True})
    assert [reached(each, TCP, ELSEWHERE) for each in (first, second)] == [[ELSEWHERE], [TCP]]


def test_a_paused_sandbox_takes_rules_and_its_forks_inherit_them(online):
    (sandbox := online({OTHER: True})).pause()
    sandbox.set_network_rules({WEB: True})
    with sandbox.fork(1)[0] as fork:
        assert fork.info().address != sandbox.info().address
        assert [reached(each, TCP, ELSEWHERE) for each in (sandbox, fork)] == [[TCP], [TCP]]


def test_only_a_group_reaches_its_members(create):
    service = create(group="task", aliases=["db"], **SERVING)
    places = [("db", ECHO), (service.info().address, ECHO)]
    agent = create(group="task")
    assert reached(agent, *places, TCP) == places
    strangers = [
        create(group="other"),
        create(group="task", job="another"),
        create(network_rules={"*": True, "198.19.0.0/16": True}),
    ]
    assert [reached(each, *places) for each in strangers] == [[], [], []]
    with pytest.raises(AlreadyExists, match="'db'"):
        create(group="task", aliases=["db"])
    with pytest.raises(InvalidArgument, match="need a group"):
        create(aliases=["db"])
    service.stop()
    create(group="task", aliases=["db"], **SERVING)
    assert reached(agent, places[0]) == places[:1]


def test_a_group_pauses_and_idles_as_one(create):
    service = create(group="idle", aliases=["db"], ttl_running_stop=5, **SERVING)
    agent = create(group="idle", ttl_running_stop=5)
    shell(agent, "sleep 6")
    agent.pause()
    assert service.info().state == "paused"
    assert reached(agent, ("db", ECHO))
    wait_until(lambda: service.info().reason == agent.info().reason == "ttl")


def test_rules_work_and_hold_while_the_daemon_is_away(new_node, private_network):
    node = new_node(stop_sandboxes_on_exit=False)
    node.run(group="g", aliases=["db"], **SERVING)
    sandbox = node.run(network_rules={WEB: True, "open.web.test": True}, group="g")
    script = f"""exec 3<>/dev/tcp/{WEB}/{ECHO}; echo open
        until {FETCH}/go; do sleep 0.05; done
        echo kept >&3; head -1 <&3; curl -s {OTHER} || echo refused; {FETCH}/done"""
    sandbox.spawn(["bash", "-c", f"{{ {script}; }} >/seen"])
    wait_until(lambda: "open.web.test/go" in private_network.requests)
    node.stop(signal.SIGKILL)
    private_network.put("open.web.test/go", b"")
    wait_until(lambda: "open.web.test/done" in private_network.requests)
    node.start()
    sandbox = node.client.attach(sandbox.id)
    assert sandbox.read_file("/seen") == b"open\nkept\nrefused\n"
    assert events(sandbox, "denied_connection") == {f"{OTHER}:80": 1}
    assert reached(sandbox, TCP, ELSEWHERE, ("db", ECHO)) == [TCP, ("db", ECHO)]
    sandbox.set_network_rules({OTHER: True})
    assert reached(sandbox, TCP, ELSEWHERE) == [ELSEWHERE]


@pytest.mark.parametrize("with_the_daemon", [False, True])
def test_a_gateway_that_dies_is_the_nodes_fault_and_is_restarted(new_node, with_the_daemon):
    node = new_node(stop_sandboxes_on_exit=False)
    sandbox = node.run(network_rules={WEB: True, "open.web.test": True})
    gateway = node.gateway()
    assert "CapEff:\t0000000000000000" in text_or_nothing(f"/proc/{gateway}/status")
    if with_the_daemon:
        node.stop(signal.SIGKILL)
        os.kill(gateway, signal.SIGKILL)
        node.start()
        sandbox = node.client.attach(sandbox.id)
    else:
        process = sandbox.spawn(["bash", "-c", f"read; {FETCH}"])
        os.kill(gateway, signal.SIGKILL)
        process.close_stdin()
        with pytest.raises(Unavailable, match="gateway died"):
            process.wait()
        sandbox.set_network_rules(sandbox.info().network_rules)  # it waits for the next
    assert (output(sandbox, FETCH), reached(sandbox, TCP, ELSEWHERE)) == ("open", [TCP])


def test_the_hosts_network_is_untouched_and_its_firewall_applies(new_node, private_network):
    def on_the_host(script):
        return subprocess.check_output(
            [*private_network.on_the_host, "sh", "-ec", script], text=True
        )

    state = "ip -o link; ip route; nft list ruleset; cat /proc/sys/net/ipv4/ip_forward"
    before, sandbox = on_the_host(state), new_node().run(network_rules={"*": True})
    assert on_the_host(state) == before
    chains = f"""chain f {{ type filter hook forward priority 0; policy drop; }}
        chain o {{ type filter hook output priority 0; ip daddr {OTHER} reject; }}"""
    on_the_host(f"echo 'table inet own {{ {chains}\n}}' | nft -f -")
    try:
        assert reached(sandbox, TCP, ELSEWHERE) == [TCP]
    finally:
        on_the_host("nft flush ruleset")
    assert reached(sandbox, TCP, ELSEWHERE, ("10.9.0.10", ECHO)) == [TCP, ELSEWHERE]


def test_stopped_sandboxes_leave_nothing(new_node):
    node = new_node()

    def use():
        with node.run(network_rules={"*": True}, group="g") as sandbox:
            talker(sandbox, WEB), talker(sandbox, WEB, 2), reached(sandbox, ("10.9.0.10", ECHO))
        node.wait_for_cleanup()

    def held():
        links = ["nsenter", f"--net=/proc/{node.gateway()}/fd/4", "ip", "-o", "link"]
        listed = subprocess.run(["ls", "-l", f"/proc/{node.gateway()}/fd"], capture_output=True)
        sockets = listed.stdout.count(b"socket:")
        return subprocess.check_output(links).count(b"\n"), sockets

    use()
    wait_until(lambda: held()[0] == 1)
    before = node.footprint(), held()
    use(), use()
    wait_until(lambda: (node.footprint(), held()) == before)
    assert [*node.state.glob("network/events/*")] == []


def test_the_first_link_on_a_node_with_over_a_thousand_open_files(new_node):
    node = new_node()
    with contextlib.ExitStack() as stack:
        for _ in range(1100):
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect(str(node.socket))
        wait_until(lambda: len(os.listdir(f"/proc/{node.pid}/fd")) > 1100)
        assert reached(node.run(network_rules={WEB: True}), TCP, ELSEWHERE) == [TCP]


def test_the_command_line(dsecctl):
    id = dsecctl("create", "--allow", "*.web.test", "--deny", "shut.web.test", "debian").stdout[:12]
    assert dsecctl("exec", id, "curl", "-s", "open.web.test", "shut.web.test").stdout == "open"
    assert dsecctl("network", id).returncode == 0
    assert dsecctl("exec", id, "curl", "-s", "open.web.test").stdout == ""
    assert dsecctl("stop", id).returncode == 0
    listed = [line.split()[-1] for line in dsecctl("events", id).stdout.splitlines()]
    assert listed == ["SUBJECT", "shut.web.test", "open.web.test"]
