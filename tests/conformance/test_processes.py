"""Tests spawned processes: their streams, readers, signals and terminals."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from libdsec import InvalidArgument, NotFound, OutputGap
from support.nodes import wait_until


def sh(sandbox, script, **options):
    return sandbox.spawn(["bash", "-c", script], **options)


def read_until(stream, wanted):
    seen = b""
    while wanted not in seen:
        piece = stream.read(timeout=30)
        assert piece, seen
        seen += piece
    return seen


@pytest.mark.representative
def test_input_and_output_are_streamed(sandbox):
    process = sh(sandbox, "while read x; do echo out $x; echo err $x >&2; done; exit 3")
    for word in ("a", "b"):
        process.write(f"{word}\n")
        assert process.stdout.readline() == f"out {word}\n".encode()
    assert next(process.stderr.lines()) == "err a\n"
    with pytest.raises(TimeoutError):
        process.stdout.read(timeout=0.05)
    with pytest.raises(TimeoutError):
        process.wait(0)
    process.close_stdin()
    result = process.wait()
    assert (result.exit_code, result.stdout, result.stderr) == (
        3,
        "out a\nout b\n",
        "err a\nerr b\n",
    )
    assert process.wait(0) == result
    assert ([*process.stdout], [*process.stderr]) == ([], [b"err b\n"])
    with pytest.raises(BrokenPipeError):
        process.write("late")


def test_the_options_of_spawn_apply(sandbox):
    script = "echo $A $PWD $(id -un) $$; cat >&2; sleep 900"
    options = {"env": {"A": "1"}, "cwd": "/tmp", "user": "nobody", "stdin": "in", "timeout": 1}
    process = sh(sandbox, script, merge_stderr=True, **options)
    result = process.wait()
    assert (result.stdout, result.outcome) == (f"1 /tmp nobody {process.pid}\nin", "timed_out")
    assert sandbox.spawn(["no-such-program"]).wait().exit_code == 127
    with pytest.raises(InvalidArgument, match="no user"):
        sandbox.spawn(["true"], user="nosuch")
    assert len(sandbox.processes(include_ended=True)) == 2


def test_text_is_not_split_within_a_character(sandbox):
    process = sh(sandbox, r"printf 'a\342\202'; read; printf '\254'; read; printf '\342'")
    text = process.stdout.text()
    assert next(text) == "a"
    process.write("\n")
    assert next(text) == "€"
    process.close_stdin()
    assert [*text] == ["\ufffd"]


def test_fifty_megabytes_pass_through_cat(sandbox):
    data = bytes(range(256)) * (200 << 10)
    process = sandbox.spawn(["cat"], lossless=True)
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(lambda: (process.write(data), process.close_stdin()))
        assert b"".join(process.stdout) == data
    writing.result()


def test_a_new_client_attaches_at_an_offset(connect, sandbox):
    with connect() as first:
        process = sh(first.attach(sandbox.id), "echo one; read; echo two; echo err >&2; exit 4")
        assert process.stdout.read() == b"one\n"
    [listed] = sandbox.processes()
    assert (listed.id, listed.pid, listed.argv[:2]) == (process.id, process.pid, ["bash", "-c"])
    again = sandbox.attach_process(process.id, stdout_offset=process.stdout.offset)
    again.write("\n")
    assert b"".join(again.stdout) == b"two\n" and again.wait().exit_code == 4
    assert sandbox.processes() == []
    assert b"".join(sandbox.attach_process(process.id).stdout) == b"one\ntwo\n"
    with pytest.raises(InvalidArgument, match="only 8 bytes"):
        sandbox.attach_process(process.id, stdout_offset=9).stdout.read()
    again.close()
    for gone in (again.wait, lambda: sandbox.attach_process(process.id)):
        with pytest.raises(NotFound):
            gone()


def test_several_readers_each_get_everything(sandbox):
    process = sh(sandbox, "read; seq 100000")
    with ThreadPoolExecutor() as pool:
        readers = [
            pool.submit(b"".join, sandbox.attach_process(process.id).stdout) for _ in range(3)
        ]
        process.write("\n")
    assert {each.result() for each in readers} == {process.wait().stdout_bytes}


def test_an_absent_reader_holds_nothing_up_and_learns_of_the_gap(sandbox):
    process = sh(
        sandbox, "echo first; head -c 100M /dev/zero; echo last; echo err >&2", max_output_bytes=12
    )
    assert process.stderr.read() == b"err\n"
    result = process.wait()
    assert (result.stdout, result.truncated) == ("first\n\0last\n", True)
    pieces = iter(process.stdout)
    assert next(pieces) == b"first\n"
    with pytest.raises(OutputGap) as gap:
        next(pieces)
    assert gap.value.missed == process.stdout.missed == (100 << 20) - 1
    assert [*pieces] == [b"\0last\n"]
    skipping = sandbox.attach_process(process.id, on_gap="skip").stdout
    assert ([*skipping.lines()], skipping.offset) == (["first\n", "\0last\n"], (100 << 20) + 11)


def test_what_is_read_and_what_is_missed_add_up(sandbox):
    process = sh(sandbox, "read; seq -w 0 999999", max_output_bytes=100_000, on_gap="skip")
    whole = b"".join(b"%06d\n" % number for number in range(1_000_000))
    process.write("\n")
    got = 0
    for piece in process.stdout:
        assert piece == whole[process.stdout.offset - len(piece) : process.stdout.offset]
        got += len(piece)
    assert got + process.stdout.missed == len(whole)


def test_a_stuck_stream_delays_no_other(sandbox):
    unread, deaf = sandbox.spawn(["yes"], lossless=True), sandbox.spawn(["sleep", "900"])
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(deaf.write, bytes(20 << 20))
        assert unread.stdout.read(2) == b"y\n"
        assert sandbox.run_shell("head -c 5M /dev/zero").stdout_bytes == bytes(5 << 20)
        assert not writing.done()
        deaf.kill()
    assert isinstance(writing.exception(), BrokenPipeError)


def test_signals(sandbox, count):
    process = sh(sandbox, "trap 'echo got' USR1; sleep 901 & echo up; while :; do wait; done")
    assert process.stdout.readline() == b"up\n"
    wait_until(lambda: count("sleep 901"))
    process.send_signal(signal.SIGUSR1)
    assert (process.stdout.readline(), count("sleep 901")) == (b"got\n", 1)
    with pytest.raises(InvalidArgument, match="no signal"):
        process.send_signal("NOSUCH")
    process.kill("TERM")
    assert (process.wait().exit_code, process.wait().outcome) == (143, "signaled")
    wait_until(lambda: count("sleep 901") == 0)
    process.kill()


def test_kill_and_the_with_block_end_the_whole_tree(sandbox, count):
    script = "setsid sleep 901 & sleep 901"
    with sh(sandbox, script):
        killed = sh(sandbox, script)
        wait_until(lambda: count("sleep 901") == 4)
        killed.kill()
        assert (count("sleep 901"), killed.wait().exit_code) == (2, 137)
    assert count("sleep 901") == 0


@pytest.mark.parametrize("user", ["root", "nobody"])
def test_a_terminal(sandbox, user):
    process = sandbox.spawn(["bash", "--norc"], pty=(30, 100), user=user, env={"PS1": "> "})
    process.write("echo $TERM $(stty size) $(stat -c %U $(tty)) >/dev/tty\n")
    read_until(process.stdout, f"xterm-256color 30 100 {user}\r\n".encode())
    process.write("sh -c 'trap \"stty size\" WINCH; echo u$((1))p; while :; do sleep .05; done'\n")
    read_until(process.stdout, b"u1p")
    process.resize(40, 120)
    read_until(process.stdout, b"40 120\r\n")
    process.write(b"\x03")
    read_until(process.stdout, b"> ")
    process.write("exit $?\n")
    assert process.wait().exit_code == 130


def test_a_terminal_loses_no_output_and_ends_its_input(sandbox):
    for _ in range(20):
        result = sandbox.spawn(["seq", "20000"], pty=True).wait()
        assert result.stdout == "".join(f"{n}\r\n" for n in range(1, 20001))
    assert sandbox.spawn(["wc", "-c"], pty=True, stdin="abc").wait(30).stdout == "abc3\r\n"


def test_the_limits_on_terminals_and_processes_are_not_retryable(sandbox):
    hog = "import os\ntry:\n    while True: os.openpty()\nexcept OSError: input('full')"
    with sandbox.spawn(["python3", "-c", hog]) as holder:
        holder.stdout.read()
        with pytest.raises(OSError, match="No space"):
            sandbox.spawn(["true"], pty=True)
    started = [sandbox.spawn(["true"]) for _ in range(1024)]
    with pytest.raises(InvalidArgument, match="1024 processes"):
        sandbox.spawn(["true"])
    assert {each.wait().exit_code for each in started} == {0}
    assert sandbox.spawn(["true"]).wait().exit_code == started[-1].wait().exit_code == 0
    with pytest.raises(NotFound):
        started[0].wait()


def test_a_tmux_server_outlives_its_command(sandbox):
    assert sandbox.run_shell("tmux new-session -d -s kept 'sleep 600'", timeout=30).exit_code == 0
    assert sandbox.exec(["tmux", "ls", "-F", "#S"]).stdout == "kept\n"


def test_a_wait_that_timed_out_does_not_give_up_the_result(sandbox):
    late = sandbox.spawn(["cat"])
    with pytest.raises(TimeoutError):
        late.wait(0)
    late.close_stdin()
    for _ in range(260):
        sandbox.spawn(["true"]).wait()
    assert late.wait().exit_code == 0


def test_hanging_up_spares_daemons_and_signals_reach_the_foreground(sandbox, count):
    process = sandbox.spawn(["bash", "--norc"], pty=True)
    process.write("nohup sleep 900 >/dev/null 2>&1 &\nsleep 901\n")
    wait_until(lambda: count("sleep 900") and count("sleep 901"))
    process.kill("INT")
    wait_until(lambda: not count("sleep 901"))
    process.hang_up()
    process.wait(30)
    assert count("sleep 900") == 1


def test_a_write_to_a_terminal_that_nobody_holds_fails(sandbox):
    script = "stty raw -echo; trap '' HUP; echo; sleep .3; exec <&- >&- 2>&-; sleep 900"
    process = sh(sandbox, script, pty=True)
    process.stdout.read()
    with pytest.raises(BrokenPipeError):
        process.write(bytes(200_000))
