"""Connections that move so much that threads carry their bytes."""

import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

from dsec.tools.harness.private_network import WEB
from support.nodes import wait_until
from support.trees import shell

ENDLESS = 7100


def test_large_downloads_arrive_whole(online, private_network):
    data = os.urandom(48 << 20)
    private_network.put("open.web.test/large", data)
    private_network.put("apt.web.test/mirror/toys/pool/large.deb", data)
    sandboxes = [online({"open.web.test": True, "apt": True}) for _ in range(3)]
    urls = ["open.web.test/large", *["apt.web.test/mirror/toys/pool/large.deb"] * 2]
    script = "; ".join(f"curl -fsS {url} | sha256sum" for url in urls)
    with ThreadPoolExecutor() as pool:
        for said in pool.map(lambda sandbox: shell(sandbox, script), sandboxes):
            assert said == f"{hashlib.sha256(data).hexdigest()}  -\n" * 3


def test_a_change_of_rules_cuts_a_connection_at_full_speed(online, private_network):
    def send_for_ever(connection):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            connection.sendall(block)

    block = bytes(4 << 20)
    private_network.serve(private_network.remote, ENDLESS, send_for_ever)
    sandbox = online({WEB: True})
    script = f"exec 3</dev/tcp/{WEB}/{ENDLESS}; head -c 100M <&3; touch /dev/shm/busy; cat <&3"
    with sandbox.spawn(["bash", "-c", f"({script}) >/dev/null"]) as reader:
        wait_until(lambda: sandbox.run_shell("test -e /dev/shm/busy").exit_code == 0, 50)
        sandbox.set_network_rules({"*": False})
        assert "Connection reset" in reader.wait(30).stderr
