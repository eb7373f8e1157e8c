"""Tests single commands: exit codes, timeouts, input, output and options."""

import hashlib
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from libdsec import InvalidArgument, OutputTruncated
from support.nodes import wait_until


def running(sandbox, command_line):
    return len(sandbox.exec(["pgrep", "-fx", command_line]).stdout.split())


@pytest.mark.parametrize("code", [0, 1, 7, 126, 127, 137, 255])
def test_exit_code(sandbox, code):
    result = sandbox.run_shell(f"echo out; echo err >&2; exit {code}")
    assert (result.exit_code, result.outcome) == (code, "exited")
    assert (result.stdout, result.stderr, result.truncated) == ("out\n", "err\n", False)


@pytest.mark.parametrize("name", ["TERM", "KILL", "SEGV", "PIPE"])
def test_death_by_signal(sandbox, name):
    result = sandbox.run_shell(f"kill -{name} $$")
    assert (result.exit_code, result.outcome) == (128 + signal.Signals[f"SIG{name}"], "signaled")


def test_a_command_ends_when_its_process_does(sandbox):
    result = sandbox.run_shell("sleep 800 & echo hi", timeout=60)
    assert (result.stdout, result.exit_code, result.outcome) == ("hi\n", 0, "exited")
    wait_until(lambda: running(sandbox, "sleep 800"))


def test_a_command_ends_beside_a_child_that_floods_its_output(sandbox):
    assert sandbox.run_shell("yes & sleep 0.1; exit 3", timeout=60).exit_code == 3


def test_output_through_a_filter_is_not_cut_off(sandbox):
    script = "exec > >(tee /tmp/log) 2>&1; echo hi"
    assert [sandbox.run_shell(script).stdout for _ in range(20)] == ["hi\n"] * 20


@pytest.mark.parametrize("call", ["os.splice(fd, 1, 99)", "os.sendfile(1, fd, None, 99)"])
def test_a_relay_that_waits_on_a_socket_cannot_defeat_a_timeout(sandbox, call, slowness):
    code = f"""if True:
        import os, signal, socket, time
        signal.alarm(20)
        server = socket.create_server(("localhost", 0))
        sender = socket.create_connection(server.getsockname())
        sender.send(b"hello")
        fd = server.accept()[0].detach()
        while True:
            try: {call}
            except OSError: os.write(1, os.read(fd, 99))
    """
    result = sandbox.exec(["python3", "-c", code], timeout=2 + slowness)
    assert (result.outcome, result.stdout) == ("timed_out", "hello"), result


def test_a_relay_of_many_small_pieces_loses_none(sandbox):
    """Each piece is a chance for the relay to lock the pipe again before aether has read it."""
    code = """if True:
        import os, socket, time
        server = socket.create_server(("localhost", 0))
        sender = socket.create_connection(server.getsockname())
        fd = server.accept()[0].detach()
        if not os.fork():
            for _ in range(75):
                sender.send(b"x")
                time.sleep(0.01)
            os._exit(0)
        sender.close()
        while os.splice(fd, 1, 1):
            pass
    """
    result = sandbox.exec(["python3", "-c", code], timeout=60)
    assert (result.exit_code, result.stdout) == (0, "x" * 75), result


