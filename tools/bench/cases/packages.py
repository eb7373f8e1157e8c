"""The case on the gateway's cache of packages. All its traffic stays in a `PrivateNetwork`."""

import dataclasses
import hashlib
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from dsec.tools.bench.cases.network import node_on_a_private_network
from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import Bench, Sampler, check, cpu_seconds_of, run_rounds
from dsec.tools.harness.private_network import WEB, PrivateNetwork

_INDEX = "index.web.test"
_FILES_HOST = "files.web.test"
_FILES_IN_THE_PROJECT = 5000
_SMALL_BYTES = 10_000
_LARGE_BYTES = 50_000_000
_DOWNLOAD = """import http.client, sys, time
_, address, host, path, count = sys.argv
client = http.client.HTTPConnection(address)
client.connect()
buffer, began = bytearray(1 << 20), time.perf_counter()
for _ in range(int(count)):
    client.request("GET", path, headers={"Host": host})
    response = client.getresponse()
    size = sum(iter(lambda: response.readinto(buffer), 0))
    assert response.status == 200 and size == int(response.headers["content-length"])
print(time.perf_counter() - began)"""


def _publish(network: PrivateNetwork, sizes: dict[str, int]) -> None:
    """Publish the project `large`, which lists these files after many others."""
    digests = {f"large-{number}.whl": "0" * 64 for number in range(_FILES_IN_THE_PROJECT)}
    for name, size in sizes.items():
        network.put(f"{_FILES_HOST}/{name}", content := os.urandom(size))
        digests[name] = hashlib.sha256(content).hexdigest()
    files = [
        {"url": f"http://{_FILES_HOST}/{name}", "hashes": {"sha256": digest}}
        for name, digest in digests.items()
    ]
    network.put(f"{_INDEX}/simple/large/index", json.dumps({"files": files}).encode())


def _gateways_pid(state_dir: Path) -> int:
    """Return the id of a node's gateway, which is the process that locks this file."""
    inode = f":{(state_dir / 'network/lock').stat().st_ino}"
    rows = map(str.split, Path("/proc/locks").read_text().splitlines())
    [pid] = [int(row[4]) for row in rows if row[1] == "POSIX" and row[5].endswith(inode)]
    return pid


async def packages(bench: Bench) -> list[dict[str, Any]]:
    """Time downloads of a cached package, beside direct ones from the upstream."""
    state_dir = Path(tempfile.mkdtemp(dir=bench.scratch))
    services = {"pypi": {"upstream": f"http://{_INDEX}/simple"}}
    with node_on_a_private_network(bench, services=services, state_dir=state_dir) as (
        network,
        node,
    ):
        _publish(network, {"small.whl": _SMALL_BYTES, "large.whl": _LARGE_BYTES})
        args = dataclasses.replace(bench.args, network_rules={"pypi": True}, cpu_cores_limit=None)
        sandbox = node.client.run_container(args)
        gateway = _gateways_pid(state_dir)

        async def case(name: str, size: int, count: int) -> dict[str, Any]:
            program = ["python3", "-c", _DOWNLOAD]
            costs_s = []

            async def from_the_cache() -> float:
                host = "pypi.dsec.internal"
                before_s = cpu_seconds_of(gateway)
                result = sandbox.exec([*program, host, host, f"/files/large/{name}", str(count)])
                check(result)
                costs_s.append((cpu_seconds_of(gateway) - before_s) / count)
                return float(result.stdout)

            async def direct() -> float:
                command = [*network.on_the_host, "chroot", str(bench.root), *program]
                command += [WEB, _FILES_HOST, f"/{name}", str(count)]
                return float(subprocess.check_output(command, env={"PATH": "/usr/sbin:/usr/bin"}))

            samplers: dict[str, Sampler] = {"dsec": from_the_cache, "direct": direct}
            samples = await run_rounds(samplers, max(1, bench.samples // 10), warm_up=1)
            about = f"{size:,} bytes, of a project with {_FILES_IN_THE_PROJECT:,} files"
            cost_ms = 1e3 * statistics.median(costs_s[1:])
            result = summarise(f"packages, {name}", about, "direct", samples, count)
            return result | {"figures": {"the gateway's CPU ms for each": cost_ms}}

        return [await case("small.whl", _SMALL_BYTES, 50), await case("large.whl", _LARGE_BYTES, 2)]
