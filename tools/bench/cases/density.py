"""The cases on many sandboxes, and on sharing memory and CPUs among them."""

import dataclasses
import json
import os
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dsec.memory.cgroup import read_numbers
from dsec.tools.bench import peers
from dsec.tools.bench.peers import COMMAND
from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import Bench, check, cpu_seconds_of
from dsec.tools.harness.nodes import daemon
from libdsec import DSecError, Unavailable
from libdsec.sync import DSecClient, Process, Sandbox

MIB = 1 << 20
_FEW = 100
_IDLE_S = 10
# For each line of input, it reads its whole heap, and prints the time taken, or "changed".
_HEAP = """import sys, time
heap = [{"id": n, "name": f"row {n}", "tags": [n / 3, n * 7]} for n in range(int(sys.argv[1]))]
total = lambda: sum(row["tags"][1] + len(row["name"]) + row["tags"][0] for row in heap)
first = total()
print(0, flush=True)
for _ in sys.stdin:
    began = time.perf_counter()
    print(time.perf_counter() - began if total() == first else "changed", flush=True)"""
_ROWS_IN_A_MIB = 2400
# A web server with many modules loaded, whose memory is the same in every sandbox.
_SERVICE = """import asyncio, decimal, email.message, http.server, json, logging, sqlite3, unittest
table = {f"key {n}": json.dumps({"n": n, "words": ["alpha", "beta"]}) for n in range(50_000)}
http.server.HTTPServer(("", 80), http.server.SimpleHTTPRequestHandler).serve_forever()"""
# It sleeps and then works for 10 ms, 100 times, and prints how long after each sleep the work was
# done. Its argument is the size of the work, or 0 to calibrate that.
_STEPS = """import json, sys, time
def step(count):
    began = time.perf_counter()
    sum(range(count))
    return time.perf_counter() - began
count = int(sys.argv[1]) or int(0.01 * 10**6 / min(step(10**6) for _ in range(9)))
times = []
for _ in range(100):
    due = time.perf_counter() + 0.01
    time.sleep(0.01)
    step(count)
    times.append(time.perf_counter() - due)
print(json.dumps([count, times]))"""


def create(bench: Bench, client: DSecClient, count: int, **changes: Any) -> list[Sandbox]:
    """Create `count` sandboxes at once. `changes` replace fields of the case's run arguments."""
    made = client.create_many([dataclasses.replace(bench.args, **changes)] * count, timeout=600)
    for each in made:
        if isinstance(each, DSecError):
            raise each
    return [each for each in made if isinstance(each, Sandbox)]


def host_bytes() -> int:
    """Return the host's memory in use, with the kernel's own caches and without cached files."""
    host = read_numbers(Path("/proc/meminfo"))
    used_kib = host["MemTotal"] - host["MemFree"] - host["Active(file)"] - host["Inactive(file)"]
    return used_kib << 10


