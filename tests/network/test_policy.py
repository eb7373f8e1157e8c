"""What rules mean, with no packet sent: these addresses are not the tests' own."""

import ipaddress

import hypothesis
import pytest
from hypothesis import strategies as st

from dsec.dsecd.gateway import preambles
from dsec.isolation.network import firewall
from dsec.isolation.network.rules import Rules
from libdsec import InvalidArgument

CLOSED = """169.254.169.254 fd00:ec2::254 100.100.100.200 fe80::1 127.0.0.1 ::1 0.0.0.0 10.1.2.3
    172.31.0.1 192.168.0.1 224.0.0.1 255.255.255.255 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::1
    198.19.0.2 168.63.129.16""".split()  # noqa: SIM905


def allows(rules, address):
    """The chain that the kernel is given has to agree."""
    rules, address = Rules(rules), ipaddress.ip_address(address)
    verdict = any(each.allows for each in rules.for_address(address, 80, "tcp")[:1])
    lines = [line.split() for line in firewall.chain_of(rules).splitlines()[:-1]]
    matching = [words for words in lines if address in ipaddress.ip_network(words[2])]
    assert verdict == any(words[-1] == "accept" for words in matching[:1])
    return verdict


@pytest.mark.parametrize("address", CLOSED)
def test_private_and_link_local_addresses_are_closed_unless_named(address):
    assert not allows({"*": True}, address)
    assert not allows({"0.0.0.0/0": True, "::/0": True}, address)
    assert allows({address: True}, address)


def test_public_addresses_are_open_under_a_star():
    assert all(allows({"*": True}, each) for each in ("1.1.1.1", "172.32.0.1", "2606:4700::1"))


@pytest.mark.parametrize(
    ("rules", "address", "expected"),
    [
        ({"*.a.test": True}, "10.0.0.1", False),
        ({"*.a.test": True, "10.0.0.0/8": True}, "10.0.0.1", True),
        ({"b.a.test": True}, "10.0.0.1", True),
        ({"b.a.test": True}, "169.254.169.254", False),
        ({"b.a.test": True, "*": True}, "fe80::1", False),
        ({"b.a.test": True}, "fd00:ec2::254", False),
        ({"b.a.test": True}, "100.100.100.200", False),
        ({"b.a.test": True, "1.1.1.0/24": False}, "1.1.1.1", False),
    ],
)
def test_where_an_allowed_name_may_lead(rules, address, expected):
    [rule] = (rules := Rules(rules)).for_name("b.a.test")
    assert rules.lets_name_lead_to(rule, ipaddress.ip_address(address), 80) == expected


@hypothesis.settings(max_examples=500)
@hypothesis.given(st.text("0123456789.:/*[]-% ;\natcpudé", max_size=20) | st.text())
def test_no_text_of_a_rule_reaches_the_firewall(key):
    try:
        chain = firewall.chain_of(Rules({key: True}))
    except InvalidArgument:
        return
    assert all(line.endswith(("accept", "goto deny")) for line in chain.splitlines())
    assert not {*chain} & {*';"{}%#'}


def hello_for(*names):
    def vector(size, data):
        return len(data).to_bytes(size) + data

    listed = b"".join(b"\0" + vector(2, name) for name in names)
    extensions = vector(2, bytes(2) + vector(2, vector(2, listed)))
    return b"\1" + vector(3, bytes(34) + b"\0" + vector(2, b"ab") + b"\1\0" + extensions)


def test_a_client_hello_must_be_whole_and_have_one_server_name():
    hello = hello_for(b"A.test.")
    assert preambles.server_name(hello) == "a.test"
    for bad in (hello_for(b"a.test", b"b.test"), *(hello[:end] for end in range(len(hello)))):
        with pytest.raises(preambles.Malformed):
            preambles.server_name(bad)
