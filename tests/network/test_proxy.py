"""Nodes whose traffic to the outside has to go through a proxy."""

import base64
import contextlib
import socket
import threading
import urllib.parse
from types import SimpleNamespace

import pytest

from dsec.dsecd.config import proxies
from dsec.isolation.network import namespaces
from dsec.tools.harness.private_network import OTHER, PRIVATE, WEB
from libdsec import DSecContainerRunArgs, InvalidArgument, Unavailable
from support.packages import PYPI
from support.probes import ECHO, output, reached

PORT = 3128
URL = f"http://node:p%40ss@{OTHER}:{PORT}"
LOGIN = b"Proxy-Authorization: Basic " + base64.b64encode(b"node:p@ss")
BEYOND = "beyond.web.test"
"""Only the proxy can look this name up."""


def copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


@pytest.fixture(scope="module")
def proxy(private_network):
    """Run a proxy for which every name leads to the web server. `asked` lists the requests."""
    state = SimpleNamespace(asked=[], login=LOGIN)

    def talk(client):
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := client.recv(1)):
            head += byte
        if not head:
            return
        method, target, _ = head.decode().split(" ", 2)
        if state.login.lower() not in head.lower():
            client.sendall(b"HTTP/1.1 407 Log in\r\nContent-Length: 0\r\n\r\n")
            return
        url = urllib.parse.urlsplit(f"//{target}" if method == "CONNECT" else target)
        state.asked.append(f"{method} {url.hostname}:{url.port or 80}")
        with namespaces.inside(private_network.remote):
            server = socket.socket()
        with server:
            server.connect((WEB, url.port or 80))
            if method == "CONNECT":
                client.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
            else:
                head = head.replace(target.encode(), url.path.encode(), 1)
                server.sendall(head.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
            threading.Thread(target=copy, args=(client, server), daemon=True).start()
            copy(server, client)

    private_network.serve(private_network.remote, PORT, talk)
    private_network.names[BEYOND] = []
    private_network.put(f"{BEYOND}/index", b"beyond")
    return state


@pytest.fixture(scope="module")
def node(start_networked_node, proxy):
    variables = [f"http_proxy={URL}", f"HTTPS_PROXY={URL}", "no_proxy=shut.web.test"]
    with start_networked_node(*variables, store=None, cache_dir=None, registries=None) as node:
        yield node


@pytest.fixture(autouse=True)
def fresh(node, proxy, starter_tarball):
    if not node.client.list_images("debian"):
        node.client.import_image(starter_tarball, "debian")
    proxy.asked.clear()
    proxy.login = LOGIN


def test_a_name_that_a_rule_spells_out_is_given_to_the_proxy(online, proxy):
    sandbox = online({BEYOND: True, f"{WEB}:{ECHO}": True})
    for scheme in ("http", "https"):
        assert output(sandbox, f"curl -fsS {scheme}://{BEYOND}/") == "beyond"
    assert reached(sandbox, (WEB, ECHO))  # The host's own proxy is only for the web.
    assert output(sandbox, "curl -fsS https://open.web.test/") is None
    assert proxy.asked == [f"CONNECT {BEYOND}:80", f"CONNECT {BEYOND}:443"]


def test_a_configured_proxy_takes_all_ports_and_plain_requests_if_it_needs_no_login(
    new_node, proxy
):
    proxy.login = b""
    node = new_node(proxy=f"http://{OTHER}:{PORT}")
    sandbox = node.run(network_rules={BEYOND: True, f"{BEYOND}:{ECHO}": True})
    assert output(sandbox, f"curl -fsS http://{BEYOND}/") == "beyond"
    assert reached(sandbox, (BEYOND, ECHO), (BEYOND, ECHO + 1)) == [(BEYOND, ECHO)]
    assert proxy.asked == [f"GET {BEYOND}:80", f"CONNECT {BEYOND}:{ECHO}"]


@pytest.mark.parametrize("rule", ["*", "*.web.test"])
def test_for_any_other_name_the_proxy_gets_an_address_that_was_checked(online, proxy, rule):
    sandbox = online({rule: True})
    assert output(sandbox, "curl -fsS https://open.web.test/") == "open"
    assert output(sandbox, f"curl -fsS https://{BEYOND}/") is None
    assert proxy.asked == [f"CONNECT {WEB}:443"]


def test_private_addresses_and_the_exceptions_are_reached_directly(online, proxy, private_network):
    private_network.names["inside.web.test"] = [PRIVATE]
    private_network.put("inside.web.test/index", b"inside")
    # The gateway leaves a name to the proxy if its lookup takes half a second, so have it cached.
    assert output(online({"*.web.test": True}), "getent hosts inside.web.test")
    sandbox = online({"inside.web.test": True, "shut.web.test": True})
    assert output(sandbox, "curl -fsS https://inside.web.test/") == "inside"
    assert output(sandbox, "curl -fsS https://shut.web.test/") == "shut"
    assert proxy.asked == []


def test_services_and_pulls_use_it_too(node, online, proxy):
    assert output(online({"pypi": True}), "curl -fsS pypi.dsec.internal/simple/plain/")
    assert f"CONNECT {PYPI}:443" in proxy.asked
    with pytest.raises(Unavailable):  # It is no registry, and its certificate is unknown.
        node.client.run_container(DSecContainerRunArgs(f"{BEYOND}/image"))
    assert f"CONNECT {BEYOND}:443" in proxy.asked


def test_a_proxy_that_refuses_the_node_is_the_platforms_fault(online, proxy):
    sandbox = online({BEYOND: True})
    proxy.login = b"another"
    with pytest.raises(Unavailable, match="refuses the node's login"):
        sandbox.run_shell(f"curl -fsS https://{BEYOND}/")


def test_an_operator_can_trust_the_proxy_with_every_name(new_node, proxy):
    node = new_node("https_proxy=http://unused.test", proxy=URL, proxy_resolves_names=True)
    sandbox = node.run(network_rules={"*:443": True, "shut.web.test": False})
    assert output(sandbox, f"curl -fsSk https://{BEYOND}/") == "beyond"
    for url in (f"http://{BEYOND}/", "https://shut.web.test/"):
        assert output(sandbox, f"curl -fsSk {url}") is None
    assert proxy.asked == [f"CONNECT {BEYOND}:443"]


def test_a_service_of_systemd_gets_the_proxy_of_the_hosts_logins(tmp_path, monkeypatch):
    for name in proxies.variables("", []):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "environment").write_bytes(b'PATH="/bin"\r\nHTTPS_PROXY="http://proxy.test:1"\r\n')
    monkeypatch.setattr(proxies, "HOSTS_VARIABLES", tmp_path / "environment")
    assert proxies.variables(None, None)["https_proxy"] == "http://proxy.test:1"
    assert proxies.variables("", None)["HTTPS_PROXY"] == ""
    with pytest.raises(InvalidArgument, match="http://HOST:PORT"):
        proxies.checked("proxy", "socks5://proxy.test")
