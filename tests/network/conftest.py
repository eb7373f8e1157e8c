"""Every daemon here runs in a `PrivateNetwork`, so no packet leaves the tests' namespaces."""

import contextlib
import socket
import threading

import pytest

from dsec.tools.harness.private_network import WEB, WEB_6, PrivateNetwork
from support import packages
from support.nodes import BIN
from support.probes import ECHO, GREETER


def echo(connection):
    while data := connection.recv(1 << 16):
        connection.sendall(data)


def echo_datagrams(server):
    while (received := server.recvfrom(65535))[0]:
        server.sendto(*received)


@pytest.fixture(scope="package")
def private_network(scratch):
    with contextlib.ExitStack() as stack:
        private_network = PrivateNetwork(scratch(), stack)
        for side in (private_network.remote, private_network.host):
            private_network.serve(side, ECHO, echo)
            private_network.serve(side, ECHO + 1, echo)
        private_network.serve(
            private_network.remote, GREETER, lambda connection: connection.sendall(b"hello")
        )
        for address in (WEB, WEB_6):
            server = private_network.bind(private_network.remote, ECHO, socket.SOCK_DGRAM, address)
            threading.Thread(target=echo_datagrams, args=(server,), daemon=True).start()
        for name in ("open", "shut"):
            private_network.put(f"{name}.web.test/index", name.encode())
        packages.publish(private_network, scratch())
        yield private_network


@pytest.fixture(scope="package")
def start_networked_node(start_node, private_network):
    def start(*variables, **settings):
        settings.setdefault("services", packages.services(private_network))
        command = [*private_network.on_the_host, "env", *variables, BIN / "dsecd"]
        return start_node(command=command, **settings)

    return start


@pytest.fixture(scope="package")
def node(start_networked_node):
    with start_networked_node() as node:
        yield node


@pytest.fixture
def new_node(start_networked_node):
    with contextlib.ExitStack() as stack:
        yield lambda *args, **settings: stack.enter_context(start_networked_node(*args, **settings))


@pytest.fixture
def online(create, private_network):
    """Make a sandbox that has these rules, and that trusts the private network's certificate."""

    def make(rules, **args):
        trust = dict.fromkeys(("CURL_CA_BUNDLE", "GIT_SSL_CAINFO"), "/world.pem")
        sandbox = create(network_rules=rules, env=trust, **args)
        sandbox.write_file("/world.pem", private_network.certificate.read_bytes())
        return sandbox

    return make
