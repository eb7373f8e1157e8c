"""The handlers that note a reward, and that say how sandboxes and jobs have fared."""

import contextlib
import itertools

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.outcomes.outcomes import Selection
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.trajectories.secrets import Secrets
from dsec.dsecd.trajectories.trajectory import StepWriter
from libdsec import credentials
from libdsec.errors import InvalidArgument, NotFound, QuotaExceeded, Unavailable
from libdsec.protocol import operations, requests
from libdsec.results import SandboxInfo
from libdsec.summaries import SandboxSummary


def _refuse_grader(info: SandboxInfo) -> None:
    if info.graded:
        raise InvalidArgument(f"{info.id[:12]} is a grader; ask for its agent, {info.graded[:12]}")


@handles(operations.RECORD_REWARD)
async def record_reward(context: Context, request: requests.RecordReward) -> None:
    """Note a reward. It writes its own step, since it also serves a sandbox that has ended."""
    found = context.find(request.id)
    info = context.info(request.id)
    _refuse_grader(info)
    context.node.outcomes.note_now(info, reward=float(request.value))
    trajectory = context.node.trajectories.find(info.id)
    if trajectory is None:
        return
    details = dict(request.details)
    with contextlib.suppress(QuotaExceeded, Unavailable, OSError):
        if isinstance(found, Sandbox):
            context.node.sandboxes.add_secrets(found, credentials.find(details))
            secrets = found.secrets
        else:
            secrets = Secrets()
            secrets.learn(credentials.find(details))
            if len(details) > 0 and await run_blocking(trajectory.had_secrets):
                details = {name: _only_a_number(value) for name, value in details.items()}
        step = StepWriter(trajectory, context.call.request_id, secrets, is_whole=True)
        step.begin(operations.RECORD_REWARD.name, {"value": request.value, "details": details})
        step.end(None, None)


def _only_a_number(value: object) -> object:
    return value if isinstance(value, int | float) else "[not logged, as it may have a secret]"


@handles(operations.SUMMARY)
async def summary(context: Context, request: requests.OnSandbox) -> SandboxSummary:
    found = context.find(request.id)
    info = context.info(request.id)
    _refuse_grader(info)
    if info.state == "ended":
        await context.node.manager.wait_until_finished(info.id)
    elif isinstance(found, Sandbox):
        context.node.outcomes.note(info)
    if known := context.node.outcomes.get(info.id):
        return known
    raise NotFound(f"the node no longer has a summary of sandbox {info.id[:12]}")


@handles(operations.SUMMARIES)
async def summaries(context: Context, request: requests.Summaries) -> None:
    wanted = Selection(
        project=context.listed_project,
        job=request.job,
        categories=request.categories,
        since=request.since,
        until=request.until,
        limit=request.limit,
    )
    for shard in context.node.shards:
        await context.call.write_rows(await shard.summaries(wanted))


@handles(operations.JOB_CATEGORIES)
async def job_categories(context: Context, request: requests.JobCategories) -> None:
    project = context.listed_project
    found = await context.node.on_each_shard(
        lambda shard: shard.job_categories(project, request.job, request.max_ids)
    )
    await context.call.write_rows(itertools.chain(*found))
