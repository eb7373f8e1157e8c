"""The benchmarks' form and their verdicts. No test here judges a speed."""

import collections
import importlib
import itertools
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import xml.etree.ElementTree as ET

import pytest

from dsec.isolation.cgroup_host import RUN_PREFIX, cgroups_in_each_tree, find_own_cgroups
from dsec.tools.bench import catalog
from dsec.tools.bench.results import compare
from dsec.tools.bench.results.summary import summarise
from dsec.tools.harness import servers, workload
from support.nodes import BIN, text_or_nothing, wait_until, write_config

pytestmark = pytest.mark.timeout(900)

SMALL = [
    "--samples=4",
    "--burst-size=5",
    "--bursts=1",
    "--file-mb=2",
    "--count=4",
    "--image=debian",
]


@pytest.fixture
def bench(dsecctl, embedded_config, tmp_path):
    env = os.environ | {"DSEC_CONFIG": str(embedded_config)}
    return lambda *words: dsecctl("bench", *words, env=env, cwd=tmp_path, timeout=None)


@pytest.fixture
def simulated(tmp_path):
    """Give a function that writes a made-up run, from a machine whose speed wanders."""
    seeds = itertools.count()

    def write(name, slowdown=1.0, machine=1.0, count=200, marks=(), extra=0, **more):
        rng = random.Random(next(seeds))
        speeds = [machine * (1 + 0.3 * (number // 37 % 2)) for number in range(count)]
        samples = {
            contender: [base * each * rng.lognormvariate(0, 0.1) for each in speeds]
            for contender, base in (("dsec", 0.01 * slowdown), ("crun run", 0.02), ("runc run", 1))
        }
        run = {"format": 1, "time": 0, "version": "0.1.0", "machine": {"cores": 2}, "settings": {}}
        run["cases"] = [summarise("<b>case", "</p><script>", "crun run", samples) | dict(marks)]
        run["cases"] += [summarise("extra", "", "crun run", samples)] * extra
        (tmp_path / name).write_text(json.dumps(run | more))
        return name

    return write


@pytest.mark.slow
def test_the_benchmarks_run_beside_their_peers(bench, tmp_path):
    done = bench("lifecycle", "exec", "session", "files", *SMALL, "-o", "out")
    assert done.returncode == 0, done.stderr
    run = json.loads((tmp_path / "out").read_text())
    cases = {case["name"]: case for case in run["cases"]}
    assert [*cases] == ["lifecycle", "exec", "session", "upload", "download"]
    rows = {row["contender"]: row for row in cases["lifecycle"]["rows"]}
    assert rows.keys() == {"dsec", "dsec, ready_made = false", "crun run", "runc run", "bubblewrap"}
    assert all("CPU" in " ".join(case["figures"]) for case in cases.values())
    assert rows["dsec"]["ratio"] == rows["dsec"]["median_s"] / rows["crun run"]["median_s"]
    assert rows["dsec"]["p99_s"] == max(rows["dsec"]["samples_s"])
    assert f"{rows['runc run']['median_s'] * 1e3:.2f}" in done.stdout
    assert run["machine"]["kernel"] == os.uname().release
    assert re.fullmatch(r"\S+", run["commit"])
    assert bench("report", "out").stdout.count("<svg") == 1 + len(cases)
    vitals = [json.loads(line) for line in (tmp_path / "vitals.log").read_text().splitlines()]
    assert "bench files" in {each["case"] for each in vitals}


def test_a_benchmark_keeps_its_peers_in_its_cgroup_and_leaves_nothing_when_killed(embedded_config):
    state = embedded_config.parent / "state"
    command = [BIN / "dsecctl", "bench", "exec", *SMALL, "--samples=100000"]
    with subprocess.Popen(command, env=os.environ | {"DSEC_CONFIG": str(embedded_config)}) as owner:
        try:
            logged = wait_until(lambda: text_or_nothing(state / "vitals.log"), 120)
            name = json.loads(logged.splitlines()[0])["run"]
            assert name.startswith(RUN_PREFIX)
            own = find_own_cgroups()
            parents = [*cgroups_in_each_tree().values(), own.directory("memory").parent]

            def in_the_run(pattern):
                return [path for parent in parents for path in parent.glob(f"{name}/{pattern}")]

            def processes_of(peer):
                files = in_the_run(f"bench-*-{peer}/cgroup.procs")
                return {pid for file in files for pid in text_or_nothing(file).split()}

            pids = wait_until(lambda: processes_of("crun"), 120)
            pids |= wait_until(lambda: processes_of("runc"), 120)
            # On cgroup v1, a runtime enters one hierarchy after another.
            memory_limit = "memory.max" if own.version == 2 else "memory.limit_in_bytes"
            wait_until(lambda: len(in_the_run("bench-*/pids.max")) == 2, 60)
            wait_until(lambda: len(in_the_run(f"bench-*/{memory_limit}")) == 2, 60)
        finally:
            owner.kill()
    wait_until(lambda: not [*state.glob("bench-*")], 60)
    assert in_the_run("cgroup.procs") == []
    wait_until(lambda: not any(text_or_nothing(f"/proc/{pid}/cmdline") for pid in pids))


def test_a_case_that_would_fill_the_disk_is_refused(dsecctl, scratch, storage):
    directory = scratch()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2G", "none", directory], check=True)
    try:
        env = os.environ | {"DSEC_CONFIG": str(write_config(directory, **storage))}
        done = dsecctl("bench", "files", *SMALL, "--file-mb=1000", env=env, timeout=None)
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)
    assert done.returncode and "this needs 5024 MiB free in" in done.stderr


@pytest.mark.thorough
def test_the_slower_cases_run(bench, tmp_path):
    names = ["burst", "stop", "fork", "density", "pause", "ksm", "linked", "classes", "overcommit"]
    names += ["fncall", "fncall-burst", "rules", "domain", "packages", "scaling", "cli"]
    names += ["copy-again", "store-size", "tree", "job-size"]
    if shutil.which("buildah"):
        names.append("build")
    if shutil.which("podman"):
        names.append("docker-api")
    if servers.find_weed():
        names.append("mixed")
    done = bench(*names, *SMALL, "--samples=1", "--burst-size=1", "-o", "out")
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "out").read_text())["cases"]
    assert [*dict.fromkeys(case["case"] for case in found)] == names


