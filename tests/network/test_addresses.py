"""Rules on addresses, ports and protocols."""

import pytest

from dsec.tools.harness.private_network import HOST, HOST_6, OTHER, PRIVATE, WEB, WEB_6
from libdsec import InvalidArgument
from support.probes import ECHO, events, output, reached
from support.trees import shell

TCP, NEXT, UDP = (WEB, ECHO), (WEB, ECHO + 1), (WEB, ECHO, "udp")
TCP_6, UDP_6, ELSEWHERE = (WEB_6, ECHO), (WEB_6, ECHO, "udp"), (OTHER, ECHO)
PUBLIC = [TCP, NEXT, UDP, TCP_6, UDP_6, ELSEWHERE]
ALL = [*PUBLIC, (PRIVATE, ECHO), (HOST, ECHO), (HOST_6, ECHO), ("10.9.0.1", ECHO)]


def test_with_no_rules_there_is_only_loopback_and_no_gateway(new_node):
    node = new_node()
    with node.run() as sandbox:
        assert shell(sandbox, "tail -n +3 /proc/net/dev | cut -d: -f1").split() == ["lo"]
        assert (sandbox.info().address, node.gateway()) == (None, None)
        assert output(sandbox, "curl -s open.web.test") is None


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"*": False}, []),
        ({"*": True}, PUBLIC),
        ({"*/udp": True}, [UDP, UDP_6]),
        ({"*": True, f"{WEB}:{ECHO}": False, "::/0": False}, [NEXT, ELSEWHERE]),
        ({WEB: True}, [TCP, NEXT, UDP]),
        ({f"{WEB}:{ECHO}/tcp": True}, [TCP]),
        ({f"{WEB}:{ECHO + 1}-9000": True}, [NEXT]),
        ({f"[{WEB_6}]:{ECHO}/udp": True}, [UDP_6]),
        ({"2001:db8::/64": True}, [TCP_6, UDP_6]),
        ({"203.0.113.0/24": True, WEB: False}, [ELSEWHERE]),
        ({"10.0.0.0/8": True}, [(PRIVATE, ECHO)]),
        ({HOST: True, HOST_6: True}, [(HOST, ECHO), (HOST_6, ECHO)]),
    ],
    ids=str,
)
def test_a_sandbox_reaches_only_what_the_rules_allow(online, rules, expected):
    assert reached(online(rules), *ALL) == expected


def test_a_scan_for_mirrors_finds_only_what_is_allowed_and_is_recorded(online):
    scan = [*ALL, ("mirror.web.test", ECHO)]
    assert reached(online({"*": True}), *scan) == [*PUBLIC, scan[-1]]
    sandbox = online({f"{WEB}:{ECHO}/tcp": True, "pypi": True})
    assert reached(sandbox, *scan, ELSEWHERE) == [TCP]
    denied = events(sandbox, "denied_connection")
    assert len(denied) == len(ALL) - 1
    assert (denied[f"{OTHER}:{ECHO}"], denied[f"[{WEB_6}]:{ECHO}/udp"]) == (2, 1)
    assert [*events(sandbox, "denied_name")] == ["mirror.web.test"]


def test_root_cannot_change_its_link_or_pass_for_another(online):
    allowed, sandbox = online({WEB: True}), online({OTHER: True})
    sandbox.write_file(
        "/probe.py",
        f"""if True:
        import fcntl, socket, struct
        def tries(work):
            try:
                work()
            except OSError:
                return False
            return True
        def as_another():
            udp = socket.socket(type=socket.SOCK_DGRAM)
            udp.setsockopt(socket.IPPROTO_IP, 15, 1)  # IP_FREEBIND
            udp.bind(({allowed.info().address!r}, 0))
            udp.sendto(b"x", {TCP})
        def by_netlink():
            channel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
            link = struct.pack("BxHiII", 0, 0, socket.if_nametoindex("eth0"), 0, 1)
            channel.send(struct.pack("IHHII", 32, 16, 5, 0, 0) + link)
            if struct.unpack_from("i", channel.recv(999), 16)[0]:
                raise OSError
        print([tries(each) for each in (
            as_another,
            by_netlink,
            lambda: socket.socket(socket.AF_PACKET, socket.SOCK_RAW),
            lambda: socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW),
            lambda: socket.socket().setsockopt(socket.IPPROTO_IP, 19, 1),  # IP_TRANSPARENT
            lambda: fcntl.ioctl(socket.socket(), 0x8914, b"eth0".ljust(40, b"\\0")),
        )].count(True))""",
    )
    assert shell(sandbox, "python3 /probe.py") == "0\n"
    assert reached(sandbox, TCP, ELSEWHERE) == [ELSEWHERE]


