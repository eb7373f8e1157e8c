"""The client's calls that say how jobs have fared. Each shard answers, and these add that up."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from libdsec._inputs import to_list
from libdsec._requester import Requester
from libdsec.errors import NotFound
from libdsec.protocol import operations
from libdsec.results import from_wire
from libdsec.summaries import EVERYTHING, JobCategory, JobInfo, JobReport, SandboxSummary


@dataclass
class _Sum:
    """One category of one job, over all shards."""

    size: int = 0
    total: float = 0
    last_at: float = 0
    ids: list[str] = field(default_factory=list)


def _add_up(rows: Iterable[dict[str, Any]]) -> dict[str, dict[str, _Sum]]:
    jobs = defaultdict[str, dict[str, _Sum]](dict)
    for row in (each for each in rows if "job" in each):
        category = jobs[row["job"]].setdefault(row["name"], _Sum())
        category.size += row["size"]
        category.total += row["total"]
        category.last_at = max(category.last_at, row["last_at"])
        category.ids += row["ids"]
    return jobs


def _of_kind(categories: dict[str, _Sum], kind: str) -> dict[str, _Sum]:
    start = f"{kind}:"
    return {name.removeprefix(start): x for name, x in categories.items() if name.startswith(start)}


def _missing_nodes(rows: Iterable[dict[str, Any]]) -> list[str]:
    return sorted(row["missing_node"] for row in rows if "missing_node" in row)


def _info(job: str, categories: dict[str, _Sum], missing_nodes: list[str]) -> JobInfo:
    rewards = _of_kind(categories, "reward").values()
    rewarded = sum(each.size for each in rewards)
    return JobInfo(
        job=job,
        sandboxes=categories.get(EVERYTHING, _Sum()).size,
        outcomes={name: each.size for name, each in _of_kind(categories, "outcome").items()},
        suspects=categories.get("suspect", _Sum()).size,
        mean_reward=sum(each.total for each in rewards) / rewarded if rewarded else None,
        function_calls={name: each.size for name, each in _of_kind(categories, "call").items()},
        last_at=max(each.last_at for each in categories.values()),
        missing_nodes=missing_nodes,
    )


class JobCalls:
    """The part of `DSecClient` that reports on jobs."""

    _requester: Requester

    async def list_jobs(self) -> list[JobInfo]:
        """Return the main figures of each job, the most recently active first."""
        rows = await self._requester.rows(operations.JOB_CATEGORIES, {})
        missing = _missing_nodes(rows)
        infos = (_info(job, sums, missing) for job, sums in _add_up(rows).items())
        return sorted(infos, key=lambda info: -info.last_at)

    async def job_report(self, job: str, *, max_ids: int | None = None) -> JobReport:
        """Sort a job's sandboxes into categories, and give all the ids of each, or `max_ids`."""
        arguments = {"job": job, "max_ids": max_ids}
        rows = await self._requester.rows(operations.JOB_CATEGORIES, arguments)
        sums = _add_up(rows).get(job)
        if not sums:
            raise NotFound(f"there is no job {job!r}, or it is past the logs' retention")
        categories = {
            name: JobCategory(each.size, each.ids[:max_ids])
            for name, each in sorted(sums.items(), key=lambda item: (-item[1].size, item[0]))
            if name != EVERYTHING and not name.startswith("call:")
        }
        return JobReport(
            **vars(_info(job, sums, _missing_nodes(rows))),
            waited_s=sums.get(EVERYTHING, _Sum()).total,
            failed=categories.get("outcome:failed", JobCategory(0, [])).ids,
            categories=categories,
        )

    async def summaries(
        self,
        *,
        job: str | None = None,
        categories: Sequence[str] = (),
        since: float | None = None,
        until: float | None = None,
        limit: int | None = None,
    ) -> list[SandboxSummary]:
        """Return the sandboxes that are in all these categories: suspects first, then the newest.

        `since` and `until` bound the time at which they were made.
        """
        arguments = {
            "job": job,
            "categories": to_list("categories", categories, "names of categories"),
            "since": since,
            "until": until,
            "limit": limit,
        }
        rows = await self._requester.rows(operations.SUMMARIES, arguments)
        found = [from_wire(SandboxSummary, row) for row in rows]
        return heapq.nsmallest(limit or len(found), found, key=lambda each: each.order)

    async def summary(self, id: str) -> SandboxSummary:
        """Return how one sandbox has fared, by its id or a prefix. This is not activity."""
        return await self._requester.call(operations.SUMMARY, {"id": id})