async def density(bench: Bench) -> list[dict[str, Any]]:
    """Time a create beside few and beside many live sandboxes, and then operations on all."""
    samples = {}
    figures = {}
    few = min(_FEW, bench.count // 2)
    empty = host_bytes()
    with daemon(bench.scratch, max_sandboxes=16000) as node:
        client = node.client
        sandboxes = list[Sandbox]()
        for count in (few, bench.count):
            sandboxes += create(bench, client, count - len(sandboxes), job="many")
            for each in sandboxes:
                check(each.exec(COMMAND))
            for name in (f"at {count}", f"at {count}, each just after a stop"):
                samples[name] = times = list[float]()
                for _ in range(min(bench.samples, 50)):
                    began = time.perf_counter()
                    extra = client.run_container(dataclasses.replace(bench.args, job="extra"))
                    times.append(time.perf_counter() - began)
                    if "stop" in name:
                        extra.stop()
                    time.sleep(0.01)
                client.stop_job("extra")
                time.sleep(1)  # for the kernel's own teardown
        pids = {node.process.pid, *node.client.node_info().shard_pids}
        before = sum(map(cpu_seconds_of, pids))
        idle_s = min(_IDLE_S, bench.samples)
        time.sleep(idle_s)
        figures["idle daemon, % of a core"] = (
            100 * (sum(map(cpu_seconds_of, pids)) - before) / idle_s
        )
        figures["KiB of host memory for each"] = (host_bytes() - empty) / bench.count / 1024

        def run_in_each() -> None:
            for each in sandboxes:
                check(each.exec(COMMAND))

        def restart() -> None:
            node.kill()
            node.start()

        steps: dict[str, Callable[[], object]] = {
            "restart and adopt all": restart,
            "pause_job": lambda: client.pause_job("many"),
            "resume_job": lambda: client.resume_job("many"),
            "run a command in each, in turn": run_in_each,
            "stop_job": lambda: client.stop_job("many"),
        }
        for name, work in steps.items():
            began = time.perf_counter()
            work()
            figures[f"seconds to {name}"] = time.perf_counter() - began
    description = "a create, beside that many live sandboxes that have each run a command"
    return [summarise("density", description, f"at {few}", samples) | {"figures": figures}]


def _start_heap(sandbox: Sandbox, megabytes: int) -> Process:
    """Start a program with a heap of about this size, and wait until it has built it."""
    process = sandbox.spawn(["python3", "-c", _HEAP, str(megabytes * _ROWS_IN_A_MIB)])
    if not process.stdout.readline():
        check(process.wait())
    return process


def _read_heap(process: Process) -> float:
    """Have a program from `_start_heap` read all of its heap, and return the seconds it took."""
    process.write("\n")
    answer = process.stdout.readline()
    if answer in (b"", b"changed\n"):
        raise Unavailable(f"a heap was lost or changed: {answer!r}")
    return float(answer)


async def pause(bench: Bench) -> list[dict[str, Any]]:
    """Time a pause, and the first pass over the heap after a resume, with and without prefetch."""
    samples = defaultdict[str, list[float]](list)
    shares = []
    with (
        daemon(bench.scratch, swap_mb=2048) as usual,
        daemon(bench.scratch, prefetch_on_resume=False) as plain,
    ):
        for _ in range(2 * bench.bursts + 1):
            for name, node in (("prefetch", usual), ("none", plain)):
                [sandbox] = create(bench, node.client, 1)
                with sandbox:
                    process = _start_heap(sandbox, min(200, bench.file_mb))
                    samples["pass, never paused"].append(_read_heap(process))
                    began = time.perf_counter()
                    paused = sandbox.pause()
                    resumed = time.perf_counter()
                    samples["pause"].append(resumed - began)
                    shares.append(paused.freed_bytes / (paused.freed_bytes + paused.resident_bytes))
                    sandbox.resume()
                    samples[f"pass, {name}"].append(_read_heap(process))
                    samples[f"resume and pass, {name}"].append(time.perf_counter() - resumed)
    description = f"a Python heap of {paused.freed_bytes / MIB:.0f} MiB, and a pass over all of it"
    case = summarise("pause", description, "pass, none", dict(sorted(samples.items())))
    return [case | {"figures": {"% of its memory freed, at least": 100 * min(shares)}}]


def _anonymous_bytes(sandboxes: Iterable[Sandbox]) -> int:
    """Return the anonymous memory of the sandboxes' Python processes.

    A merged page is divided among the processes that share it.
    """
    script = "cat /proc/$(pgrep -o python3)/smaps_rollup"
    texts = (each.run_shell(script).stdout for each in sandboxes)
    return sum(int(text.split("Pss_Anon:")[1].split()[0]) << 10 for text in texts)


async def ksm(bench: Bench) -> list[dict[str, Any]]:
    """Measure the memory that KSM saves among equal services, and the CPU time that it costs."""
    count = min(50, bench.count)
    [ksmd] = (int(x.name) for x in Path("/proc").glob("[0-9]*") if _has_text(x / "comm", "ksmd\n"))
    service = {"command": ["python3", "-c", _SERVICE], "healthcheck": ": </dev/tcp/localhost/80"}
    figures = {}
    for name, options in {
        "no KSM": {},
        "ksm": {"ksm": True},
        "ksm_fixed_layout": {"ksm": True, "ksm_fixed_layout": True},
    }.items():
        with daemon(bench.scratch, ksm=True) as node:
            before = cpu_seconds_of(ksmd)
            sandboxes = create(bench, node.client, count, **service, **options)
            if not options:
                whole = _anonymous_bytes(sandboxes)
                figures["MiB of anonymous memory"] = whole / MIB
                continue
            settling_s = min(30, bench.samples)
            time.sleep(settling_s)
            for each in sandboxes:
                each.http("GET", 80, "/etc/hostname")
            settled = cpu_seconds_of(ksmd)
            time.sleep(settling_s / 3)
            figures[f"{name}: % saved"] = 100 - 100 * _anonymous_bytes(sandboxes) / whole
            figures[f"{name}: scanner's CPU seconds until then"] = settled - before
            later = (cpu_seconds_of(ksmd) - settled) / (settling_s / 3)
            figures[f"{name}: scanner's % of a core afterwards"] = 100 * later
    description = (
        f"{count} equal Python services, each asked once, {settling_s} s after their start"
    )
    return [{"name": "ksm", "description": description, "rows": [], "figures": figures}]


def _has_text(file: Path, text: str) -> bool:
    try:
        return file.read_text() == text
    except OSError:
        return False


async def classes(bench: Bench) -> list[dict[str, Any]]:
    """Time short bursts of work in each CPU class, while best-effort sandboxes load every core."""
    client = bench.blocking_client
    load = 4 * len(os.sched_getaffinity(0))
    spin = ["sh", "-c", "while :; do :; done"]
    [favoured] = create(bench, client, 1, qos="latency_sensitive", cpu_cores_limit=None)
    [ordinary] = create(bench, client, 1, cpu_cores_limit=None)
    create(bench, client, load, job="load", command=spin)
    samples = defaultdict[str, list[float]](list)
    count = 0
    for _ in range(3 * bench.bursts):
        for name, sandbox, prepare in (
            ("alone", favoured, client.pause_job),
            ("latency-sensitive, under load", favoured, client.resume_job),
            ("best effort, under load", ordinary, client.resume_job),
        ):
            prepare("load")
            result = sandbox.exec(["python3", "-c", _STEPS, str(count)])
            check(result)
            count, times = json.loads(result.stdout)
            samples[name] += times
    client.stop_job("load")
    favoured.stop()
    ordinary.stop()
    description = f"waking and 10 ms of work; the load is {load} best-effort sandboxes that spin"
    figures = {f"{k}: p95 ms": 1e3 * statistics.quantiles(v, n=20)[-1] for k, v in samples.items()}
    return [summarise("classes", description, "alone", samples) | {"figures": figures}]


async def overcommit(bench: Bench) -> list[dict[str, Any]]:
    """Time passes over heaps that add up to twice the node's memory, beside a node with enough."""
    given = max(2 * peers.MEMORY_MB, bench.file_mb)  # A node refuses a limit that it cannot meet.
    count = 16
    samples = {}
    figures = {}
    for name, settings in {
        "enough memory": {},
        f"{given} MiB, and swap": {"memory_mb": given, "swap_mb": 4 * given},
    }.items():
        with daemon(bench.scratch, **settings) as node, ThreadPoolExecutor(4) as pool:
            sandboxes = create(bench, node.client, count)
            processes = [*pool.map(lambda each: _start_heap(each, 2 * given // count), sandboxes)]
            if not settings:
                figures["MiB of heaps"] = _anonymous_bytes(sandboxes) / MIB
            rng = random.Random(0)
            samples[name] = times = list[float]()
            for _ in range(8 * bench.bursts):
                began = time.perf_counter()
                list(pool.map(_read_heap, rng.sample(processes, 4)))
                times.append(time.perf_counter() - began)
            for each in processes:
                each.close_stdin()
            results = [each.wait() for each in processes]
            figures[f"{name}: finished"] = sum(each.exit_code == 0 for each in results)
            figures[f"{name}: kills for memory"] = sum(each.oom_kills for each in results)
    description = f"a burst, in which 4 of {count} sandboxes go over their heaps"
    return [summarise("overcommit", description, "enough memory", samples) | {"figures": figures}]
