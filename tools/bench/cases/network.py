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

from dsec.tools.bench.cases import density
from dsec.tools.bench.peers import COMMAND
from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import Bench, Sampler, check, run_rounds, timed
from dsec.tools.harness.nodes import Daemon, daemon
from dsec.tools.harness.private_network import WEB, PrivateNetwork
from libdsec import Unavailable

_NAME = "open.web.test"
RULES = {_NAME: True, f"{WEB}:7000": True}
_DOWNLOAD = """import ssl, sys, time, urllib.request
tls = ssl.create_default_context(cadata=sys.argv[2])
client = urllib.request.build_opener(urllib.request.HTTPSHandler(context=tls))
buffer, began = bytearray(1 << 20), time.perf_counter()
with client.open(sys.argv[1]) as response:
    size = sum(iter(lambda: response.readinto(buffer), 0))
assert size == int(response.headers["content-length"])
print(time.perf_counter() - began)"""


@contextlib.contextmanager
def node_on_a_private_network(
    bench: Bench, **settings: object
) -> Iterator[tuple[PrivateNetwork, Daemon]]:
    with contextlib.ExitStack() as stack:
        network = PrivateNetwork(Path(tempfile.mkdtemp(dir=bench.scratch)), stack)
        network.put(f"{_NAME}/index", b"open")
        yield network, stack.enter_context(daemon(bench.scratch, network.on_the_host, **settings))


async def rules(bench: Bench) -> list[dict[str, Any]]:
    """Time a create with and without network rules, beside crun."""
    with node_on_a_private_network(bench) as (_, node):
        ports = iter(range(1, 65536))

        def creating(has_rules: bool, *, is_new: bool = False, runs: bool = False) -> Sampler:
            async def sample() -> float:
                given = dict(RULES)
                if is_new:
                    given[f"{WEB}:{next(ports)}/udp"] = True
                args = dataclasses.replace(bench.args, network_rules=given if has_rules else None)
                began = time.perf_counter()
                with node.client.run_container(args) as sandbox:
                    created = time.perf_counter()
                    check(sandbox.exec(COMMAND))
                ended = time.perf_counter()
                while (info := node.client.node_info()).cleaning or info.preparing:
                    time.sleep(0.001)
                return (ended if runs else created) - began

            return sample

        samplers = {
            "create with no rules": creating(has_rules=False),
            "create with rules": creating(has_rules=True),
            "create with rules that no other has": creating(has_rules=True, is_new=True),
            "create with no rules, run, stop": creating(has_rules=False, runs=True),
            "create with rules, run, stop": creating(has_rules=True, runs=True),
            "crun run": timed(bench.runtimes("rules")["crun"].run),
        }
        samples = await run_rounds(samplers, bench.samples)
    return [summarise("rules", "a domain and an address are allowed", "crun run", samples)]


async def domain(bench: Bench) -> list[dict[str, Any]]:
    """Time a large download from an allowed domain through the gateway, beside a direct one."""
    with node_on_a_private_network(bench) as (network, node):
        network.put(f"{_NAME}/large", os.urandom(1 << 20) * bench.file_mb)
        args = dataclasses.replace(bench.args, network_rules=RULES, cpu_cores_limit=None)
        sandbox = node.client.run_container(args)
        resolver = bench.root / "etc/resolv.conf"
        resolver.unlink(missing_ok=True)  # it may be a link
        resolver.write_text(f"nameserver {WEB}\n")

        async def case(scheme: str) -> dict[str, Any]:
            url = f"{scheme}://{_NAME}/large"
            argv = ["python3", "-c", _DOWNLOAD, url, network.certificate.read_text()]

            async def through_the_gateway() -> float:
                result = sandbox.exec(argv)
                check(result)
                return float(result.stdout)

            async def direct() -> float:
                command = [*network.on_the_host, "chroot", str(bench.root), *argv]
                return float(subprocess.check_output(command, env={"PATH": "/usr/sbin:/usr/bin"}))

            samplers: dict[str, Sampler] = {"dsec": through_the_gateway, "direct": direct}
            samples = await run_rounds(samplers, max(1, bench.samples // 10), warm_up=1)
            description = f"{bench.file_mb} MiB from an allowed domain, by the image's Python"
            return summarise(f"domain, {scheme}", description, "direct", samples)

        return [await case("https"), await case("http")]


async def linked(bench: Bench) -> list[dict[str, Any]]:
    """Keep many sandboxes with rules alive, and time an allowed and a refused request in each."""
    fetch = "exec 3<>/dev/tcp/$0/80 && printf 'GET / HTTP/1.0\\r\\nHost: %s\\r\\n\\r\\n' $0 >&3"
    with node_on_a_private_network(bench) as (_, node):
        empty = density.host_bytes()
        began = time.perf_counter()
        sandboxes = density.create(bench, node.client, bench.count, network_rules=RULES)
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
    description = f"{bench.count} sandboxes with rules are alive, and each runs both commands"
    return [summarise("linked", description, "fetch a page", samples) | {"figures": figures}]
