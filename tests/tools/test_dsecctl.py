"""dsecctl's main subcommands, as scripts use them: their output and their exit codes."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dsec.isolation.vm import qemu
from dsec.tools.dsecctl.main import main
from libdsec.wire import DEFAULT_SOCKET
from support.nodes import BIN, wait_until, write_config


def test_run_passes_on_output_and_the_exit_code_and_removes_the_sandbox(dsecctl, client):
    script = r"printf 'a\377'; echo $A $(id -un) $PWD >&2; exit 42"
    options = ["--job", "cli-run", "-m", "64m", "-e", "A=b=c", "-u", "nobody", "-w", "/tmp"]
    done = dsecctl("run", *options, "debian", "--", "sh", "-c", script, text=False)
    assert (done.returncode, done.stdout, done.stderr) == (42, b"a\xff", b"b=c nobody /tmp\n")
    [info] = client.list(job="cli-run", include_ended=True)
    assert (info.state, info.memory_limit_mb) == ("ended", 64)


def test_input_timeouts_and_json(dsecctl):
    assert dsecctl("run", "-i", "debian", "tr", "a", "b", input="aa").stdout == "bb"
    late = dsecctl("run", "--timeout", "0.2", "debian", "sleep", "900")
    assert late.returncode == 137 and "timed out" in late.stderr
    done = dsecctl("run", "--json", "debian", "sh", "-c", "echo hi; exit 3")
    result = json.loads(done.stdout)
    assert (done.returncode, result["stdout"], result["outcome"]) == (3, "hi\n", "exited")


def test_create_exec_ps_inspect_stop(dsecctl):
    job = "cli\x1b[31m"
    whole = dsecctl("create", "--job", job, "-l", "k=v", "--cpus", "0.5", "debian").stdout.strip()
    prefix = whole[:8]
    assert dsecctl("exec", prefix, "--", "sh", "-c", "exit 9").returncode == 9
    assert dsecctl("ps", "-q", "-l", "k=v").stdout == f"{whole}\n"
    row = dsecctl("ps", "--job", job).stdout.splitlines()[1].split()
    assert (row[0], row[1], row[-1]) == (whole[:12], "debian", r"cli\x1b[31m")
    assert json.loads(dsecctl("inspect", prefix).stdout)[0]["cpu_cores_limit"] == 0.5

    stopped = dsecctl("stop", "0" * 32, prefix)
    assert (stopped.returncode, stopped.stdout) == (125, f"{whole}\n")
    assert json.loads(dsecctl("ps", "--json", "--job", job).stdout) == []
    assert "ended (stopped)" in dsecctl("ps", "-a", "--job", job).stdout
    assert "has ended" in dsecctl("exec", prefix, "true").stderr


def test_an_ambiguous_prefix_is_refused(dsecctl, create):
    firsts = [create().id[0] for _ in range(17)]
    done = dsecctl("exec", max(firsts, key=firsts.count), "true")
    assert done.returncode == 125 and "several" in done.stderr


def test_exec_does_not_wait_on_its_own_input(dsecctl, sandbox):
    reader, writer = os.pipe()
    with open(reader), open(writer, "w"):
        for flags in ([], ["-i"]):
            done = dsecctl("exec", *flags, sandbox.id, "--", "echo", "hi", stdin=reader)
            assert done.stdout == "hi\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_run_removes_its_sandbox_when_it_is_cut_short(node, client, number):
    command = [BIN / "dsecctl", "--address", node.address, "run", "--job", "cut", "debian", "yes"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"y\n"
        if number == signal.SIGPIPE:
            process.stdout.close()
        else:
            process.send_signal(number)
            process.stdout.read()
    assert process.returncode == 128 + number
    wait_until(lambda: not client.list(job="cut"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "absent", "true"], "absent"),
        (["--bogus"], "--bogus"),
        (["run", "debian"], "give a command"),
        (["run", "debian", "-m", "1g", "true"], "options go before"),
        (["run", "-m", "lots", "debian", "true"], "not a size"),
        (["run", "--cpus", "0", "debian", "true"], "cpu_cores_limit"),
        (["image", "import", "/no/file", "x"], "/no/file"),
        (["image", "rm", "absent"], "no image"),
    ],
)
def test_its_own_failures_give_125(dsecctl, words, cause):
    done = dsecctl(*words)
    assert done.returncode == 125 and cause in done.stderr and "Traceback" not in done.stderr


def test_images_and_run_need_no_daemon(dsecctl, embedded_config, hello_layer, tmp_path):
    (tmp_path / "root.tar").write_bytes(hello_layer)
    # With the default socket hidden, in case this host has a daemon of its own.
    hide = f'[ ! -e {DEFAULT_SOCKET} ] || mount --bind /dev/null {DEFAULT_SOCKET}; exec "$@"'

    def alone(*words):
        command = ["unshare", "--mount", "sh", "-c", hide, "sh", BIN / "dsecctl", *words]
        env = os.environ | {"DSEC_CONFIG": str(embedded_config)}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)

    assert "unpacking" in alone("image", "import", tmp_path / "root.tar", "mine:v1").stderr
    assert "mine:v1" in [
        each["name"] for each in json.loads(dsecctl("image", "ls", "--json").stdout)
    ]
    assert alone("run", "mine:v1", "/hello", "you").stdout == "hello you"
    assert alone("image", "rm", "mine:v1").returncode == 0
    assert "mine:v1" not in alone("image", "ls").stdout
    assert "Start `dsecd`" in alone("ps").stderr


def test_every_command_has_an_example():
    for command in [main, *main.commands.values(), *main.commands["image"].commands.values()]:
        assert "Example" in command.help and "dsecctl " in command.help, command.name


def test_each_subcommand_is_listed_under_its_own_name():
    assert [command.name for command in main.commands.values()] == [*main.commands]


def test_a_subcommand_imports_no_other(node):
    script = f"""import sys
