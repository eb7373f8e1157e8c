"""Tests the default hostname of a sandbox whose id starts with nothing but digits."""

import os
from types import SimpleNamespace

from libdsec.protocol.shards import digest_of

LOOK_UP = "python3 -c 'import socket as s; print(s.gethostbyname(s.gethostname()), s.getfqdn())'"


def request_for_an_id_of_digits():
    while not digest_of(request_id := os.urandom(16))[:12].isdigit():
        pass
    return request_id


def test_the_hostname_resolves_though_the_id_looks_like_a_number(create, monkeypatch):
    with monkeypatch.context() as patch:
        chosen = SimpleNamespace(urandom=lambda size: request_for_an_id_of_digits())
        patch.setattr("libdsec._exchange.os", chosen)
        sandbox = create()
    assert sandbox.id[:12].isdigit()
    assert sandbox.run_shell(LOOK_UP).stdout == f"127.0.1.1 {sandbox.id[:12]}x\n"
    with sandbox.fork(1)[0] as fork:
        assert fork.run_shell(LOOK_UP).stdout.startswith(f"127.0.1.1 {fork.id[:12]}")