def test_daemons_outlive_their_command_and_may_write_to_its_old_output(sandbox):
    sandbox.run_shell(
        "nohup sh -c 'until [ -e /go ]; do sleep .02; done;"
        " head -c 5000000 /dev/zero && echo late >&2 && touch /wrote' &"
    )
    result = sandbox.run_shell("touch /go; until [ -e /wrote ]; do sleep .02; done", timeout=30)
    assert (result.exit_code, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.representative
def test_a_timeout_ends_the_whole_tree_and_nothing_else(sandbox, slowness):
    sandbox.run_shell("sleep 900 &")
    timeout = max(1, slowness / 2)
    script = "echo so far; sleep 901 & setsid sleep 902 & wait"
    result = sandbox.run_shell(script, timeout=timeout)
    assert (result.outcome, result.exit_code, result.stdout) == ("timed_out", 137, "so far\n")
    assert result.duration_s >= timeout
    assert [running(sandbox, f"sleep {n}") for n in (900, 901, 902)] == [1, 0, 0]
    # A whole system that is still starting has short-lived zombies of its own.
    assert not re.search(r"\[(sleep|bash|setsid)\] <defunct>", sandbox.exec(["ps", "ax"]).stdout)


@pytest.mark.parametrize("script", ["trap 'exit 0' TERM INT; sleep 900 & wait", "kill -STOP $$"])
def test_a_timeout_cannot_be_trapped_or_slept_through(sandbox, script):
    result = sandbox.run_shell(script, timeout=0.3)
    assert (result.outcome, result.exit_code) == ("timed_out", 137)
    assert sandbox.run_shell("echo next").stdout == "next\n"


@pytest.mark.representative
def test_large_output_on_both_streams(sandbox):
    code = "import os\nfor i in range(500): os.write(1, b'%999d\\n' % i); os.write(2, b'e' * 1000)"
    result = sandbox.exec(["python3", "-c", code])
    assert result.stdout_bytes == b"".join(b"%999d\n" % i for i in range(500))
    assert result.stderr_bytes == b"e" * 500_000


def test_50_mib_through_cat(sandbox):
    data = os.urandom(50 << 20)
    result = sandbox.exec(["cat"], stdin=data, max_output_bytes=len(data))
    assert hashlib.sha256(result.stdout_bytes).digest() == hashlib.sha256(data).digest()
    assert not result.truncated


@pytest.mark.parametrize("size", [0, 1, 65536, 65537, 262144, 262145, 524288, 3 << 20])
def test_sizes_at_the_protocols_edges(sandbox, size):
    data = os.urandom(size)
    assert sandbox.exec(["cat"], stdin=data).stdout_bytes == data


def test_input_that_is_never_read_does_not_block(sandbox):
    assert sandbox.run_shell("head -c 3", stdin=b"abc" + bytes(20 << 20)).stdout == "abc"
    assert sandbox.run_shell("sleep 900", stdin=bytes(9 << 20), timeout=0.3).outcome == "timed_out"


def test_input_is_closed_by_default(sandbox):
    assert sandbox.run_shell("cat; echo done", timeout=30).stdout == "done\n"


def test_output_is_exact_bytes(sandbox):
    result = sandbox.run_shell(r"printf 'a\377\n\n\r\nb'")
    assert result.stdout_bytes == b"a\xff\n\n\r\nb"
    assert result.stdout == "a\ufffd\n\n\r\nb"


def test_a_character_written_in_two_parts_is_one_character(sandbox):
    assert sandbox.run_shell(r"printf '\342\202'; sleep 0.1; printf '\254'").stdout == "€"


def test_merged_output_keeps_its_order(sandbox):
    result = sandbox.run_shell("set -x; for i in {1..200}; do echo $i; done", merge_stderr=True)
    lines = [line for line in result.stdout.splitlines() if not line.startswith("+ for")]
    assert lines == [line for i in range(1, 201) for line in (f"+ echo {i}", str(i))]
    assert result.stderr == ""


@pytest.mark.parametrize("cap", [0, 1, 2, 11, 1000, 200_001, 588_894, 588_895])
def test_output_over_the_cap_keeps_its_head_and_tail(sandbox, cap):
    whole = b"".join(b"%d\n" % i for i in range(1, 100_001))
    result = sandbox.exec(["seq", "100000"], max_output_bytes=cap)
    assert result.stdout_bytes == whole[: cap - cap // 2] + whole[len(whole) - cap // 2 :]
    assert (result.truncated, result.exit_code) == (cap < len(whole), 0)


def test_truncation_can_raise(sandbox):
    with pytest.raises(OutputTruncated) as raised:
        sandbox.run_shell("echo abcdefgh >&2; exit 4", max_output_bytes=4, on_truncate="raise")
    assert (raised.value.result.stderr, raised.value.result.exit_code) == ("abh\n", 4)
    assert not raised.value.retryable


def test_live_output_is_whole_and_arrives_while_the_command_runs(sandbox):
    got = {"stdout": bytearray(), "stderr": bytearray()}

    def on_output(stream, data):
        if not got["stderr"]:
            sandbox.write_file("/heard", "")
        got[stream] += data

    script = "echo hi >&2; until [ -e /heard ]; do sleep .02; done; seq 3000000; sleep 900 &"
    result = sandbox.run_shell(script, on_output=on_output, timeout=60)
    assert (result.exit_code, result.stdout, result.truncated) == (0, "", False)
    assert got == {"stdout": b"".join(b"%d\n" % i for i in range(1, 3000001)), "stderr": b"hi\n"}


@pytest.mark.parametrize("size", [131_000, 200_000, 1_000_000])
def test_large_commands(sandbox, size):
    text = ("€ '\"$x\\ " * size)[: size // 11 * 8]
    result = sandbox.run_shell(f"cat <<'END'\n{text}\nEND\necho $# $0; exit 5")
    assert (result.stdout, result.exit_code) == (f"{text}\n0 bash\n", 5)


@pytest.mark.representative
def test_arguments_stay_text(sandbox):
    words = ["a b", "", "$HOME", "*", "'", "\n", b"\xff", "\udcfe"]
    expected = b"a b||$HOME|*|'|\n|\xff|\xfe|"
    assert sandbox.exec(["printf", "%s|", *words]).stdout_bytes == expected
    assert sandbox.exec(["printenv", "A"], env={"A": "\udcff"}).stdout_bytes == b"\xff\n"
    assert sandbox.run_shell("-x").exit_code == 127


def test_programs_that_cannot_run_fail_as_in_a_shell(sandbox):
    missing = sandbox.exec(["no-such-program"])
    assert missing.exit_code == 127 and "no-such-program" in missing.stderr
    assert sandbox.exec(["/etc/passwd"]).exit_code == 126
    nowhere = sandbox.exec(["true"], cwd="/nowhere")
    assert nowhere.exit_code == 126 and "/nowhere" in nowhere.stderr


def test_the_shell_is_a_fresh_non_login_bash_or_else_sh(sandbox):
    sandbox.run_shell("echo 'echo read' | tee ~/.bashrc ~/.profile; cd /tmp; export LEFT=1")
    assert sandbox.run_shell("echo $0 $PWD $LEFT").stdout == "bash /\n"
    sandbox.run_shell("rm /bin/bash")
    assert sandbox.run_shell("echo $0").stdout == "sh\n"


def test_user_cwd_and_env(create):
    sandbox = create(env={"A": "sandbox", "B": "sandbox"}, workdir="/made/here")
    sandbox.run_shell("mkdir sub; adduser --disabled-password --gecos '' ann; adduser ann staff")
    result = sandbox.run_shell(
        "echo $A $B $HOME $PWD $(id -Gn)", user="ann", cwd="sub", env={"B": "call"}
    )
    assert result.stdout == "sandbox call /home/ann /made/here/sub ann staff users\n"
    assert sandbox.run_shell("echo $(id -u):$(id -G)", user="4321:mail").stdout == "4321:8\n"
    assert sandbox.run_shell("cd /root", user=4321).exit_code == 1
    assert sandbox.exec(["true"], user="ann", cwd="/root").exit_code == 126


def test_time_is_counted_for_each_command_with_its_children(sandbox):
    spin = "import time\nwhile time.process_time() < 0.4: pass"
    busy = sandbox.run_shell(f"python3 -c '{spin}'; true")
    idle = sandbox.exec(["sleep", "0.4"])
    assert 0.4 <= busy.cpu_time_s <= busy.duration_s + 0.1
    assert idle.cpu_time_s < 0.3 and idle.duration_s >= 0.4


def test_concurrent_commands_keep_their_own_results(sandbox):
    with ThreadPoolExecutor(32) as pool:
        results = pool.map(
            lambda n: sandbox.run_shell(f"sleep 0.05; echo {n}; exit {n}"), range(128)
        )
    assert [(r.exit_code, r.stdout) for r in results] == [(n, f"{n}\n") for n in range(128)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"user": "nobody-at-all"}, "no user 'nobody-at-all'"),
        ({"user": "root:no-group"}, "no-group"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
        ({"timeout": "5"}, "timeout"),
        ({"env": {"A=B": "c"}}, "A=B"),
        ({"env": {"A": 1}}, "env"),
        ({"env": {"A": "x" * 200_000}}, "limit"),
        ({"cwd": "a\0b"}, "NUL"),
        ({"stdin": 5}, "stdin"),
        ({"max_output_bytes": -1}, "max_output_bytes"),
        ({"on_truncate": "explode"}, "on_truncate"),
    ],
)
def test_bad_options_are_named_and_nothing_runs(sandbox, options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        sandbox.run_shell("touch /tmp/ran", **options)
    assert sandbox.exec(["ls", "/tmp"]).stdout == ""


@pytest.mark.parametrize("argv", [[], "ls -l", ["a\0"], [5], ["x" * 200_000], ["x" * 99_999] * 30])
def test_bad_argv(sandbox, argv):
    with pytest.raises(InvalidArgument):
        sandbox.exec(argv)
