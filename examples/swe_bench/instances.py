"""Turns a row of SWE-bench into a `Task`, whose image has none of the repository's future."""

import dataclasses
import json
import shlex
from dataclasses import dataclass
from typing import Any

from swebench.harness.constants import MAP_REPO_VERSION_TO_SPECS
from swebench.harness.log_parsers import MAP_REPO_TO_PARSER
from swebench.harness.test_spec.python import get_test_directives
from unidiff import PatchSet

from libdsec import DSecClient, DSecContainerRunArgs, Sandbox, Task, Verdict

REPOSITORY = "/testbed"
ACTIVATE = "source /opt/miniconda3/bin/activate; conda activate testbed"
REPORT = "/tmp/report.xml"
TEST_PATCH = "/tmp/tests.patch"

# A checkout of an old commit still has the later ones, in its packs. So the history is replaced by
# a new one, which has only what leads up to that commit. Builds read their version from the tags.
FORGET_THE_FUTURE = """
set -e
git init -q --bare /tmp/past
git tag --merged HEAD | sed 's|.*|refs/tags/&:refs/tags/&|' |
    xargs git -C /tmp/past fetch -q --no-tags --update-shallow "$PWD" HEAD:refs/heads/main
rm -rf .git /tmp/past/FETCH_HEAD
mv /tmp/past .git
git config core.bare false
git symbolic-ref HEAD refs/heads/main
git reset -q
"""


class Unusable(Exception):
    """An instance cannot give a reward that means anything."""


@dataclass
class Instance:
    """One row of SWE-bench, with the task that grades it."""

    row: dict[str, Any]
    task: Task

    def run_args(self, job: str) -> DSecContainerRunArgs:
        labels = {"instance": self.task.name}
        return DSecContainerRunArgs(self.task.image, job=job, labels=labels, **self.task.run_args)

    @property
    def has_report(self) -> bool:
        """Whether its tests write a JUnit report. Django's and SymPy's runners cannot."""
        return "required_tests" in self.task.verify

    def is_resolved(self, verdict: Verdict) -> bool:
        if self.has_report:
            return verdict.exit_code == 0
        statuses = MAP_REPO_TO_PARSER[self.row["repo"]](verdict.stdout, None)
        have_passed = all(statuses.get(name) == "PASSED" for name in tests_of(self.row))
        return have_passed and verdict.exit_code == 0 and not verdict.changed_hooks

    async def grade(self, sandbox: Sandbox) -> Verdict:
        return await sandbox.verify(**self.task.verify_arguments())


def tests_of(row: dict[str, Any]) -> list[str]:
    """Return the tests that a fix must make pass, and those that it must not break."""
    columns = (row["FAIL_TO_PASS"], row["PASS_TO_PASS"])
    return [name for x in columns for name in (json.loads(x) if isinstance(x, str) else x)]


def files_of(patch: str) -> list[str]:
    """Return the absolute paths of the files that a patch changes."""
    return [f"{REPOSITORY}/{each.path}" for each in PatchSet(patch)]


def _node_ids(row: dict[str, Any]) -> list[str]:
    """Return the tests' names as pytest has them.

    SWE-bench has read them from pytest's output. So each is cut at its first space, and some come
    from what a test has printed, and name no test of the files that are run.
    """
    files = get_test_directives(row)
    ids = [name for name in tests_of(row) if name.partition("::")[0] in files]
    return [f"{name}*" if "[" in name and not name.endswith("]") else name for name in ids]


def _task(row: dict[str, Any], image: str) -> Task:
    specs = MAP_REPO_VERSION_TO_SPECS[row["repo"]][row["version"]]
    run_tests = f"{specs['test_cmd']} {shlex.join(get_test_directives(row))}"
    verify: dict[str, Any] = {
        "files": {TEST_PATCH: row["test_patch"]},
        "exclude": [f"{REPOSITORY}/.git", *files_of(row["test_patch"])],
        "merge_stderr": True,
        "timeout": 1800,
    }
    if run_tests.startswith(("pytest", "tox")):
        run_tests += f" --junitxml={REPORT}"
        verify |= {"required_tests": _node_ids(row), "junit_report": REPORT}
    # The same files can have tests that fail with any fix, so the runner's exit code says nothing.
    steps = [*specs.get("eval_commands", ()), f"git apply {TEST_PATCH} || exit", run_tests, "true"]
    return Task(
        image=image,
        command="\n".join(steps),
        paths=[REPOSITORY],
        name=row["instance_id"],
        run_args={"workdir": REPOSITORY, "shell_init": ACTIVATE},
        verify=verify,
        solution=f"printf %s {shlex.quote(row['patch'])} | git apply",
    )


async def prepare(client: DSecClient, row: dict[str, Any], image: str) -> Instance:
    """Store the instance's image without its future, and check that it needs the gold patch."""
    instance = Instance(row, _task(row, f"swe-bench/{row['instance_id'].lower()}"))
    args = dataclasses.replace(instance.run_args("swe-bench-preparation"), container_image=image)
    async with await client.run_container(args) as sandbox:
        await sandbox.run_shell(FORGET_THE_FUTURE, check=True)
        await sandbox.pack_diff(instance.task.image)
        [untouched] = await sandbox.fork(1)
        async with untouched:
            await sandbox.run_shell(instance.task.solution or "", check=True)
            instance = _as_the_gold_patch_passes(instance, await instance.grade(sandbox))
            if instance.is_resolved(await instance.grade(untouched)):
                raise Unusable("it counts as resolved with no patch")
    return instance


def _as_the_gold_patch_passes(instance: Instance, verdict: Verdict) -> Instance:
    """Return the instance without the tests that its gold patch skips, given that one's verdict.

    SWE-bench lists tests that are marked as expected failures, and a report has them as skipped.
    """
    failed = verdict.failed_tests
    required = [x for x in instance.task.verify.get("required_tests", ()) if x not in failed]
    if required and set(failed.values()) == {"skipped"}:
        verify = {**instance.task.verify, "required_tests": required}
        return Instance(instance.row, dataclasses.replace(instance.task, verify=verify))
    if not instance.is_resolved(verdict):
        raise Unusable(f"the gold patch does not resolve it: {failed or verdict.stdout[-500:]!r}")
    return instance
