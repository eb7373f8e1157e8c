"""Tests shell sessions, which keep their state from one command to the next."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from libdsec import InvalidArgument, OutputTruncated, SandboxEnded, SessionEnded
from support.nodes import wait_until

pytestmark = pytest.mark.critical


def seen(result):
    return result.exit_code, result.stdout, result.stderr


@pytest.mark.shares_microvm
def test_a_session_keeps_its_state(session):
    session.run_shell("cd /tmp; x=1; export y=2; f() { echo f$1; }; alias a='echo al'; set -- p q")
    session.run_shell("declare -A map=([k]=v); umask 077; (exit 42)")
    result = session.run_shell("echo $? $PWD $x $(printenv y) $(f 3) $2 ${map[k]} $(umask); a")
    assert seen(result) == (0, "42 /tmp 1 2 f3 q v 0077\nal\n", "")


@pytest.mark.shares_microvm
def test_a_session_keeps_an_activated_environment(session):
    session.run_shell("python3 -m venv --without-pip /tmp/venv && . /tmp/venv/bin/activate")
    assert session.run_shell("python -c 'import sys; print(sys.prefix)'").stdout == "/tmp/venv\n"
    assert session.run_shell("deactivate; command -v python3").stdout == "/usr/bin/python3\n"


@pytest.mark.shares_microvm
def test_each_command_has_its_own_result(session):
    assert seen(session.run_shell("printf a; printf b >&2; (exit 3)")) == (3, "a", "b")
    assert session.run_shell(r"printf 'a\377\n\n\r\nb'").stdout_bytes == b"a\xff\n\n\r\nb"
    assert seen(session.run_shell("")) == (0, "", "")
    missing = session.run_shell(":\nno-such-program")
    assert seen(missing) == (127, "", "bash: line 2: no-such-program: command not found\n")
    spin = "import time\nwhile time.process_time() < 0.2: pass"
    assert session.run_shell(f"python3 -c '{spin}'").cpu_time_s > 0.15
    assert session.run_shell(":").cpu_time_s < 0.05


def test_the_settings_of_the_session_and_of_the_sandbox_apply(create):
    sandbox = create(env={"A": "1"}, workdir="/srv")
    assert sandbox.session().run_shell("echo $A $PWD $(id -un)").stdout == "1 /srv root\n"
    other = sandbox.session(user="nobody", cwd="/tmp", env={"B": "2"})
    assert other.run_shell("echo $A$B $PWD $(id -un)").stdout == "12 /tmp nobody\n"
    assert other.run_shell("sleep 60 & cat >/dev/stdout", stdin="in").stdout == "in"
    assert other.run_shell("echo out >/dev/stdout; ls -A /dev/.dsec").stdout == "out\n"
    with pytest.raises(InvalidArgument, match="no user 'nosuch'"):
        sandbox.session(user="nosuch")
    with pytest.raises(SessionEnded, match="126 .* cannot enter /missing"):
        sandbox.session(cwd="/missing")
    with pytest.raises(InvalidArgument, match="cwd belongs to the whole session"):
        other.run_shell("pwd", cwd="/")


@pytest.mark.shares_microvm
def test_many_sessions_run_at_once_and_independently(sandbox, slowness):
    sessions = [sandbox.session() for _ in range(20)]
    wait_for_all = f"until set -- /tmp/*; [ $# = 20 ]; do sleep {slowness / 10}; done"

    def meet(n):
        script = f"n={n}; : >/tmp/$n; {wait_for_all}; echo $n"
        return sessions[n].run_shell(script, timeout=60 * slowness)

    with ThreadPoolExecutor(20) as pool:
        results = pool.map(meet, range(20))
    assert [each.stdout for each in results] == [f"{n}\n" for n in range(20)]


@pytest.mark.shares_microvm
def test_commands_in_one_session_run_one_at_a_time(session):
    with ThreadPoolExecutor(8) as pool:
        script = "old=$n; sleep .02; n=$((old + 1)); echo $n"
        results = pool.map(lambda _: session.run_shell(script), range(16))
    assert sorted(int(each.stdout) for each in results) == [*range(1, 17)]


@pytest.mark.shares_microvm
def test_input_is_closed_by_default(session):
    assert session.run_shell("cat; echo done").stdout == "done\n"
    assert session.run_shell("read x; echo next $?").stdout == "next 1\n"


@pytest.mark.shares_microvm
def test_input_belongs_to_one_command(session):
    assert session.run_shell("read a; echo $a", stdin="1\n2\n" * 500_000).stdout == "1\n"
    assert session.run_shell("cat; echo $a", stdin="").stdout == "1\n"


@pytest.mark.parametrize(
    ("text", "code", "stdout"),
    [
        ("cat <<'E'\n$x 'a'\nE", 0, "$x 'a'\n"),
        ("cat <<E\nunfinished", 0, "unfinished\n"),
        ("echo a # comment", 0, "a\n"),
        ("echo a; false &", 0, "a\n"),
        ("echo a \\", 0, "a \\\n"),
        ("echo 'open", 2, ""),
        ("echo a |", 2, ""),
        ("fi }", 2, ""),
        ("-x", 127, ""),
        ("echo '!!' \"\t\" é", 0, "!! \t é\n"),
        ("break; continue; return; echo a", 0, "a\n"),
        ("shift 1 1; echo a", 1, ""),
        ("echo() { :; }; eval() { :; }; trap() { :; }; set() { :; }; false", 1, ""),
        ("alias echo=false builtin=false; IFS=0123; PATH=; set -fuaC", 0, ""),
        ("exec 3>&1 4</dev/zero 9>/dev/null; echo a >&3", 0, "a\n"),
        ("set -e; false && true", 1, ""),
        ("trap 'echo trapped' ERR; false", 1, "trapped\n"),
    ],
)
@pytest.mark.shares_microvm
def test_any_shell_text_is_safe(session, text, code, stdout):
    result = session.run_shell(text, timeout=30)
    assert (result.exit_code, result.stdout) == (code, stdout)
    assert seen(session.run_shell('printf "%s" "$?"', timeout=30)) == (0, str(code), "")


def test_a_session_outlives_the_removal_of_dev_and_tmp(session):
    result = session.run_shell("rm -rf /dev/* /tmp 2>&-; echo a", timeout=30)
    assert (result.exit_code, result.stdout) == (0, "a\n")
    assert seen(session.run_shell('printf "%s" "$?"', timeout=30)) == (0, "0", "")


@pytest.mark.shares_microvm
def test_large_commands_and_streams(session):
    assert session.run_shell(f"x='{'é' * 400_000}'; printf %s \"$x\" | wc -c").stdout == "800000\n"
    both = session.run_shell("head -c 500000 /dev/zero | tee /dev/stderr")
    assert both.stdout_bytes == both.stderr_bytes == bytes(500_000)
    data, pieces = bytes(range(256)) * (200 << 10), []
    session.run_shell("cat", stdin=data, on_output=lambda _, piece: pieces.append(piece))
    assert b"".join(pieces) == data
    with pytest.raises(OutputTruncated) as raised:
        session.run_shell("seq 100000", max_output_bytes=14, on_truncate="raise")
    assert raised.value.result.stdout == "1\n2\n3\n4100000\n"


@pytest.mark.shares_microvm
def test_tracing_shows_only_the_commands(session):
    assert seen(session.run_shell("set -xv; false")) == (1, "", "++ false\n")
    result = session.run_shell("echo $?; echo b", merge_stderr=True)
    assert seen(result) == (0, "++ echo 1\n1\n++ echo b\nb\n", "")


@pytest.mark.shares_microvm
def test_printing_cannot_forge_or_hide_the_end(session):
    script = """
        for fd in /proc/$$/fd/* ; do for part in 1 2; do
            echo "0000000000000000 $part 0 hBs" >&${fd##*/}; printf no-newline >&${fd##*/}
        done; done >/dev/null 2>&1; sleep .3; echo last; (exit 9)"""
    result = session.run_shell(script)
    assert result.exit_code == 9 and result.stdout.endswith("last\n")
    assert seen(session.run_shell("exec >&- 2>&-; (exit 4)")) == (4, "", "")


@pytest.mark.shares_microvm
def test_programs_inherit_nothing_of_the_sessions_machinery(session):
    assert session.run_shell("ls /proc/self/fd").stdout == "0\n1\n2\n3\n"
    status = session.run_shell("grep -E '^Sig(Blk|Ign)' /proc/self/status").stdout
    assert status.split()[1::2] == ["0" * 16] * 2


@pytest.mark.parametrize(
    ("text", "code"),
    [("set -e; false", 1), ("exit 7", 7), ("exec sh -c 'exit 5'", 5), ("kill -9 $$", 137)],
)
@pytest.mark.shares_microvm
def test_a_shell_that_dies_says_so(session, text, code):
    assert seen(session.run_shell(f"echo bye; {text}")) == (code, "bye\n", "")
    for _ in range(2):
        with pytest.raises(SessionEnded) as raised:
            session.run_shell("echo again")
    assert not raised.value.retryable
    session.interrupt()
    session.close()


@pytest.mark.shares_microvm
def test_background_processes_go_on_and_stay_out_of_later_results(session, count):
    session.run_shell("exec 3>&1 2>&1")
    first = session.run_shell("while echo noise; do echo x >>/tmp/n; sleep .01; done & echo hi")
    assert "hi\n" in first.stdout and first.duration_s < 5
    for _ in range(3):
        result = session.run_shell("sleep 800 & sleep .1; echo a; echo b >&2; echo c >&3")
        assert seen(result) == (0, "a\nb\nc\n", "")
    assert (
        session.run_shell("rm /tmp/n; until [ -e /tmp/n ]; do :; done", timeout=30).exit_code == 0
    )
    wait_until(lambda: count("sleep 800") == 3)
    assert session.run_shell("kill %2; wait %2").exit_code == 143


@pytest.mark.shares_microvm
def test_a_sessions_own_redirections_last(session, sandbox):
    session.run_shell("exec >/tmp/log; sleep 800 &")
    assert seen(session.run_shell("echo a; echo b >&2")) == (0, "", "b\n")
    assert sandbox.read_file("/tmp/log") == b"a\n"


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("echo a > >(sleep .01; tr a b)", 0),
        ("exec > >(sleep .01; tr a b); echo a; exit 3", 3),
        ("echo b &", 0),
    ],
)
@pytest.mark.shares_microvm
def test_a_session_waits_a_moment_for_a_filter(sandbox, text, code):
    """On a busy machine the filter can miss that moment, so it gets more tries."""
    wait_until(lambda: seen(sandbox.session().run_shell(text)) == (code, "b\n", ""))


SLOW_FILTER = """
import sys, time
open("/tmp/ready", "w").close()
line = sys.stdin.readline()
end = time.process_time() + 0.025
while time.process_time() < end:
    pass
print(line, end="", flush=True)
"""


@pytest.mark.parametrize("ending", ["", "; exit"])
def test_a_session_waits_longer_for_a_filter_that_lacks_a_cpu(node, ending):
    """At this limit, the filter's work takes several times as long as the usual wait."""
    with node.run(cpu_cores_limit=0.05) as sandbox:
        sandbox.write_file("/filter.py", SLOW_FILTER)
        text = "mkfifo /tmp/ready; exec 3> >(python3 -S /filter.py); cat /tmp/ready; echo b >&3"
        assert seen(sandbox.session().run_shell(text + ending)) == (0, "b\n", "")


def test_the_wait_for_a_filter_after_an_exit_is_no_part_of_the_timeout(node):
    """The filter begins to spin when the shell has gone, and at this limit is awaited for 2 s."""
    with node.run(cpu_cores_limit=0.02) as sandbox:
        session = sandbox.session()
        session.run_shell(":")
        result = session.run_shell("exec 3> >(read; while :; do :; done); exit 3", timeout=1.5)
    assert (result.outcome, result.exit_code) == ("exited", 3)


BUSY = [
    "sleep 901 & setsid sleep 901 & wait",
    "sleep 901",
    "while :; do :; done",
    "while :; do sleep 901; done",
    "g() { local x=2; for i in 1 2; do sleep 901; done; } >/dev/null; g",
    "x=$(sleep 901)",
    "sleep 901 | cat",
    "mkfifo /tmp/fifo; read line </tmp/fifo",
    "echo 'sleep 901; echo after' >/tmp/script; . /tmp/script",
    "trap '' INT TERM; sleep 901",
    "set -e; sleep 901",
    "kill -STOP $$; sleep 901",
]


@pytest.mark.parametrize("busy", BUSY)
@pytest.mark.parametrize("how", ["timeout", "interrupt"])
@pytest.mark.shares_microvm
def test_ending_a_command_keeps_the_session(sandbox, session, count, busy, how):
    session.run_shell("x=1; f() { (exit 3) || return; }; nohup sleep 900 >/dev/null 2>&1 &")
    wait_until(lambda: count("sleep 900"))
    script = f"echo before; >/tmp/up; {busy}; echo after\necho after"
    if how == "timeout":
        result = session.run_shell(script, timeout=1)
    else:
        with ThreadPoolExecutor() as pool:
            running = pool.submit(session.run_shell, script)
            wait_until(lambda: sandbox.run_shell("test -e /tmp/up && sleep .1").exit_code == 0)
            session.interrupt()
        result = running.result()
    code, outcome = (137, "timed_out") if how == "timeout" else (130, "signaled")
    assert (*seen(result), result.outcome) == (code, "before\n", "", outcome)
    assert (count("sleep 901"), count("sleep 900")) == (0, 1)
    after = session.run_shell("echo $? $x; /bin/true; f || echo $?; echo $BASH_COMMAND")
    assert seen(after) == (0, f"{code} 1\n3\necho $BASH_COMMAND\n", "")


@pytest.mark.shares_microvm
def test_an_interrupted_program_may_tidy_up(sandbox, session):
    program = "import time\ntry: open('/srv/up', 'w'); time.sleep(900)\nfinally: print('tidied')"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(session.run_shell, f'python3 -c "{program}"')
        wait_until(lambda: sandbox.list_dir("/srv"))
        session.interrupt()
    assert running.result().stdout == "tidied\n" and "KeyboardInterrupt" in running.result().stderr
    session.interrupt()
    assert session.run_shell("sleep .1").exit_code == 0


def test_a_timeout_ends_a_fork_bomb(create):
    session = create(pids_limit=64, cpu_cores_limit=1).session()
    bomb = "import os\nwhile 1:\n try: os.fork() and os.fork() and os._exit(0)\n except OSError: 0"
    assert session.run_shell(f"python3 -c '{bomb}' | cat", timeout=2).outcome == "timed_out"
    assert session.run_shell("pgrep -c python3").stdout == "0\n"


@pytest.mark.shares_microvm
def test_a_shell_that_cannot_be_called_back_is_ended(session, count):
    assert session.run_shell("exec sleep 901", timeout=0.2).outcome == "timed_out"
    assert count("sleep 901") == 0
    with pytest.raises(SessionEnded):
        session.run_shell(":")


def test_a_memory_hog_leaves_the_session(create):
    session = create(memory_limit_mb=64).session()
    assert session.run_shell("python3 -c 'x = b\"x\" * (400 << 20)'").outcome == "out_of_memory"
    assert session.run_shell("echo fine").oom_kills == 0


@pytest.mark.shares_microvm
def test_closing_a_session_ends_its_whole_process_tree(sandbox, session, count):
    sandbox.run_shell("sleep 900 &")
    session.run_shell("(setsid nohup sleep 901 &)")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(session.run_shell, "sleep 901")
        wait_until(lambda: count("sleep 901") == 2)
        session.close()
    assert (count("sleep 901"), count("sleep 900"), count("bash")) == (0, 1, 0)
    assert isinstance(running.exception(), SessionEnded)

    with sandbox.session() as exited:
        exited.run_shell("sleep 901 & exit")
        wait_until(lambda: count("sleep 901") == 1)
    assert count("sleep 901") == 0


def test_another_handle_reaches_the_same_session(client, sandbox, session):
    session.run_shell("x=1")
    assert client.attach(sandbox.id).attach_session(session.id).run_shell("echo $x").stdout == "1\n"
    sandbox.stop()
    with pytest.raises(SandboxEnded):
        session.run_shell(":")
    session.close()


def test_a_session_works_where_there_is_only_sh(sandbox, count):
    sandbox.remove("/usr/bin/bash")
    session = sandbox.session()
    assert seen(session.run_shell("x=1; echo $0; sleep 900 & (exit 3)")) == (3, "sh\n", "")
    assert session.run_shell("echo $?; cat", stdin="in").stdout == "3\nin"
    assert session.run_shell("if").exit_code == 2
    for busy in ("set -e; sleep 901", "while :; do :; done"):
        assert seen(session.run_shell(f"{busy}; echo after", timeout=0.5)) == (137, "", "")
    assert (session.run_shell("echo $x").stdout, count("sleep 900")) == ("1\n", 1)
    sandbox.remove("/usr/bin/sh")
    with pytest.raises(SessionEnded, match="127 .* cannot run bash or sh"):
        sandbox.session()


@pytest.mark.shares_microvm
def test_input_can_be_opened_again(session):
    script = "sleep .1; cat /dev/stdin; cat /dev/stdin"
    assert seen(session.run_shell(script, stdin="hi", timeout=30)) == (0, "hi", "")


@pytest.mark.shares_microvm
def test_a_command_can_end_before_its_input_is_open(session):
    result = session.run_shell(f": {'x' * 500_000}; sleep 900", stdin="a", timeout=0.001)
    assert (result.outcome, session.run_shell("echo a").stdout) == ("timed_out", "a\n")


@pytest.mark.shares_microvm
def test_interrupts_at_any_moment_keep_the_session(session):
    with ThreadPoolExecutor() as pool:
        for _ in range(40):
            started = threading.Event()
            script = "echo; while :; do x=$(/bin/echo a); done"
            running = pool.submit(
                session.run_shell, script, on_output=lambda *_, s=started: s.set()
            )
            assert started.wait(30)
            session.interrupt()
            assert running.result().exit_code == 130


@pytest.mark.slow
def test_a_starved_shell_is_waited_for(create, slowness):
    session = create(cpu_cores_limit=0.05 * slowness).session()
    session.run_shell("for i in {1..24}; do { sleep 1; while :; do :; done; } & done")
    for _ in range(2):
        assert session.run_shell("sleep 99", timeout=1).outcome == "timed_out"
    assert session.run_shell(":").exit_code == 0


def test_background_commands_leave_nothing_behind(sandbox):
    def used():
        return sandbox.run_shell("stat -fc %d /dev; ls -A /dev").stdout

    before = used()
    with sandbox.session() as session:
        for _ in range(5):
            session.run_shell("sleep 900 &")
    wait_until(lambda: used() == before)


def test_the_command_around_an_ended_substitution_never_runs(create):
    session = create().session()
    session.run_shell("x=kept; for i in 1 2 3; do while :; do :; done & done")
    with ThreadPoolExecutor() as pool:
        for _ in range(20):
            started = threading.Event()
            script = "x=$(echo >&2; sleep 901)"
            running = pool.submit(
                session.run_shell, script, on_output=lambda *_, s=started: s.set()
            )
            assert started.wait(30)
            session.interrupt()
            running.result()
            assert session.run_shell("x=$(sleep 901)", timeout=0.05).outcome == "timed_out"
            assert session.run_shell("echo $x").stdout == "kept\n"
