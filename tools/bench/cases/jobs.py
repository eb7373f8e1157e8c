"""The case on the reports of jobs: one job beside another that is 32 times as large."""

import contextlib
import dataclasses
import functools
import json
import subprocess
import sys
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any

import anyio

from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import Bench, run_rounds, timed

_GROWTH = 32
_AT_ONCE = 8
_FAILING_ONE_IN = 8


async def _fill(bench: Bench, job: str, count: int) -> None:
    """Give a job that many ended sandboxes, each with a reward."""
    numbers = iter(range(count))

    async def work() -> None:
        for number in numbers:
            args = dataclasses.replace(bench.args, job=job, labels={"task": str(number)})
            async with await bench.client.run_container(args) as sandbox:
                await sandbox.record_reward(number % _FAILING_ONE_IN > 0)

    async with anyio.create_task_group() as tasks:
        for _ in range(_AT_ONCE):
            tasks.start_soon(work)


@contextlib.contextmanager
def _web_view(dsecctl: list[str]) -> Iterator[Callable[[str], Any]]:
    """Run `dsecctl ui`, and yield a function that fetches one of its page's documents."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([*dsecctl, "ui"], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            origin, _, token = server.stdout.readline().strip().partition("/?token=")

            def fetch(secret: str, name: str) -> Any:
                headers = {"Authorization": f"Bearer {secret}"}
                request = urllib.request.Request(f"{origin}/api/{name}", headers=headers)
                with opener.open(request) as response:
                    return json.load(response)

            yield functools.partial(fetch, fetch(token, "key")["key"])
        finally:
            server.terminate()


async def job_size(bench: Bench) -> list[dict[str, Any]]:
    """Time `job show` and a job's page. `samples` is the size of the small job."""
    sizes = {"small": bench.samples, "large": _GROWTH * bench.samples}
    for job, size in sizes.items():
        await _fill(bench, job, size)
    await bench.wait_for_teardown()
    dsecctl = [sys.executable, "-Pm", "dsec.tools.dsecctl", f"--address={bench.client.address}"]

    def show(*words: str) -> None:
        subprocess.run([*dsecctl, "job", "show", *words], stdout=subprocess.DEVNULL, check=True)

    with _web_view(dsecctl) as fetch:
        work: dict[str, tuple[str, Callable[[str], object]]] = {
            "job-show": ("`dsecctl job show`", show),
            "job-show-json": ("`dsecctl job show --json`", functools.partial(show, "--json")),
            "job-page": ("the document of a job's page", lambda job: fetch(f"job?name={job}")),
        }
        results = []
        for name, (what, function) in work.items():
            samplers = {job: timed(functools.partial(function, job)) for job in sizes}
            times = await run_rounds(samplers, max(1, bench.samples // 100), warm_up=1)
            description = f"{what}, with {sizes['large']} sandboxes and with {sizes['small']}"
            results.append(summarise(name, description, "small", times))
        return results
