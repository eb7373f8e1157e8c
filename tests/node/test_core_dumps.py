"""Tests the limit that keeps a sandbox's crashes away from the host's handler of core dumps.

The lab tests it with a real handler.
"""

import signal

from libdsec import DSecFnCallArgs
from support.crashes import CHANGE_THE_LIMIT, expected_limit

SHOW = f"{CHANGE_THE_LIMIT}\nprint(resource.getrlimit(resource.RLIMIT_CORE))"
BOTH_LIMITS = f"({expected_limit()}, {expected_limit()})\n"


def test_a_command_may_set_its_core_limit_and_it_stays_at_one(sandbox):
    script = 'ulimit -c 0 && ulimit -c unlimited && prlimit --core=0 python3 -c "$0"'
    result = sandbox.exec(["bash", "-c", script, SHOW])
    assert (result.stdout, result.stderr) == (BOTH_LIMITS, "")


def test_a_function_call_may_set_its_core_limit_and_it_stays_at_one(client):
    result = client.run_fncall(DSecFnCallArgs("debian", SHOW))
    assert (result.stdout, result.stderr) == (BOTH_LIMITS, "")


def test_other_limits_can_still_be_changed(sandbox):
    script = "ulimit -n 99 -f 7 && prlimit --cpu=5 bash -c 'ulimit -n; ulimit -f; ulimit -t'"
    assert sandbox.run_shell(script).stdout == "99\n7\n5\n"


def test_a_crash_dumps_no_core(sandbox):
    result = sandbox.run_shell("cd /tmp; ulimit -c unlimited; sh -c 'kill -SEGV $$'; echo $?; ls")
    assert result.stdout == f"{128 + signal.SIGSEGV}\n"
    assert "core dumped" not in result.stderr
