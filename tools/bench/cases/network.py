"""The cases on sandboxes with network rules. All their traffic stays in a `PrivateNetwork`."""

import contextlib
import dataclasses
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsec.tools.bench.baselines.peers import COMMAND
from dsec.tools.bench.cases import density
from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import Bench, Contender, check, take_turns, timed
from dsec.tools.harness.nodes import Daemon, daemon
from dsec.tools.harness.private_network import WEB, PrivateNetwork
from libdsec import Unavailable

_NAME = "open.web.test"
_RULES = {_NAME: True, f"{WEB}:7000": True}
_DOWNLOAD = """import ssl, sys, time, urllib.request
tls = ssl.create_default_context(cadata=sys.argv[2])
client = urllib.request.build_opener(urllib.request.HTTPSHandler(context=tls))
buffer, began = bytearray(1 << 20), time.perf_counter()
with client.open(sys.argv[1]) as response:
    size = sum(iter(lambda: response.readinto(buffer), 0))
assert size == int(response.headers["content-length"])
print(time.perf_counter() - began)"""


@contextlib.contextmanager
def _node_in_a_world(bench: Bench) -> Iterator[tuple[PrivateNetwork, Daemon]]:
    with contextlib.ExitStack() as stack:
        world = PrivateNetwork(Path(tempfile.mkdtemp(dir=bench.scratch)), stack)
        world.put(f"{_NAME}/index", b"open")
        yield world, stack.enter_context(daemon(bench.scratch, world.on_the_host))


async def rules(bench: Bench) -> list[dict[str, Any]]:
    with _node_in_a_world(bench) as (_, node):
        ports = iter(range(1, 65536))

        def creating(has_rules: bool, *, is_new: bool = False, runs: bool = False) -> Contender:
            async def contender() -> float:
                given = _RULES | ({f"{WEB}:{next(ports)}/udp": True} if is_new else {})
                args = dataclasses.replace(bench.args, network_rules=given if has_rules else None)
                began = time.perf_counter()
                with node.client.run_container(args) as sandbox:
                    created = time.perf_counter()
                    check(sandbox.exec(COMMAND))
                ended = time.perf_counter()
                while node.client.node_info().cleaning:
                    time.sleep(0.001)
                return (ended if runs else created) - began

            return contender

        contenders = {
            "create with no rules": creating(False),
            "create with rules": creating(True),
            "create with rules that no other has": creating(True, is_new=True),
            "create with rules, run, stop": creating(True, runs=True),
            "crun run": timed(bench.runtimes("rules")["crun"].run),
        }
        samples = await take_turns(contenders, bench.samples)
    return [summarise("rules", "a domain and an address are allowed", "crun run", samples)]


async def domain(bench: Bench) -> list[dict[str, Any]]:
    with _node_in_a_world(bench) as (world, node):
        world.put(f"{_NAME}/large", os.urandom(1 << 20) * bench.file_mb)
        args = dataclasses.replace(bench.args, network_rules=_RULES, cpu_cores_limit=None)
        sandbox = node.client.run_container(args)
        (resolver := bench.root / "etc/resolv.conf").unlink(missing_ok=True)  # it may be a link
        resolver.write_text(f"nameserver {WEB}\n")

        async def case(scheme: str) -> dict[str, Any]:
            url = f"{scheme}://{_NAME}/large"
            argv = ["python3", "-c", _DOWNLOAD, url, world.certificate.read_text()]

            async def through_the_gateway() -> float:
                check(result := sandbox.exec(argv))
                return float(result.stdout)

            async def direct() -> float:
                command = [*world.on_the_host, "chroot", str(bench.root), *argv]
                return float(subprocess.check_output(command, env={"PATH": "/usr/sbin:/usr/bin"}))

            contenders: dict[str, Contender] = {"dsec": through_the_gateway, "direct": direct}
            samples = await take_turns(contenders, max(1, bench.samples // 10), warm_up=1)
            about = f"{bench.file_mb} MiB from an allowed domain, by the image's Python"
            return summarise(f"domain, {scheme}", about, "direct", samples)

        return [await case("https"), await case("http")]


async def linked(bench: Bench) -> list[dict[str, Any]]:
    fetch = "exec 3<>/dev/tcp/$0/80 && printf 'GET / HTTP/1.0\\r\\nHost: %s\\r\\n\\r\\n' $0 >&3"
    with _node_in_a_world(bench) as (_, node):
        empty, began = density.host_bytes(), time.perf_counter()
        sandboxes = density.create(bench, node.client, bench.count, network_rules=_RULES)
        figures = {"seconds to create all": time.perf_counter() - began}
        figures["KiB of host memory for each"] = (density.host_bytes() - empty) / bench.count / 1024
        samples: dict[str, list[float]] = {"fetch a page": [], "be refused one": []}
        for sandbox in sandboxes:
            for times, name in zip(samples.values(), (_NAME, "shut.web.test"), strict=True):
                began = time.perf_counter()
                result = sandbox.exec(["bash", "-c", f"{fetch} && cat <&3", name])
                times.append(time.perf_counter() - began)
                if result.stdout.endswith("open") != (name == _NAME):
                    raise Unavailable(f"a sandbox's rules did not hold: {result}")
        began = time.perf_counter()
        node.kill()
        node.start()
        figures["seconds to restart and adopt all"] = time.perf_counter() - began
    about = f"{bench.count} sandboxes with rules are alive, and each runs both commands"
    return [summarise("linked", about, "fetch a page", samples) | {"figures": figures}]