def test_every_case_exists():
    for case in catalog.CASES.values():
        module, function = case.function.split(".")
        cases = importlib.import_module(f"dsec.tools.bench.cases.{module}")
        assert callable(getattr(cases, function))


@pytest.mark.parametrize(
    ("after", "verdict", "code"),
    [
        ({"slowdown": 1.15}, "slower", 1),
        ({"slowdown": 1.15, "machine": 0.7}, "slower", 1),
        ({"slowdown": 0.8}, "faster", 0),
        ({"machine": 1.5}, "same", 0),
        ({"slowdown": 1.05}, "same", 0),
        ({"failed": {"burst": "it broke"}}, "same", 1),
        ({"slowdown": 2, "count": 2}, "too few samples", 125),
        ({"cases": []}, "missing", 125),
    ],
)
def test_a_verdict(bench, simulated, after, verdict, code):
    done = bench("compare", "--json", simulated("a"), simulated("b", **after))
    assert ([x["verdict"] for x in json.loads(done.stdout)], done.returncode) == ([verdict], code)


def test_a_row_that_cannot_be_judged_does_not_pass_unasked(bench, simulated):
    runs = simulated("a", extra=1), simulated("b")
    done = bench("compare", *runs)
    assert done.returncode == 125 and "missing" in done.stderr
    assert bench("compare", "--lenient", *runs).returncode == 0


@pytest.mark.parametrize(("machine", "code"), [(1, 1), (1 / 1.3, 0)])
def test_a_case_is_no_slower_for_another_setting_getting_faster(bench, simulated, machine, code):
    before = simulated("a", marks={"is_its_own_peer": True})
    assert bench("compare", before, simulated("b", 1.3, machine)).returncode == code


def test_a_run_that_cannot_start_leaves_the_earlier_one(bench, tmp_path):
    (tmp_path / "out").write_text("kept")
    assert bench("-o", "out", "lifecyle").returncode
    assert (tmp_path / "out").read_text() == "kept"
    assert "cannot write" in bench("-o", "out/below").stderr


@pytest.mark.parametrize("part", [{"failed": []}, {"time": 10**400}])
def test_a_run_with_a_bad_part_is_no_regression(bench, simulated, part):
    assert bench("compare", simulated("a"), simulated("b", **part)).returncode == 125


def test_the_p_value_is_that_of_all_orders():
    values = range(9)
    found = [
        compare.p_value(ones, [x for x in values if x not in ones])
        for ones in itertools.combinations(values, 4)
    ]
    for p in {*found} - {1}:
        assert sum(each <= p for each in found) / len(found) == pytest.approx(p)
    assert compare.p_value([1] * 10, [1] * 10) == 1


def test_a_report_is_one_page_in_which_text_stays_text(bench, simulated, tmp_path):
    assert bench("report", simulated("a"), "-o", "page").returncode == 0
    page = (tmp_path / "page").read_text()
    assert "&lt;b&gt;case" in page and not re.search("<script|<b>|src=|href=", page)
    plot = ET.fromstring(bench("report", "a", "--svg").stdout)
    assert "<b>case / crun run" in plot.itertext()


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "not from"), ("[]", "not from"), ('{"format": 1}', "lacks"), ('{"format": 2}', "newer")],
)
def test_a_bad_run_is_refused(bench, tmp_path, text, cause):
    (tmp_path / "bad").write_text(text)
    (tmp_path / "page").write_text("kept")
    done = bench("report", "bad", "-o", "page")
    assert (done.returncode, (tmp_path / "page").read_text()) == (125, "kept")
    assert cause in done.stderr


def test_the_workload_has_the_papers_shape():
    agents = workload.agents(1000)
    lives = statistics.quantiles((each.life_s * workload.SCALE for each in agents), n=100)
    assert [lives[49], lives[98]] == pytest.approx([17 * 60, 3 * 3600], rel=0.03)
    assert {*collections.Counter(each.image for each in agents).values()} == {1, 2, 3}
    assert sum(each.is_busy for each in agents) == 100
