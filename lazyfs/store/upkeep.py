"""Runs the work that reads all of a store in a process of its own, so that it slows no create."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from dsec.dsecd.common.job_pool import ignore_progress, run_job
from dsec.lazyfs.store.access import Store
from libdsec.results import Collected

Task = Literal["gc", "count_garbage", "repair_listing"]


@dataclass(frozen=True, kw_only=True)
class UpkeepJob:
    """What the daemon asks of `upkeep_worker`."""

    task: Task
    url: str
    timeout_s: float
    stale_s: float
    environment: dict[str, str]
    """The store's credentials, which a helper does not inherit."""


def credentials_in_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("AWS_")}


async def _run(store: Store, task: Task) -> Any:
    await store.check(store.timeout_s)
    job = UpkeepJob(
        task=task,
        url=store.url,
        timeout_s=store.timeout_s,
        stale_s=store.objects.stale_s,
        environment=credentials_in_environment(),
    )
    worker = "dsec.lazyfs.store.upkeep_worker"
    return await run_job("the store's helper", worker, job, ignore_progress)


async def collect(store: Store, *, dry_run: bool) -> tuple[Collected, list[str]]:
    """Do what `gc.collect` does."""
    totals, digests = await _run(store, "count_garbage" if dry_run else "gc")
    return Collected(**totals), digests


async def repair_listing(store: Store) -> None:
    await _run(store, "repair_listing")
