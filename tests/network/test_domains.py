"""Rules on names."""

import os

import dns.message
import pytest

from dsec.tools.harness.private_network import HOST, PRIVATE, WEB, WEB_6
from support.probes import ECHO, GREETER, events, output, reached
from support.trees import shell


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_curl_and_git_work_when_allowed_and_fail_at_once_when_not(online, scheme):
    commands = {
        f"curl -fsS {scheme}://open.web.test": "open",
        f"git clone -q {scheme}://git.web.test/repo && cat repo/file": "cloned\n",
    }
    allowed, denied = online({"*.web.test": True}), online({"other.test": True})
    assert {each: output(allowed, each) for each in commands} == commands
    assert [output(denied, each) for each in commands] == [None, None]
    assert [*events(denied, "denied_name")] == ["open.web.test", "git.web.test"]
    assert allowed.events() == []


def test_the_resolver_answers_only_allowed_names_and_asks_about_no_other(online, private_network):
    sandbox = online({"*.a.test": True, "no.a.test": False, "B.test.": True})
    names = "x.a.test x.y.a.test X.A.TEST b.test a.test xa.test no.a.test x.b.test"
    found = shell(sandbox, f"for each in {names}; do ! getent hosts $each >&2 || echo $each; done")
    assert found.split() == names.split()[:4]
    assert not {*names.split()[4:]} & {*private_network.queries}


def ask(sandbox, *questions):
    """Send each (name, type) to the sandbox's resolver, and wait for its answer."""
    script = """import socket, sys
with socket.socket(type=socket.SOCK_DGRAM) as resolver:
    for query in sys.argv[1:]:
        resolver.sendto(bytes.fromhex(query), ("198.18.0.1", 53))
        resolver.recv(999)"""
    queries = [dns.message.make_query(*each).to_wire().hex() for each in questions]
    assert sandbox.exec(["python3", "-c", script, *queries], timeout=30).exit_code == 0


def test_what_clients_ask_beside_an_allowed_name_records_no_event(online, private_network):
    sandbox = online({"open.web.test": True}, hostname="box.corp.test")
    private_network.queries.clear()
    ask(
        sandbox,
        *[("open.web.test", kind) for kind in ("A", "AAAA", "HTTPS", "MX")],
        ("_http._tcp.open.web.test", "SRV"),
        ("_8443._https.open.web.test", "HTTPS"),
        ("open.web.test.corp.test", "A"),
        ("10.113.0.203.in-addr.arpa", "PTR"),
        *[(name, "AAAA") for name in ("localhost", "box", "box.corp.test")],
    )
    shell(sandbox, "LOCALDOMAIN='one.test two.test' getent hosts open.web.test")
    shell(sandbox, "echo 'as HTTP/3 does' >/dev/udp/open.web.test/443")
    assert sandbox.events() == []
    assert {each for each in private_network.queries if each.endswith(".test")} <= {"open.web.test"}

    others = [
        ("_http._tcp.shut.web.test", "SRV"),
        ("_secret.open.web.test", "A"),
        ("open.web.test.elsewhere.test", "A"),
        ("shut.web.test.corp.test", "A"),
    ]
    ask(sandbox, *others)
    shell(sandbox, "echo other >/dev/udp/open.web.test/444")
    assert [*events(sandbox, "denied_name")] == [name for name, _ in others]
    assert [*events(sandbox, "denied_connection")] == ["open.web.test:444/udp"]


@pytest.mark.parametrize("rules", [{"open.web.test": True}, {"*": True, "shut.web.test": False}])
def test_an_allowed_name_opens_no_other_on_its_address(online, private_network, rules):
    tries = [
        "curl -fsS -H 'Host: shut.web.test' http://open.web.test",
        "curl -fsS --connect-to ::open.web.test: https://shut.web.test",
        f"curl -fsS --connect-to ::{WEB}: https://shut.web.test",
        f"curl -fsS --connect-to ::{WEB}: http://shut.web.test",
    ]
    assert [output(online({"*": True}), each) for each in tries] == ["shut"] * 4
    sandbox, private_network.requests[:] = online(rules), []
    assert [output(sandbox, each) for each in tries] == [None] * 4
    assert private_network.requests == []
    assert {"shut.web.test:80", "shut.web.test:443"} <= {*events(sandbox, "denied_connection")}


@pytest.mark.parametrize(
    "text",
    [
        "GET / HTTP/1.1|Host: open.web.test||GET / HTTP/1.1|Host: shut.web.test||",
        "GET / HTTP/1.1|Host: open.web.test|Host: shut.web.test||",
        "GET http://shut.web.test/ HTTP/1.1|Host: open.web.test||",
        "GET / HTTP/1.0||",
    ],
)
def test_no_second_host_gets_through(online, private_network, text):
    sandbox, private_network.requests[:] = online({"open.web.test": True}), []
    request = text.replace("|", "\r\n")
    script = "exec 3<>/dev/tcp/open.web.test/80; cat >&3; cat <&3"
    result = sandbox.run_shell(script, stdin=request, timeout=20)
    assert result.outcome != "timed_out" and "shut" not in result.stdout
    assert private_network.requests == ["open.web.test/"] * ("||GET" in text)


def test_other_protocols_need_a_rule_with_their_port(online):
    sandbox = online({f"db.test:{ECHO}": True, f"db.test:{GREETER}": True, "web.test": True})
    places = [("db.test", ECHO), ("db.test", ECHO + 1), ("web.test", ECHO), (WEB, ECHO)]
    assert reached(sandbox, *places) == places[:1]
    assert output(sandbox, f"cat </dev/tcp/db.test/{GREETER}") == "hello"


def test_a_bare_domain_refuses_other_protocols_at_once_unless_a_star_opens_them(online):
    talk = f"exec 3<>/dev/tcp/db.test/{ECHO}; echo SSH-2.0-probe >&3; head -1 <&3"
    assert output(sandbox := online({"db.test": True}), talk) is None
    assert events(sandbox, "denied_connection") == {f"db.test:{ECHO}": 1}
    assert output(online({"db.test": True, "*": True}), talk) == "SSH-2.0-probe\n"


def test_the_addresses_that_a_name_resolves_to_are_checked(online, private_network):
    private_network.names |= {"six.test": [WEB_6], "inner.x.test": [PRIVATE], "own.x.test": [HOST]}
    private_network.names["home.x.test"] = ["127.0.0.1"]
    places = [(name, ECHO) for name in ("six.test", "inner.x.test", "own.x.test", "home.x.test")]
    assert reached(online({f"*.test:{ECHO}": True}), *places) == places[:1]
    assert reached(online({"*": True}), *places) == places[:1]
    assert reached(online({f"{name}:{ECHO}": True for name, _ in places}), *places) == places[:2]


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_large_download_is_whole(online, private_network, scheme):
    private_network.put("open.web.test/large", content := os.urandom(20 << 20))
    sandbox = online({"open.web.test": True})
    shell(sandbox, f"curl -fsSo /large {scheme}://open.web.test/large")
    assert sandbox.read_file("/large") == content


def test_a_flood_of_names_leaves_a_bounded_record(online):
    sandbox = online({"*": False})
    shell(sandbox, "getent ahostsv4 $(seq -f name%g.test 400) || true")
    denied = events(sandbox, "denied_name")
    assert (len(denied), denied["(others)"]) == (257, 400 - 256)
