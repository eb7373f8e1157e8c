"""Samples that meet a fault and would be scored all the same, each by the scenario of its name."""

import asyncio
import contextlib
import os

import no_tokenizer  # noqa: F401
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import solver
from inspect_ai.util import SandboxEnvironmentSpec, sandbox
from other_client import cause_a_fault

from libdsec import Unavailable
from libdsec.adapters.inspect_ai import DSecConfig


@solver
def scenario():
    async def solve(state, generate):
        await sandbox().exec(["true"])
        if state.sample_id == "swallowed":
            with contextlib.suppress(Unavailable):
                await sandbox().exec(["sh", "-c", os.environ["USE_THE_BROKEN_UPSTREAM"]])
        elif state.sample_id != "untouched":
            await asyncio.to_thread(cause_a_fault, sample=state.sample_id, service=state.sample_id)
        return state

    return solve


@scorer(metrics=[mean()])
def without_the_sandbox():
    async def score(state, target):
        return Score(value=int(state.sample_id == "untouched"))

    return score


def sample(id):
    run_args = {"network_rules": {"broken": True}, "labels": {"sample": id}}
    config = DSecConfig(source="compose.yaml", run_args=run_args)
    return Sample("", id=id, sandbox=SandboxEnvironmentSpec("dsec", config))


@task
def faults():
    samples = [*map(sample, ["untouched", "swallowed", "default", "other"])]
    return Task(samples, solver=scenario(), scorer=without_the_sandbox(), model="mockllm/model")
