"""The job worker that collects a store's garbage, or repairs its listing."""

import os

import trio

from dsec.dsecd import _native
from dsec.dsecd.common.job_main import serve_jobs
from dsec.lazyfs.store import gc, listing
from dsec.lazyfs.store.access import Store
from dsec.lazyfs.store.upkeep import UpkeepJob

_NICENESS = 10


async def _do(job: UpkeepJob) -> object:
    store = Store(job.url, job.timeout_s, if_missing="its location no longer holds the store")
    store.objects.stale_s = job.stale_s
    if job.task == "repair_listing":
        await listing.repair(store)
        return None
    collected, digests = await gc.collect(store, dry_run=job.task == "count_garbage")
    return vars(collected), digests


def _run(job: UpkeepJob) -> object:
    os.nice(_NICENESS)
    _native.use_one_heap()  # A heap for each thread would use up the worker's address space.
    os.environ.update(job.environment)
    return trio.run(_do, job)


if __name__ == "__main__":
    serve_jobs(_run, is_spent=lambda: True)
