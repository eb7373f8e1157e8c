"""Tests that nothing listens beyond loopback without TLS.

Addresses beyond loopback are only ever parsed here, and never bound.
"""

import socket
import subprocess

import pytest
import requests

from dsec.dsecd.config import node_config
from libdsec import InvalidArgument
from support.certificates import self_signed
from support.nodes import BIN, free_address, write_config

RUN_CODE = '[run_code]\ncontainer_image = "debian"\n'
TOKEN = 'token = "a-token-for-the-tests"\n'


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1", "node.test"])
@pytest.mark.parametrize(("table", "prefix"), [(RUN_CODE + TOKEN, ""), ("", "metrics_")])
def test_beyond_loopback_a_listener_needs_tls(host, table, prefix):
    text = f'{table}{prefix}address = "{host}:8080"\n'
    with pytest.raises(InvalidArgument, match="not loopback, so it needs TLS"):
        node_config.parse(text.encode())
    text += f'{prefix}cert_file = "/etc/dsec/web.pem"\n'
    with pytest.raises(InvalidArgument, match="must be set together"):
        node_config.parse(text.encode())
    with pytest.raises(InvalidArgument, match="key_file must be an absolute path"):
        node_config.parse(f'{text}{prefix}key_file = "web.key"'.encode())
    node_config.parse(f'{text}{prefix}key_file = "/etc/dsec/web.key"'.encode())


def test_beyond_loopback_run_code_needs_a_token():
    assert node_config.parse(RUN_CODE.encode()).run_code.address == ("127.0.0.1", 8080)
    with pytest.raises(InvalidArgument, match="token is needed"):
        node_config.parse(f'{RUN_CODE}address = "0.0.0.0:8080"'.encode())
    for token in ('"short"', "[]", '["a-token-for-the-tests", 1]'):
        with pytest.raises(InvalidArgument, match="16 characters or more"):
            node_config.parse(f"{RUN_CODE}token = {token}".encode())


def test_a_key_of_another_certificate_stops_the_daemon(tmp_path):
    files = {"cert_file": self_signed(tmp_path)[0], "key_file": self_signed(tmp_path, "other")[1]}
    table = {"container_image": "debian", "address": free_address()} | files
    file = write_config(tmp_path, socket=tmp_path / "socket", run_code=table)
    done = subprocess.run([BIN / "dsecd", "--config", file], capture_output=True, text=True)
    assert done.returncode == 1 and "run_code.cert_file and run_code.key_file" in done.stderr


def test_metrics_over_tls(new_node, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    cert_file, key_file = self_signed(tmp_path)
    address = free_address()
    new_node(metrics_address=address, metrics_cert_file=cert_file, metrics_key_file=key_file)
    with pytest.raises(requests.ConnectionError):
        requests.get(f"http://{address}", timeout=30)
    with socket.create_connection(address.split(":")):  # a silent client holds up no other
        page = requests.get(f"https://{address}", verify=cert_file, timeout=30)
    assert "dsec_sandboxes 0.0" in page.text


def test_port_forward_stays_on_loopback(tmp_path):
    command = [BIN / "dsecctl", "--address", f"unix://{tmp_path}/no-node", "port-forward"]
    done = subprocess.run([*command, "--bind=0.0.0.0", "a", "80"], capture_output=True, text=True)
    assert done.returncode == 125 and "is not loopback" in done.stderr
