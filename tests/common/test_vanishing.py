"""Code that lists something and then reads it copes with what vanishes in between."""

import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from dsec.dsecd.common.helper_process import children_of
from dsec.dsecd.faults.pids import PidsSource
from libdsec.image_directory import directory_size


def test_the_size_of_a_directory_whose_subdirectories_come_and_go(tmp_path):
    (tmp_path / "lasting").write_bytes(bytes(1000))
    deadline = time.monotonic() + 1

    def churn():
        while time.monotonic() < deadline:
            (tmp_path / "a/b/c/d").mkdir(parents=True)
            shutil.rmtree(tmp_path / "a")

    with ThreadPoolExecutor() as pool:
        churning = pool.submit(churn)
        sizes = {directory_size(tmp_path)}
        while not churning.done():
            sizes.add(directory_size(tmp_path))
        churning.result()
    assert sizes == {1000}


def test_the_children_of_a_process_that_ends():
    with ThreadPoolExecutor() as pool:
        for _ in range(200):
            process = subprocess.Popen(["true"])
            reaping = pool.submit(process.wait)
            while not reaping.done():
                assert children_of(process.pid) == []
            assert children_of(process.pid) == []


def test_a_refused_fork_stays_a_fault_when_the_graded_sandbox_has_just_gone(tmp_path):
    """The cgroups are simulated, by directories with the same files."""

    def subject(name):
        instance = SimpleNamespace(cgroup=lambda controller: tmp_path / name)
        return SimpleNamespace(instance=instance, readings=SimpleNamespace(refused_forks=0))

    (tmp_path / "grader").mkdir()
    for name, text in {
        "pids.max": "100",
        "pids.peak": "100",
        "grader/pids.max": "max",
        "grader/pids.peak": "3",
        "grader/pids.events": "max 1",
    }.items():
        (tmp_path / name).write_text(f"{text}\n")
    [outage] = PidsSource(tmp_path).outages(subject("grader"), subject("gone"), since=0)
    assert outage.cause == "the node ran out of process ids"
