"""A whole run of tests or benchmarks is bounded, keeps a vitals log, and ends with its owner."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import support
from dsec.dsecd.host import leftovers
from dsec.isolation import host_records
from dsec.isolation.cgroup_host import RUN_PREFIX, find_own_cgroups
from dsec.memory import ksm
from dsec.memory.cgroup import read_numbers
from dsec.tools.harness import vitals
from support.nodes import BIN, NODE_MEMORY_MB, children, matching, text_or_nothing, wait_until

# A run's owner. Its daemon changes all that it can on the host, and it prints what they have made.
OWNER = """
import json, sys
from pathlib import Path
from dsec.isolation.cgroup_host import find_own_cgroups
from dsec.tools.harness.bounded_run import bounded_run
from support.nodes import Node

directory, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
with bounded_run(directory / "vitals.log", "starting") as run:
    cgroups = [str(each) for each in find_own_cgroups().directories.values()]
    node = Node(scratch := run.make_directory(directory, "scratch-"), swap_mb=16, **settings)
    node.run(command=["sleep", "900"])
    node.run().pause()
    run.set_case("waiting")
    print(json.dumps({"cgroups": cgroups, "scratch": str(scratch)}), flush=True)
    sys.stdin.read()
"""


def swap_is_on(directory):
    return str(directory) in Path("/proc/swaps").read_text()


def is_alive(pid):
    return text_or_nothing(f"/proc/{pid}/stat").rpartition(") ")[2][:1] not in ("", "Z")


def ksm_settings():
    return [
        (ksm.DIRECTORY / name).read_text() for name in ("run", "pages_to_scan", "sleep_millisecs")
    ]


def doctor(scratch):
    command = [BIN / "dsecctl", "doctor", "--json", "--state-dir", scratch()]
    findings = json.loads(subprocess.run(command, capture_output=True, timeout=300).stdout)
    assert {each["status"] for each in findings if each["name"] == "leftovers"} == {"ok"}


class Run:
    """A second run within the tests' own, with a daemon, a swap file and two sandboxes."""

    def __init__(self, owner, directory):
        self.owner = owner
        self.log = directory / "vitals.log"
        made = json.loads(owner.stdout.readline())
        self.scratch = Path(made["scratch"])
        self.cgroups = [Path(each) for each in made["cgroups"]]
        files = [file for each in self.cgroups for file in matching(each, "**/cgroup.procs")]
        self.pids = {int(pid) for file in files for pid in text_or_nothing(file).split()}
        [self.supervisor] = {*children(owner.pid)} - self.pids

    def remains(self):
        """Return whatever is left of the run: directories, cgroups, processes and its swap file."""
        left = [path for path in (self.scratch, *self.cgroups) if path.exists()]
        left += [pid for pid in (*self.pids, self.supervisor) if is_alive(pid)]
        return left + (["the swap file"] if swap_is_on(self.scratch) else [])


@pytest.fixture
def start_run(scratch, storage, importer):
    def start(**settings):
        directory = scratch()
        command = [
            sys.executable,
            "-Pc",
            OWNER,
            directory,
            json.dumps(storage | settings, default=str),
        ]
        owner = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": str(Path(support.__file__).parents[1])},
            start_new_session=True,
        )
        return Run(stack.enter_context(owner), directory)

    with contextlib.ExitStack() as stack:
        yield start


def test_the_tests_and_their_daemons_are_bounded(node, sandbox):
    own = find_own_cgroups()
    host_bytes = read_numbers(Path("/proc/meminfo"))["MemTotal"] << 10
    for controller, file, host in (
        ("memory", "memory.max" if own.version == 2 else "memory.limit_in_bytes", host_bytes),
        ("pids", "pids.max", int(Path("/proc/sys/kernel/pid_max").read_text())),
    ):
        directory = own.directory(controller)
        run = next(
            each for each in (directory, *directory.parents) if each.name.startswith(RUN_PREFIX)
        )
        assert int((run / file).read_text()) <= host * 3 // 4
        [node_limit] = run.glob(f"dsec-{node.id}/{file}")
        assert int(node_limit.read_text()) < int((run / file).read_text())
        assert run.name in Path(f"/proc/{node.pid}/cgroup").read_text()
    assert node.client.node_load().memory_bytes == NODE_MEMORY_MB << 20


