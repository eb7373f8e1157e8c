"""Tests a mixed workload on every backend, through kills, stalls, outages and client crashes."""

import asyncio
import collections
import contextlib
import hashlib
import itertools
import math
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from dsec.tools.harness import servers, workload
from dsec.tools.images.guests import import_disk, store_kernel
from libdsec import DSecClient, DSecError, DSecFnCallArgs, args
from support import guests
from support.nodes import aether_of, sandbox_cgroup, wait_until
from support.stores import FaultyLink

pytestmark = [pytest.mark.soak, pytest.mark.timeout(0)]

IMAGES, MAX_ALIVE = 16, {"container": 24, "microvm": 1, "vm": 1}
SHARE_WITH_KILLS = 0.4
"""One daemon then runs to the end, so that its memory can be watched."""
MAX_GROWTH_MIB = 2
READINGS_PER_WINDOW = 30
"""The daemon's memory is read each second. It gives back what it has freed only every 20 s, so the
lowest reading of a longer window shows what it holds on to."""
LEAST_SHARE_DONE = {"container": 0.8, "batches of calls": 0.8, "microvm": 0.4, "vm": 0.4}
"""An emulated VM lives about as long as the time between two faults, and each stall touches it."""
KILLS, OUTAGES, STALLS = "daemon kills", "store outages", "stalls"
OWN_TIMEOUT_S = 6
"""Of a background job: shorter than many outages, and long enough on a busy node."""
AFTERMATH_S = 20
"""For so long after a fault, work may still fail of it."""
MORE_AT_REST = {"descriptors": 16, "children": 2}
"""Executors and VMs have launchers of their own, which start when they are first needed."""
DOOMED_CLIENT = """
import sys
from libdsec import DSecContainerRunArgs
from libdsec.sync import DSecClient
client = DSecClient(sys.argv[1]).open()
for _ in range(100):
    sandbox = client.run_container(DSecContainerRunArgs("debian", ttl_running_stop=3))
    sandbox.session().run_shell("sleep 99 &")
    sandbox.spawn(["yes"], lossless=True)
    print(flush=True)
    sandbox.run_shell("sleep 0.5")
"""


@pytest.fixture
def soak_setup(scratch, new_node, starter_tarball, monkeypatch):
    """Yield a node, its link to the store, the tasks' directories, and each image's checksum.

    The store is S3, and the test can make the link fail.
    """
    for name, value in servers.CREDENTIALS.items():
        monkeypatch.setenv(name, value)
    with servers.seaweedfs(scratch()) as port, FaultyLink() as link:
        client = (publisher := new_node(store=servers.s3_url(port, "soak"), cache_dir=None)).client
        client.import_image(starter_tarball, "debian")
        store_kernel(client, guests.kernel_directory(), "dsec-kernel")
        guests.write_disk(disk := scratch() / "disk.raw")
        import_disk(client, disk, "system")
        subprocess.run(["tar", "-xf", starter_tarball, "-C", root := scratch()], check=True)
        tasks = [scratch() for _ in range(IMAGES)]
        sums = [workload.write_image(directory, root, n) for n, directory in enumerate(tasks)]
        for number, directory in enumerate(tasks):
            client.build_layer(directory, f"task-{number}")
        publisher.close()
        settings = {"store": servers.s3_url(link.to(port), "soak"), "store_patience_s": 8}
        node = new_node(
            **settings,
            cache_dir=None,
            lazy_load=True,
            unmount_after_s=2,
            cache_mb=800,
            fncall_idle_s=10,
        )
        yield node, link, tasks, sums
        link.set(None)
        node.close()


def resident_mib(pid):
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


