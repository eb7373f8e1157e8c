"""Runs one script in each of the ways in which an agent's work can run when a fault strikes.

These execution modes are a plain command, a command whose output is streamed, a session's command,
a background job, a grader and a function call.

Typical use:

    with ExecutionModes(client, args) as modes:  # sandboxes and sessions are made while all is well
        break_something()
        modes.start("some shell text", timeout=5)
        ...
        repair_it()
        assert_true_or_retryable(modes.outcomes(), exit_code=0, stdout="the right answer\\n")
"""

import contextlib
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from libdsec import DSecError, DSecFnCallArgs

IN_A_SANDBOX = ("command", "streaming", "session", "background", "grader")
ALL = (*IN_A_SANDBOX, "function call")


class Outcome(NamedTuple):
    """The part of a result that every mode can report."""

    exit_code: int
    stdout: str


def _of(result):
    return Outcome(result.exit_code, result.stdout)


class ExecutionModes:
    """Runs one script in each named mode, side by side. Each has a sandbox of its own."""

    def __init__(self, client, args, names=ALL):
        self._client, self._args, self._names = client, args, names
        self._stack = contextlib.ExitStack()
        self._pool = ThreadPoolExecutor(len(names))
        self._futures = {}
        self.sandboxes = {}

    def __enter__(self):
        with self._stack as stack:
            stack.enter_context(self._pool)
            for name in self._names:
                if name != "function call":
                    sandbox = self._client.run_container(self._args)
                    self.sandboxes[name] = stack.enter_context(sandbox)
            if "session" in self._names:
                self._shell = self.sandboxes["session"].session()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def start(self, script, timeout):
        """Start the script in every mode, and return at once.

        In the mode "background" it runs under timeout(1), and no call is in flight meanwhile.
        """
        for name in self._names:
            run = getattr(self, "_" + name.replace(" ", "_"))
            self._futures[name] = self._pool.submit(run, script, timeout)
        self._timeout = timeout

    def outcomes(self):
        """Wait for every mode, and return the Outcome of each, or the DSecError that it raised."""
        found = {}
        for name, future in self._futures.items():
            try:
                found[name] = future.result()
                if name == "background":
                    found[name] = self._collect_background()
            except DSecError as error:
                found[name] = error
        return found

    def _command(self, script, timeout):
        return _of(self.sandboxes["command"].run_shell(script, timeout=timeout))

    def _streaming(self, script, timeout):
        pieces = []

        def keep(stream, data):
            if stream == "stdout":
                pieces.append(data)

        result = self.sandboxes["streaming"].run_shell(script, timeout=timeout, on_output=keep)
        return Outcome(result.exit_code, b"".join(pieces).decode())

    def _session(self, script, timeout):
        return _of(self._shell.run_shell(f"({script}\n)", timeout=timeout))

    def _background(self, script, timeout):
        job = f"timeout -s KILL {timeout} bash -c {shlex.quote(script)}; echo $? >/dev/shm/status"
        self.sandboxes["background"].run_shell(f"(sleep 0.2; {job}) >/dev/shm/log 2>/dev/null &")

    def _collect_background(self):
        sandbox = self.sandboxes["background"]
        deadline = time.monotonic() + self._timeout + 60
        while not (status := sandbox.run_shell("echo -n $(</dev/shm/status)").stdout):
            assert time.monotonic() < deadline, "the background job never ended"
            time.sleep(0.1)
        return Outcome(int(status), sandbox.read_file("/dev/shm/log").decode())

    def _grader(self, script, timeout):
        options = {"paths": ["/srv"], "network_rules": self._args.network_rules, "timeout": timeout}
        return _of(self.sandboxes["grader"].verify(script, **options))

    def _function_call(self, script, timeout):
        image, layers = self._args.container_image, self._args.layers
        args = DSecFnCallArgs(image, script, "bash", layers=layers, timeout=timeout)
        return _of(self._client.run_fncall(args))


def assert_true_or_retryable(outcomes, *, stdout, exit_code=0):
    """Assert that each mode gave either the expected result or a retryable error."""
    wrong = {
        name: outcome
        for name, outcome in outcomes.items()
        if not (
            outcome.retryable
            if isinstance(outcome, DSecError)
            else outcome == Outcome(exit_code, stdout)
        )
    }
    assert outcomes and not wrong, wrong
