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
def world(scratch):
    with contextlib.ExitStack() as stack:
        world = PrivateNetwork(scratch(), stack)
        for side in (world.remote, world.host):
            world.serve(side, ECHO, echo)
            world.serve(side, ECHO + 1, echo)
        world.serve(world.remote, GREETER, lambda connection: connection.sendall(b"hello"))
        for address in (WEB, WEB_6):
            server = world.bind(world.remote, ECHO, socket.SOCK_DGRAM, address)
            threading.Thread(target=echo_datagrams, args=(server,), daemon=True).start()
        for name in ("open", "shut"):
            world.put(f"{name}.web.test/index", name.encode())
        packages.publish(world, scratch())
        yield world


@pytest.fixture(scope="package")
def start_in_world(start_node, world):
    def start(*variables, **settings):
        settings.setdefault("services", packages.services(world))
        command = [*world.on_the_host, "env", *variables, BIN / "dsecd"]
        return start_node(command=command, **settings)

    return start


@pytest.fixture(scope="package")
def node(start_in_world):
    with start_in_world() as node:
        yield node


@pytest.fixture
def new_node(start_in_world):
    with contextlib.ExitStack() as stack:
        yield lambda *args, **settings: stack.enter_context(start_in_world(*args, **settings))


@pytest.fixture
def online(create, world):
    """Makes a sandbox that has these rules, and trusts the world's certificate."""

    def make(rules, **args):
        trust = dict.fromkeys(("CURL_CA_BUNDLE", "GIT_SSL_CAINFO"), "/world.pem")
        sandbox = create(network_rules=rules, env=trust, **args)
        sandbox.write_file("/world.pem", world.certificate.read_bytes())
        return sandbox

    return make