def test_large_streams_arrive_whole_in_both_directions(online):
    script = f"""if True:
        import os, socket, threading
        data, connection = os.urandom(30 << 20), socket.create_connection({TCP})
        def send():
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
        threading.Thread(target=send).start()
        udp = socket.socket(type=socket.SOCK_DGRAM)
        udp.sendto(data[:9000], {TCP})
        echoed = connection.makefile("rb").read()
        print(echoed == data, udp.recvfrom(9999) == (data[:9000], {TCP}))"""
    assert online({WEB: True}).exec(["python3", "-c", script], timeout=60).stdout == "True True\n"


def test_odd_and_plentiful_traffic_harms_nobody(online):
    script = f"""if True:
        import socket
        for opcode in range(32):
            query = bytes([0, 0, opcode << 3, 0, 0, 1, *bytes(6), 1, 97, 0, 0, 6, 0, 1])
            socket.socket(type=socket.SOCK_DGRAM).sendto(query, ("198.18.0.1", 53))
        for udp in [socket.socket(type=socket.SOCK_DGRAM) for _ in range(600)]:
            udp.sendto(b"x", {TCP})
            udp.recv(1)
        connection = socket.create_connection({TCP})
        connection.send(b"!", socket.MSG_OOB)
        connection.send(b"after")
        print(connection.recv(9))"""
    assert online({WEB: True}).exec(["python3", "-c", script], timeout=30).stdout == "b'after'\n"


def test_one_sandbox_cannot_take_all_connections(online):
    greedy, other = online({WEB: True}), online({WEB: True})
    script = f"""if True:
        import socket, sys
        held = []
        try:
            while len(held) < 600:
                (connection := socket.create_connection({TCP})).send(b"x")
                connection.recv(1)
                held.append(connection)
        except ConnectionError:
            print(len(held), flush=True)
            sys.stdin.read()"""
    process = greedy.spawn(["python3", "-c", script])
    assert process.stdout.readline() == b"512\n"
    assert reached(other, TCP) == [TCP]
    assert events(greedy, "limit") == {"connections": 1}


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"pipy": True}, "this node has pypi"),
        ({"pipy": False}, "this node has pypi"),
        ({"https://a.test": True}, "TARGET"),
        ({"a.test": "yes"}, "True or False"),
        ({"a.test:0": True}, "1 to 65535"),
        ({"10.0.0.1/8": True}, "10.0.0.0/8"),
        ({"a.test/udp": True}, "only TCP"),
        ({"1.2.3.4 accept; flush ruleset": True}, "not a service"),
        ({"pypi": {"released_before": "soon"}}, "2024-06-01"),
        ({"pypi": {"withhold": ["a>=2"]}}, "name alone"),
        (["pypi"], "must map"),
    ],
    ids=str,
)
def test_a_bad_rule_names_its_cause_and_changes_nothing(create, online, rules, cause):
    with pytest.raises(InvalidArgument, match=cause):
        create(network_rules=rules)
    sandbox = online({WEB: True})
    with pytest.raises(InvalidArgument, match=cause):
        sandbox.set_network_rules(rules)
    assert sandbox.info().network_rules == {WEB: True}
