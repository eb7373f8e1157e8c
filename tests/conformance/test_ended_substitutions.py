"""Tests that when a session's command is ended within `$(...)`, the outer command never runs."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from libdsec import SessionEnded

UP = "echo up >&2"
SUBSTITUTIONS = [
    f"rm -rf /work/$({UP}; sleep 901; echo tmp)",
    f"rm -rf /work/`{UP}; sleep 901 && echo tmp`",
    f"rm -rf /work/$(echo $({UP}; sleep 901 && echo tmp))",
    f"f() {{ rm -rf /work/$({UP}; sleep 901 && echo tmp); }}; f",
    f"(rm -rf /work/$({UP}; sleep 901 && echo tmp))",
    f": | rm -rf /work/$({UP}; sleep 901 && echo tmp)",
    f"rm -rf /work/$({UP}; sleep 901 && echo tmp) & wait",
    f"sh -c 'rm -rf /work/$({UP}; sleep 901 && echo tmp)'",
    f"name=$({UP}; sleep 901 && echo tmp)",
    f"trap '' URG; rm -rf /work/$({UP}; sleep 901 && echo tmp)",
    # These close their output, so the shell waits for them just as for a command.
    f"rm -rf /work/$(exec >/dev/null; {UP}; sleep 901)",
    f"rm -rf /work/$(exec >/dev/null; {UP}; sleep 901)$(echo tmp)",
    f": >/work/file$(exec >/dev/null; {UP}; sleep 901)",
]


@pytest.fixture(params=["bash", "dash", "busybox"])
def shell(request, sandbox):
    """Make the named shell the one that the sandbox's sessions get."""
    if request.param == "busybox":
        if not (program := shutil.which("busybox")):
            pytest.skip("needs busybox-static")
        sandbox.remove("/usr/bin/sh")
        sandbox.write_file("/usr/bin/sh", Path(program).read_bytes(), mode=0o755)
    if request.param != "bash":
        sandbox.remove("/usr/bin/bash")
    sandbox.write_file("/work/file", "kept")
    return request.param


def end(session, script, how):
    """Run a script, and end it by a timeout, or by an interrupt once it has printed."""
    if how == "timeout":
        assert session.run_shell(script, timeout=0.1).outcome == "timed_out", script
        return
    started = threading.Event()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(session.run_shell, script, on_output=lambda *_: started.set())
        assert started.wait(60)
        session.interrupt()
    assert running.result().exit_code == 130, script


@pytest.mark.parametrize("how", ["timeout", "interrupt"])
def test_the_outer_command_never_runs(sandbox, shell, how):
    for script in SUBSTITUTIONS:
        with sandbox.session(env={"name": "kept"}) as session:
            end(session, script, how)
            try:
                assert session.run_shell("echo $name").stdout == "kept\n", script
            except SessionEnded:
                assert shell != "bash" or "exec" in script or "trap" in script, script
        assert sandbox.run_shell("cat /work/file").stdout == "kept", script


@pytest.mark.parametrize("how", ["timeout", "interrupt"])
def test_a_command_outside_a_substitution_is_ended_and_the_session_kept(sandbox, shell, how):
    session = sandbox.session(env={"name": "kept"})
    for busy in ("sleep 901 >/tmp/log 2>&1", "sleep 901 | cat", "(sleep 901)", "sleep 901 & wait"):
        end(session, f"{UP}; {busy}; rm -rf /work", how)
        assert session.run_shell("echo $name; cat /work/file").stdout == "kept\nkept"
        status = session.run_shell("grep TracerPid /proc/$$/status").stdout
        assert status.split() == ["TracerPid:", "0"]


def test_a_starved_shell_does_not_run_the_outer_command(create, slowness):
    sandbox = create(cpu_cores_limit=0.2 * slowness)
    sandbox.write_file("/work/file", "kept")
    session = sandbox.session()
    session.run_shell("for i in {1..8}; do while :; do :; done & done")
    end(session, SUBSTITUTIONS[0], "interrupt")
    assert session.run_shell("read text </work/file; echo $text").stdout == "kept\n"
