"""A task as plain data, which a dataset's row can hold and every trainer's adapter can read."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from libdsec._required_tests import RequiredTests
from libdsec.errors import InvalidArgument

_VERIFY_OPTIONS = frozenset(
    (
        *("layers", "exclude", "files", "fetch_files", "reveal", "network_rules", "qos"),
        *("required_tests", "junit_report", "keep_hooks"),
        *("cwd", "env", "user", "timeout", "stdin", "merge_stderr", "max_output_bytes"),
    )
)
_GRADING_TIMEOUT_S = 600


@dataclass(frozen=True)
class Task:
    """Where an agent works, and how its work is graded.

    The reward is 1 if `Sandbox.verify` gives the exit code 0 for `command`, and otherwise 0.
    """

    image: str
    command: str
    """The shell text that the grader runs."""
    paths: Sequence[str]
    """The grader gets the agent's changes under these paths."""
    name: str = ""
    files: Mapping[str, str] = field(default_factory=dict)
    """These are written into the agent's sandbox before it starts."""
    backend: str = "container"
    run_args: Mapping[str, Any] = field(default_factory=dict)
    verify: Mapping[str, Any] = field(default_factory=dict)
    """Further arguments of `Sandbox.verify`, such as `files` and `required_tests`."""
    solution: str | None = None
    """Shell text that solves the task. Only an audit runs it."""

    def __post_init__(self) -> None:
        for name in ("image", "command", "backend"):
            if not isinstance(getattr(self, name), str) or not getattr(self, name):
                raise InvalidArgument(f"a task's {name} must be text, and not empty")
        if not isinstance(self.name, str) or not isinstance(self.solution, str | None):
            raise InvalidArgument("a task's name and solution must be text")
        is_list = isinstance(self.paths, list | tuple) and self.paths
        if not is_list or not all(isinstance(each, str) for each in self.paths):
            raise InvalidArgument("a task's paths must be a list of at least one path")
        for name in ("files", "run_args", "verify"):
            if not isinstance(getattr(self, name), Mapping):
                raise InvalidArgument(f"a task's {name} must be a map")
        if unknown := self.verify.keys() - _VERIFY_OPTIONS:
            raise InvalidArgument(f"a task's verify takes no {min(unknown)!r}")
        for files in (self.files, self.verify.get("files", {})):
            is_map = isinstance(files, Mapping)
            if not is_map or not all(isinstance(x, str) for x in (*files, *files.values())):
                raise InvalidArgument("a task's files must be a map from paths to texts")
        if self.verify.keys() & {"required_tests", "junit_report"}:
            RequiredTests(self.verify.get("required_tests"), self.verify.get("junit_report"))

    @classmethod
    def parse(cls, value: Self | Mapping[str, Any] | str) -> Self:
        """Return the task that a map of its fields describes, or such a map in JSON."""
        if isinstance(value, cls):
            return value
        try:
            fields = _as_written(json.loads(value) if isinstance(value, str) else value)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"a task is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise InvalidArgument(f"a task must be a map of its fields, not {value!r:.100}")
        if unknown := fields.keys() - {each.name for each in dataclasses.fields(cls)}:
            raise InvalidArgument(f"a task has no field {min(unknown)!r}")
        if missing := {"image", "command", "paths"} - fields.keys():
            raise InvalidArgument(f"a task needs the field {min(missing)!r}")
        return cls(**fields)

    def to_json(self) -> str:
        """Return the task as one line of JSON, for a dataset's column or for an audit."""
        return json.dumps(dataclasses.asdict(self))

    def verify_arguments(self) -> dict[str, Any]:
        """Return all the arguments with which `Sandbox.verify` grades this task."""
        own = {"command": self.command, "paths": self.paths, "timeout": _GRADING_TIMEOUT_S}
        return own | {"starting_files": self.files} | dict(self.verify)


def _as_written(value: Any) -> Any:
    """Undo what a table does to a map that is stored in it.

    It gives each map the keys of all the others, with None as their values, and may turn a list
    into an array.
    """
    if isinstance(value, Mapping):
        return {key: _as_written(each) for key, each in value.items() if each is not None}
    if hasattr(value, "tolist"):
        value = value.tolist()
    return [*map(_as_written, value)] if isinstance(value, list) else value
