"""Turns a module into verdicts on one side, and keeps runc's output for the next run."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from parity.root import Root
from parity.sides import Runc, Sandboxes
from parity.suites import FAILED, Output, Suite, Verdict

UNFINISHED = "(did not finish)"
"""The name of the only verdict of a module that crashed or timed out."""

Verdicts = dict[str, Verdict]


class Module(NamedTuple):
    """A part of a suite that runs in a container of its own."""

    suite: Suite
    name: str

    def __str__(self) -> str:
        return f"{self.suite.name}:{self.name}"

    def run(self, side: Runc | Sandboxes) -> Output:
        return side.run(self.suite.script(self.name), self.suite.timeout)

    def verdicts(self, output: Output) -> Verdicts:
        verdicts = None if output.exit_code is None else self.suite.parse(self.name, output)
        if verdicts is None:
            said = f"{output.stdout}{output.stderr}\nexit code: {output.exit_code}"
            verdicts = {UNFINISHED: Verdict(FAILED, said)}
        return verdicts


class Baseline:
    """runc's results, kept under the root's digest and all else that they depend on."""

    def __init__(self, runc: Runc, root: Root) -> None:
        self._runc = runc
        self._directory = root.tarball.with_name(f"runc-{root.digest[:12]}")
        self._directory.mkdir(exist_ok=True)

    def _path(self, module: Module) -> Path:
        facts = self._runc.description + module.suite.script(module.name)
        digest = hashlib.sha256(facts.encode()).hexdigest()
        return self._directory / f"{module.name.replace('/', '-')}-{digest[:16]}.json"

    def get(self, module: Module) -> Verdicts:
        """Return the verdicts of the run that was kept, or run the module if there is none."""
        try:
            kept = json.loads(self._path(module).read_text())
        except FileNotFoundError:
            return self.renew(module)
        return module.verdicts(Output(*kept))

    def renew(self, module: Module) -> Verdicts:
        """Run the module, and keep its output if it finished."""
        output = module.run(self._runc)
        verdicts = module.verdicts(output)
        if UNFINISHED not in verdicts:
            path = self._path(module)
            path.with_suffix(".draft").write_text(json.dumps(output))
            path.with_suffix(".draft").rename(path)
        return verdicts
