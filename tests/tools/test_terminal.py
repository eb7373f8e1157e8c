"""dsecctl in a real terminal: the host's tmux, which types the keys and renders the screen."""

import shlex
import subprocess
import sys

import pytest

from support.nodes import BIN, wait_until
from support.terminal import Terminal


@pytest.fixture
def terminal(node, tmp_path):
    terminal = Terminal(tmp_path / "tmux")
    shell = [
        "env",
        "-i",
        f"PATH={BIN}:/usr/bin:/bin",
        f"DSEC_ADDRESS={node.address}",
        "LANG=C.UTF-8",
    ]
    shell += ["TERM=screen", "PS1=host$ ", "HISTFILE=/dev/null", "bash", "--norc"]
    terminal.tmux("new-session", "-d", "-y", "30", "-x", "100", shlex.join(shell))
    terminal.shows("host$")
    yield terminal
    terminal.tmux("kill-server")


def test_python_with_resize_and_ctrl_c(terminal, sandbox):
    terminal.type(f"old=$(stty -g); dsecctl exec -it {sandbox.id[:8]} python3 -q")
    terminal.shows(">>>")
    terminal.type("import os, time; print(os.get_terminal_size())")
    terminal.shows("columns=100, lines=30")
    terminal.resize(20, 90)
    terminal.type(
        "print(6 * 7); [time.sleep(.05) for _ in iter(os.get_terminal_size, (90, 20))] * 0"
    )
    terminal.shows("42\n[]")
    terminal.type("print('z' * 3); time.sleep(900)")
    terminal.shows("zzz")
    terminal.press("C-c")
    terminal.shows("KeyboardInterrupt")
    terminal.type("exit(5)")
    terminal.shows("exit(5)\nhost$")
    terminal.type('echo "code $?, $([ $old = $(stty -g) ] && echo restored)"')
    terminal.shows("code 5, restored")


def test_an_editor(terminal, sandbox):
    terminal.type(f"dsecctl exec -it -e LANG=C.UTF-8 {sandbox.id} nano /tmp/note; echo code $?")
    terminal.shows("GNU nano")
    terminal.type("wörld")
    terminal.press("Up")
    terminal.type("hello")
    # nano drops a key that comes together with a resize, so wait until it has split the line.
    wait_until(lambda: {"hello", "wörld"} <= {*terminal.screen().split()})
    terminal.resize(12, 60)
    wait_until(lambda: "Exit" in "".join(terminal.screen().splitlines()[11:12]))
    terminal.press("C-c")
    terminal.shows("line  2/4")
    terminal.press("C-o", "Enter")
    terminal.shows("Wrote 3 lines")
    terminal.press("C-x")
    terminal.shows("code 0")
    assert sandbox.read_file("/tmp/note").decode() == "hello\nwörld\n\n"


def test_tmux_inside(terminal, sandbox):
    terminal.type(f"dsecctl exec -it {sandbox.id} tmux new-session -s inner")
    terminal.shows("[inner] 0:")
    terminal.resize(21, 81)
    # The loop is one job, since an interactive shell misses a Ctrl-C that comes as a job ends.
    terminal.type("sh -c 'while :; do stty size; sleep .1; done'")
    terminal.shows("20 81")
    terminal.press("C-c")
    terminal.type("echo $((6 * 7))")
    terminal.shows("42\n")
    terminal.press("C-b", "d")
    terminal.shows("[detached (from session inner)]\nhost$")
    terminal.type(f"clear; dsecctl exec -it {sandbox.id} tmux attach")
    terminal.shows("42\n")


def test_closing_the_terminal_ends_the_command(terminal, sandbox):
    terminal.tmux("new-window", "sleep 100")
    terminal.tmux("select-window", "-t", "0")
    terminal.type(f"dsecctl exec -it {sandbox.id} sleep 900")
    wait_until(sandbox.processes)
    terminal.tmux("kill-window")
    wait_until(lambda: not sandbox.processes())


@pytest.mark.parametrize("moment", ["spawn", "hang_up"])
def test_a_hangup_at_the_worst_moment_ends_the_command(node, sandbox, moment):
    """One comes just as the command has started, or a second one as it is to be hung up."""
    script = """if True:
        import signal, sys
        from dsec.tools.dsecctl.main import main
        from libdsec.sync import Process, Sandbox
        spawn, hang_up = Sandbox.spawn, Process.hang_up

        def spawn_then_signal(*args, **options):
            process = spawn(*args, **options)
            signal.raise_signal(signal.SIGHUP)
            return process

        def signal_then_hang_up(process):
            signal.raise_signal(signal.SIGHUP)
            hang_up(process)

        Sandbox.spawn = spawn_then_signal
        if sys.argv[1] == "hang_up":
            Process.hang_up = signal_then_hang_up
        main(sys.argv[2:])
    """
    words = [moment, "--address", node.address, "exec", "-t", sandbox.id, "sleep", "900"]
    done = subprocess.run([sys.executable, "-Pc", script, *words], stdin=subprocess.DEVNULL)
    assert done.returncode == 129
    wait_until(lambda: not sandbox.processes())


def test_top_is_live(terminal, create):
    sandbox = create(job="shown")
    terminal.type("dsecctl top --job shown --interval 0.2; echo code $?")
    terminal.shows("1 sandboxes")
    terminal.shows(sandbox.id[:12])
    sandbox.stop()
    terminal.shows("0 sandboxes")
    terminal.press("C-c")
    terminal.shows("code 130")


def test_completion(terminal, sandbox):
    terminal.type('eval "$(dsecctl completion bash)"')
    for start, whole in [("dsecctl insp", "dsecctl inspect"), (sandbox.id[:6], sandbox.id[:12])]:
        terminal.tmux("send-keys", "-l", start)
        terminal.press("Tab")
        terminal.shows(whole)