class Soak:
    """One run of the soak: the workload, the faults that are injected, and the counts of both."""

    def __init__(self, soak_setup, minutes):
        self.node, self.link, self.tasks, self.sums = soak_setup
        self.seconds, self.began = 60 * minutes, time.monotonic()
        self.chance, self.counts, self.memory = random.Random(), collections.Counter(), []
        self.newest_container, self.timeline = None, []
        self.explains_until, self.unexplained = {OUTAGES: 0, KILLS: 0, STALLS: 0}, []
        self.restart_lock = threading.Lock()
        """This is held during a restart, in which the node's own client is closed."""

    @property
    def share(self):
        """The fraction of the run's time that has passed."""
        return (time.monotonic() - self.began) / self.seconds

    @contextlib.contextmanager
    def fault(self, kind):
        """Record a fault that lasts for a `with` block, so that it can excuse retryable errors.

        A fault that has touched nothing excuses nothing afterwards.
        """
        earlier, count = self.explains_until[kind], self.counts[kind]
        self.explains_until[kind], began = math.inf, time.time()
        self.timeline.append([kind, round(began, 1)])
        entry = self.timeline[-1]
        yield
        entry.append(round(time.time(), 1))
        was_felt = self.counts[kind] > count
        self.explains_until[kind] = time.monotonic() + AFTERMATH_S if was_felt else earlier

    @contextlib.contextmanager
    def counted(self, name, excuses=(OUTAGES, STALLS)):
        """Count how the work in a `with` block ends.

        Work may fail only as the platform's fault, and only of a fault that it has met.
        """
        began = time.monotonic()
        try:
            yield
            self.counts[f"{name} done"] += 1
        except DSecError as error:
            if not error.retryable:
                raise
            self.counts[f"{name} to retry"] += 1
            cause = re.sub(
                r"since the last call, |sha256:\w+| failed: .*|\b\w{12}\b", "", str(error)
            )
            self.counts[f"{name} to retry: {cause[:80]}"] += 1
            if all(self.explains_until[kind] < began for kind in excuses):
                self.unexplained.append((name, error))

    def cold_reads(self, backend, image):
        """Yield a step that reads a random part of the image.

        The cache cannot hold all the parts, so the store stays in use.
        """
        if backend != "vm":
            part = self.chance.choice([*self.tasks[image].glob("testbed-env/*")])
            checksum = hashlib.sha256(part.read_bytes()).hexdigest()
            yield workload.Step(0, f"sha256sum </testbed-env/{part.name}", 0, f"{checksum}  -\n")

    async def live(self, client, backend, agent):
        """Take one agent's sandbox through its whole life, and check every result."""
        image = agent.image % IMAGES
        given = {"layers": [f"task-{image}"]} if backend != "vm" else {}
        given = args.BACKENDS[backend]("debian" if given else "system", 512, **given)
        with self.counted(backend):
            async with await getattr(client, f"run_{backend}")(given) as sandbox:
                if backend == "vm":
                    await sandbox.upload(self.tasks[image] / "testbed", "/testbed")
                    await sandbox.upload(self.tasks[image] / "testbed-env/0", "/testbed-env/0")
                background = backend == "container" and await self.begin_job(sandbox, image)
                shell = await sandbox.session() if self.chance.random() < 0.3 else sandbox
                for step in (*agent.steps(self.sums[image]), *self.cold_reads(backend, image)):
                    await asyncio.sleep(step.after_s)
                    result = await shell.run_shell(step.script)
                    assert (result.exit_code, result.stdout) == step[2:], (backend, step, result)
                    self.counts["commands checked"] += 1
                    if self.chance.random() < 0.01:
                        await self.end_job(sandbox, background)  # its own timeout would run on
                        background = None
                        await sandbox.pause()
                await self.end_job(sandbox, background)

    async def begin_job(self, sandbox, image):
        """Start a background job, and return what it should write.

        The job reads between calls, and hides its failure.
        """
        self.newest_container = sandbox
        [step] = self.cold_reads("container", image)
        job = f"sleep {self.chance.uniform(0, 3):.1f}; timeout {OWN_TIMEOUT_S} {step.script}"
        job += '; echo "exit $? at $EPOCHREALTIME" >/tmp/job.end; mv /tmp/job.part /tmp/job'
        await sandbox.run_shell(f"({job}) >/tmp/job.part 2>&1 &")
        return step.output

    async def end_job(self, sandbox, expected):
        if expected:
            result = await sandbox.run_shell("until cat /tmp/job; do sleep .2; done 2>/dev/null")
            if result.stdout != expected and self.cpu_wait_s(sandbox) > OWN_TIMEOUT_S / 2:
                self.counts["background jobs that a busy host timed out"] += 1
                return
            assert result.stdout == expected, await self.describe_job(sandbox)
            self.counts["background jobs checked"] += 1

    def cpu_wait_s(self, sandbox):
        """Return how long a sandbox has waited for a CPU.

        A program's own timeout goes by the wall clock, so such a wait is no platform fault.
        """
        pressure = (sandbox_cgroup(self.node, sandbox) / "cpu.pressure").read_text()
        return int(pressure.rpartition("=")[2]) / 1e6

    async def describe_job(self, sandbox):
        """Describe how a background job ended, what its sandbox waited for, and the last faults."""
        files = sorted(sandbox_cgroup(self.node, sandbox).glob("*.pressure"))
        lines = [f"{each.name}: {each.read_text()}" for each in files]
        lines.append((await sandbox.run_shell("cat /tmp/job.end")).stdout)
        return "\n".join([*lines, *map(str, self.timeline[-5:])])

    async def agents(self, client, backend):
        """Start agents in bursts, each of which replaces those that have finished."""
        alive, waiting = set(), itertools.cycle(workload.agents(200))
        waiting = (each for each in waiting if backend == "container" or not each.is_busy)
        async with asyncio.TaskGroup() as tasks:
            while self.share < 1:
                for agent in itertools.islice(waiting, MAX_ALIVE[backend] - len(alive)):
                    alive.add(task := tasks.create_task(self.live(client, backend, agent)))
                    task.add_done_callback(alive.discard)
                await asyncio.sleep(workload.BETWEEN_BURSTS_S)

    async def calls(self, client):
        call = DSecFnCallArgs("debian", "n = int(input()); print(n * n); exit(n % 3)", timeout=300)
        while self.share < 1:
            numbers = self.chance.sample(range(1000), 10)
            with self.counted("batches of calls", (OUTAGES, KILLS, STALLS)):
                results = await client.run_fncall_batch(call, map(str, numbers))
                expected = [(n % 3, f"{n * n}\n") for n in numbers]
                assert [(each.exit_code, each.stdout) for each in results] == expected, results
            await asyncio.sleep(1)

    def kill_a_process(self):
        """Kill the whole daemon, or as often one of its shards if they are other processes."""
        shards = {*self.node.pids()} - {self.node.pid}
        if shards and self.chance.random() < 0.5:
            os.kill(self.chance.choice([*shards]), signal.SIGKILL)
        else:
            with self.restart_lock:
                self.node.restart()

    async def kills(self):
        while (
            await asyncio.sleep(self.chance.uniform(5, 40), True) and self.share < SHARE_WITH_KILLS
        ):
            with self.fault(KILLS):
                await asyncio.to_thread(self.kill_a_process)
                self.counts[KILLS] += 1
        pids = await asyncio.to_thread(self.node.pids)
        readings = []
        while await asyncio.sleep(1, True) and self.share < 1:
            readings.append(max(map(resident_mib, pids)))
            if len(readings) == READINGS_PER_WINDOW:
                self.memory.append(min(readings))
                readings.clear()

    async def outages(self):
        while await asyncio.sleep(self.chance.uniform(20, 70), True) and self.share < 1:
            spoiled = self.link.spoiled
            with self.fault(OUTAGES):
                self.link.set(self.chance.choice(["cut", "stalled", "corrupt"]))
                await asyncio.sleep(self.chance.uniform(1, 15))
                self.link.set(None)
                self.counts[OUTAGES] += self.link.spoiled > spoiled

    def process_to_stall(self):
        """Return the pid of a random process of the platform, or None if it has just gone."""
        finders = [
            self.node.layer_server,
            lambda: self.chance.choice(self.node.pids()),
            lambda: aether_of(self.node, self.newest_container),
        ]
        with self.restart_lock, contextlib.suppress(ValueError):
            return self.chance.choice(finders)()

    async def stalls(self):
        while await asyncio.sleep(self.chance.uniform(30, 90), True) and self.share < 1:
            if pid := await asyncio.to_thread(self.process_to_stall):
                with self.fault(STALLS), contextlib.suppress(ProcessLookupError):
                    await self.stall(pid)

    async def stall(self, pid):
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, pidfd := os.pidfd_open(pid))  # it may be killed meanwhile
            signal.pidfd_send_signal(pidfd, signal.SIGSTOP)
            stack.callback(signal.pidfd_send_signal, pidfd, signal.SIGCONT)
            self.counts[STALLS] += 1
            await asyncio.sleep(self.chance.uniform(1, 9))

    async def crashes(self):
        command = [sys.executable, "-Pc", DOOMED_CLIENT, self.node.address]
        while await asyncio.sleep(self.chance.uniform(5, 20), True) and self.share < 1:
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            doomed = await asyncio.create_subprocess_exec(*command, **pipes)
            self.counts["client crashes"] += bool(await doomed.stdout.readline())
            await asyncio.sleep(self.chance.uniform(0, 1.5))
            with contextlib.suppress(ProcessLookupError):
                doomed.kill()
            await doomed.communicate()

    async def run(self):
        client = DSecClient(self.node.address, reconnect_timeout=300)
        async with client, asyncio.TaskGroup() as tasks:
            loads = [self.calls(client), *(self.agents(client, each) for each in MAX_ALIVE)]
            for work in (*loads, self.kills(), self.outages(), self.stalls(), self.crashes()):
                tasks.create_task(work)


