"""Decides what a sandbox's outcome is, and to which of its job's categories it belongs."""

import dataclasses
import re
from typing import Any

from dsec.dsecd.trajectories.secrets import Secrets
from libdsec.results import Result, SandboxInfo
from libdsec.summaries import EVERYTHING, SandboxOutcome, SandboxSummary

_SUSPICIOUS_EVENTS = frozenset(
    (
        "changed_hook",
        "changed_program",
        "denied_connection",
        "denied_name",
        "escaping_link",
        "refused_call",
        "withheld_package",
    )
)
_CAUSE_OF_ENDING = {"disk_full": "disk"}
_CAUSE_OF_VERDICT = {"out_of_memory": "memory", "timed_out": "timeout", "ungradable": "ungradable"}
_LIMITS_THAT_EXPLAIN = ("memory", "disk", "pids", "timeout")
_MAX_ERROR_CHARACTERS = 200
_VARYING = re.compile(r"0x[0-9a-f]+|[0-9]+\.[0-9]+")
"""Addresses and durations, which would make each error unlike all others."""


def facts_of(info: SandboxInfo) -> dict[str, Any]:
    """Return the fields of a summary that come from a sandbox's info."""
    return {
        "id": info.id,
        "project": info.project,
        "job": info.job,
        "labels": info.labels,
        "backend": info.backend,
        "image": info.container_image,
        "created_at": info.created_at,
        "ended_at": info.ended_at,
        "reason": info.reason,
        "fault": info.fault,
        "platform_fault": info.platform_faults[0].cause if info.platform_faults else None,
        "memory_limit_mb": info.memory_limit_mb,
        "rollout": info.rollout,
    }


def event_name(kind: str, subject: str) -> str:
    return f"limit:{subject}" if kind == "limit" else kind


def _last_line(*outputs: str) -> str | None:
    """Return the last line with any words in it, of the first output that has one."""
    for output in outputs:
        for line in reversed(output.splitlines()):
            if text := line.strip(" \t=-_"):
                return text[:_MAX_ERROR_CHARACTERS]
    return None


def facts_of_verdict(verdict: Result, secrets: Secrets) -> dict[str, Any]:
    """Return the fields of a summary that come from a verdict, and the wait to add."""
    error = None
    if verdict.exit_code:
        error = _last_line(*map(secrets.shown_text, (verdict.stderr, verdict.stdout)))
    return {
        "verdict_exit_code": verdict.exit_code,
        "verdict_outcome": verdict.outcome,
        "error": error,
        "grader_fault": None,
        "waited_s": verdict.stalled_s,
    }


def has_failed(summary: SandboxSummary) -> bool:
    has_low_reward = summary.reward is not None and summary.reward <= 0
    return bool(summary.verdict_exit_code) or has_low_reward or summary.fault == "agent"


def _outcome(summary: SandboxSummary) -> SandboxOutcome:
    if summary.platform_fault or summary.grader_fault:
        return "platform_fault"
    if has_failed(summary):
        return "failed"
    if summary.verdict_exit_code is not None or summary.reward is not None:
        return "passed"
    return "running" if summary.ended_at is None else "ungraded"


def _cause(summary: SandboxSummary) -> str:
    if summary.fault == "agent" and summary.reason:
        return _CAUSE_OF_ENDING.get(summary.reason, summary.reason)
    if summary.verdict_outcome in _CAUSE_OF_VERDICT:
        return _CAUSE_OF_VERDICT[summary.verdict_outcome]
    hit = (each for each in _LIMITS_THAT_EXPLAIN if f"limit:{each}" in summary.events)
    return next(hit, "wrong_answer")


def concluded(summary: SandboxSummary) -> SandboxSummary:
    """Return a summary with the fields that follow from its others."""
    outcome = _outcome(summary)
    return dataclasses.replace(
        summary,
        outcome=outcome,
        cause=_cause(summary) if outcome == "failed" else None,
        is_suspect=outcome == "passed" and not _SUSPICIOUS_EVENTS.isdisjoint(summary.events),
    )


def categories_of(summary: SandboxSummary) -> dict[str, float]:
    """Return the names of a sandbox's categories, each with what it adds to the total there."""
    names = [f"outcome:{summary.outcome}", *(f"event:{each}" for each in summary.events)]
    if summary.is_suspect:
        names.append("suspect")
    if summary.cause:
        names.append(f"cause:{summary.cause}")
    if summary.platform_fault or summary.grader_fault:
        names.append("fault:platform")
    elif summary.fault:
        names.append(f"fault:{summary.fault}")
    if summary.reason not in (None, "stopped"):
        names.append(f"ending:{summary.reason}")
    if error := summary.platform_fault or summary.grader_fault or summary.error:
        error = error.encode(errors="backslashreplace").decode()  # SQLite takes no surrogates.
        names.append(f"error:{_VARYING.sub('#', error[:_MAX_ERROR_CHARACTERS])}")
    if summary.memory_peak_bytes is not None:
        tenths = min(9, 10 * summary.memory_peak_bytes // (summary.memory_limit_mb << 20))
        names.append(f"memory:{10 * tenths}")
    categories = dict.fromkeys(names, 0.0) | {EVERYTHING: summary.waited_s}
    if summary.reward is not None:
        rounded = float(f"{summary.reward:.2g}") or 0  # Zero has no sign.
        categories[f"reward:{rounded:g}"] = summary.reward
    return categories