for name in ("asyncio", "tarfile", "dsec.tools.dsecctl.commands.images"):
    sys.modules[name] = None  # so that importing it fails
from dsec.tools.dsecctl.main import main
main(["--address", {node.address!r}, "ps"])"""
    done = subprocess.run([sys.executable, "-Pc", script], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("ID"), done.stderr


def test_help_needs_none_of_the_nodes_code():
    """A client may lack the node's dependencies, and importing them would slow every command."""
    script = """import sys
for name in ("dsec.dsecd", "dsec.isolation", "dsec.lazyfs", "trio", "rich"):
    sys.modules[name] = None  # so that importing it fails
from dsec.tools.dsecctl.main import main
main(["--help"])"""
    done = subprocess.run([sys.executable, "-Pc", script], capture_output=True, text=True)
    assert done.returncode == 0 and "port-forward" in done.stdout, done.stderr


def test_on_another_system_the_daemon_says_that_it_needs_linux():
    script = """import sys
sys.modules["trio"] = None  # so that importing it fails
from dsec.dsecd.main import main
sys.platform = "darwin"
main([])"""
    done = subprocess.run([sys.executable, "-Pc", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "dsecd: dsecd runs only on Linux\n")


def test_doctor(dsecctl, scratch):
    directory = scratch()
    done = dsecctl("doctor", "--json", "--state-dir", directory)
    assert done.returncode == 0, done.stdout
    assert json.loads(done.stdout)[-1] | {"detail": ""} == {
        "name": "sandbox",
        "status": "ok",
        "detail": "",
        "remedy": None,
    }
    assert os.listdir(directory) == []


def test_doctor_says_how_to_mend_a_host(scratch):
    script = 'umount -R /sys/fs/cgroup; PATH=/nowhere exec "$0" doctor --state-dir "$1"'
    command = ["unshare", "--mount", "sh", "-c", script, BIN / "dsecctl", scratch()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 1
    for advice in (
        "mount -t cgroup2",
        "install `skopeo`",
        "skipped  sandbox",
    ):
        assert advice in done.stdout


def test_doctor_tries_qemu_and_measures_the_pools_against_the_configuration(scratch):
    """The real QEMU is asked for a machine that it lacks, as an old one lacks the true machine."""
    config = write_config(scratch(), max_sandboxes=1)
    script = "from dsec.isolation.vm import qemu; qemu.MACHINE = sys.argv.pop(1)"
    script = f"import sys; {script}; import dsec.tools.dsecctl.__main__"

    def findings(machine):
        command = [sys.executable, "-Pc", script, machine, "doctor", "--json"]
        done = subprocess.run(
            command, capture_output=True, env=os.environ | {"DSEC_CONFIG": config}
        )
        return {each["name"]: each for each in json.loads(done.stdout)}

    usual = findings(qemu.MACHINE)
    assert usual["VMs"]["detail"].startswith("QEMU starts")
    assert usual["shared pools"]["status"] == "ok"

    config = write_config(scratch(), max_sandboxes=16000)
    strained = findings("pc-q35-99.0")
    assert "install QEMU 7.2 or later" in strained["VMs"]["remedy"]
    terminals = 2 * int(re.search(r"for (\d+) sandboxes", strained["kernel memory"]["detail"])[1])
    has_few = int(Path("/proc/sys/kernel/pty/max").read_text()) < terminals
    assert (f"kernel.pty.max={terminals}" in str(strained["shared pools"]["remedy"])) == has_few


def test_pause_and_resume(dsecctl, create):
    first, second = create(job="nap"), create(job="nap")
    assert dsecctl("pause", first.id[:8]).stdout == f"{first.id}\n"
    assert "paused" in dsecctl("ps", "--job", "nap").stdout
    shown = dsecctl("top", "--job", "nap").stdout
    assert "paused" in shown and "0 waiting" in shown
    for verb, state in (("pause", "paused"), ("resume", "running"), ("stop", "ended")):
        infos = json.loads(dsecctl(verb, "--job", "nap", "--json").stdout)
        assert {(i["id"], i["state"]) for i in infos} == {(first.id, state), (second.id, state)}
    assert "has ended" in dsecctl("resume", first.id).stderr
    assert "give ids, or else --job" in dsecctl("pause").stderr