def left_behind(before, after, shards):
    def points(footprint):
        return collections.Counter(line.split()[4] for line in footprint["mounts"].splitlines())

    kept = ("host mounts", "links", "loop devices", "files")
    left = {name: after[name] for name in kept if after[name] != before[name]}
    left["mounts"] = points(after) - points(before)
    left["cgroups"] = [x for x in after["cgroups"] if re.search("(effort|sensitive)/", x)]
    more = {"descriptors": after["descriptors"] - before["descriptors"]}
    more["children"] = len(after["children"]) - len(before["children"])
    left |= {name: count for name, count in more.items() if count > shards * MORE_AT_REST[name]}
    return {name: what for name, what in left.items() if what}


def test_the_soak(request, soak_setup):
    node, soak = soak_setup[0], Soak(soak_setup, request.config.getoption("soak"))
    before, shards = node.footprint(), len(node.client.node_info().shard_pids)
    try:
        asyncio.run(soak.run())
    finally:
        print(*(f"\n{count:8} {name}" for name, count in sorted(soak.counts.items())))
    third = len(soak.memory) // 3
    assert third, "too few readings of the daemon's memory; give it more minutes"
    thirds = [statistics.median(soak.memory[n * third : (n + 1) * third]) for n in range(3)]
    print("The last daemon's MiB, in each third of its life:", *(f"{x:.1f}" for x in thirds))
    print("And in each half of a minute:", *(f"{x:.1f}" for x in soak.memory))
    with contextlib.suppress(AssertionError):  # pools and templates are kept for a while
        wait_until(lambda: not left_behind(before, node.footprint(), shards), 400)

    assert (node.client.list(), left_behind(before, node.footprint(), shards)) == ([], {})
    assert soak.unexplained == []
    timed_out = soak.counts["background jobs that a busy host timed out"]
    assert timed_out < soak.counts["background jobs checked"] / 20
    for name in (KILLS, OUTAGES, STALLS, "client crashes", "background jobs checked"):
        assert soak.counts[name], f"no {name}; give it more minutes"
    for name, least_share in LEAST_SHARE_DONE.items():
        done, failed = soak.counts[f"{name} done"], soak.counts[f"{name} to retry"]
        assert done > least_share * (done + failed), name
    assert thirds[2] - thirds[1] < MAX_GROWTH_MIB
