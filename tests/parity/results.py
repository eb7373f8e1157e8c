"""Turns a module into verdicts on one side, and keeps runc's verdicts for the next run."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from parity.root import Root
from parity.sides import Runc, Sandboxes
from parity.suites import FAILED, PASSED, Suite, Verdict

UNFINISHED = "(did not finish)"
"""The name of the only verdict of a module that crashed or timed out."""
_DETAIL_CHARACTERS = 2000

Verdicts = dict[str, Verdict]


class Module(NamedTuple):
    """A part of a suite that runs in a container of its own."""

    suite: Suite
    name: str

    def __str__(self) -> str:
        return f"{self.suite.name}:{self.name}"

    def run(self, side: Runc | Sandboxes) -> Verdicts:
        output = side.run(self.suite.script(self.name), self.suite.timeout)
        verdicts = None if output.exit_code is None else self.suite.parse(self.name, output)
        if verdicts is None:
            said = f"{output.stdout}{output.stderr}\nexit code: {output.exit_code}"
            verdicts = {UNFINISHED: Verdict(FAILED, said)}
        return {
            test: Verdict(status, "" if status == PASSED else detail[-_DETAIL_CHARACTERS:])
            for test, (status, detail) in verdicts.items()
        }


class Baseline:
    """runc's verdicts, kept under the root's digest and all else that they depend on."""

    def __init__(self, runc: Runc, root: Root) -> None:
        self._runc = runc
        self._folder = root.tarball.with_name(f"runc-{root.digest[:12]}")
        self._folder.mkdir(exist_ok=True)

    def _path(self, module: Module) -> Path:
        facts = self._runc.description + module.suite.script(module.name)
        return self._folder / f"{hashlib.sha256(facts.encode()).hexdigest()}.json"

    def get(self, module: Module) -> Verdicts:
        """Give the verdicts that were kept, or run the module if there are none."""
        try:
            kept = json.loads(self._path(module).read_text())
        except FileNotFoundError:
            return self.renew(module)
        return {test: Verdict(*verdict) for test, verdict in kept.items()}

    def renew(self, module: Module) -> Verdicts:
        """Run the module, and keep its verdicts if it finished."""
        verdicts = module.run(self._runc)
        if UNFINISHED not in verdicts:
            path = self._path(module)
            path.with_suffix(".draft").write_text(json.dumps(verdicts))
            path.with_suffix(".draft").rename(path)
        return verdicts