def test_a_run_lies_below_the_cgroups_that_it_started_in_and_logs_its_vitals(start_run):
    run = start_run()
    own = find_own_cgroups()
    for cgroup, started_in in zip(run.cgroups, own.directories.values(), strict=True):
        assert cgroup.parent == (started_in if own.version == 1 else started_in.parent)

    def readings():
        lines = [json.loads(line) for line in run.log.read_text().split("\n")[:-1]]
        return [each for each in lines if each["case"] == "waiting"]

    wait_until(lambda: len(readings()) >= 2)
    last = readings()[-1]
    host = read_numbers(Path("/proc/meminfo"))
    assert last["boot_id"] == host_records.boot_id() and last["run"] == run.cgroups[0].name
    assert 0 < last["unreclaimable_mb"] < last["available_mb"] < host["MemTotal"] >> 10
    assert last["run_pids"] >= 4 and last["run_memory_mb"] > 10
    assert last["dirty_mb"] >= 0 and last["pressure"].keys() == {"cpu", "memory", "io"}
    assert last["oom_kills"] <= read_numbers(Path("/proc/vmstat"))["oom_kill"]
    run.owner.stdin.close()  # it then leaves the run without stopping its daemon
    assert run.owner.wait() == 0
    assert run.remains() == []


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_nothing_remains_of_a_run_that_is_killed(start_run, kill):
    run = start_run(lazy_load=True, cache_dir=None)
    assert len(run.pids) >= 6 and "the swap file" in run.remains()
    kill(run.owner.pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(run.supervisor), 60)
    assert run.remains() == []


def test_a_run_that_is_killed_puts_the_settings_of_ksm_back(start_run):
    before = ksm_settings()
    run = start_run(ksm=True)
    assert ksm_settings() != before
    run.owner.kill()
    wait_until(lambda: not is_alive(run.supervisor), 60)
    assert ksm_settings() == before


@pytest.mark.parametrize("sweeper", ["doctor", "daemon"])
def test_a_run_that_has_lost_its_supervisor_too_is_cleared(start_run, new_node, scratch, sweeper):
    sweep = new_node if sweeper == "daemon" else lambda: doctor(scratch)
    run = start_run()
    os.kill(run.supervisor, signal.SIGKILL)
    sweep()
    assert is_alive(run.owner.pid) and swap_is_on(run.scratch)
    run.owner.kill()
    run.owner.wait()
    sweep()
    wait_until(lambda: not run.remains())  # another test's daemon may have begun on it first


def test_a_killed_daemons_swap_file_stays_only_while_it_has_sandboxes(new_node, scratch):
    before = ksm_settings()
    idle, busy, alive = new_node(swap_mb=16, ksm=True), new_node(swap_mb=16), new_node(swap_mb=16)
    busy.run()
    for node in (idle, busy):
        node.stop(signal.SIGKILL)
    # A doctor that cannot see the cgroups cannot tell whether they hold sandboxes.
    script = 'umount -R /sys/fs/cgroup; exec "$0" doctor --state-dir "$1"'
    command = ["unshare", "--mount", "sh", "-c", script, BIN / "dsecctl", scratch()]
    blind = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert "no mount shows the cgroup" in blind.stdout
    doctor(scratch)
    wait_until(lambda: not (idle.state / "swap").exists())
    assert [swap_is_on(node.state) for node in (idle, busy, alive)] == [False, True, True]
    assert ksm_settings() == before


def test_a_command_that_takes_all_that_it_can_is_stopped_at_its_runs_limits(tmp_path):
    lower_limits = """import sys
from dsec.tools.harness import bounded_run
bounded_run.memory_limit, bounded_run.pids_limit = lambda: 200 << 20, lambda: 30
bounded_run.main()"""

    def run(script):
        command = [sys.executable, "-Pc", lower_limits, "--vitals", tmp_path / "log"]
        command += [sys.executable, "-c", script]
        return subprocess.run(command, capture_output=True, text=True, timeout=100)

    forks = run("import os, time\nfor n in range(60): os.fork() or time.sleep(900)")
    assert forks.returncode == 1 and "BlockingIOError" in forks.stderr
    locked = run("import ctypes; ctypes.CDLL(None).mlockall(2); b'x' * (400 << 20)")  # MCL_FUTURE
    assert locked.returncode == 128 + signal.SIGKILL


def test_the_vitals_log_is_bounded(tmp_path):
    log = tmp_path / "vitals.log"
    for number in range(20):
        vitals.append(log, {"case": "x" * (vitals.MAX_BYTES // 8), "number": number})
    assert sorted(os.listdir(tmp_path)) == ["vitals.log", "vitals.log.1"]
    lines = (tmp_path / "vitals.log.1").read_text() + log.read_text()
    assert [json.loads(line)["number"] for line in lines.splitlines()] == [*range(8, 20)]


def test_a_vitals_log_that_cannot_be_written_is_refused(tmp_path):
    command = [
        sys.executable,
        "-Pm",
        "dsec.tools.harness.bounded_run",
        "--vitals",
        tmp_path,
        "true",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 1 and "cannot write the vitals log" in done.stderr


def test_those_who_undo_leftovers_take_turns():
    """Otherwise one would remove a run's directory while another still turns off its swap file."""
    with ThreadPoolExecutor() as pool:
        with host_records.turn_to_undo():
            other = pool.submit(leftovers.undo_abandoned)
            with pytest.raises(TimeoutError):
                other.result(timeout=0.3)
        other.result()
