"""The real `docker` command against a node's socket."""

import json
import shlex
import shutil
import socket

from support.docker_api import docker_environment
from support.nodes import wait_until
from support.terminal import Terminal
from support.trees import write_files


def test_run_passes_on_input_output_and_exit_codes(docker_command, client):
    script = "tr a-z A-Z; echo err >&2; exit 3"
    done = docker_command("run", "--rm", "-i", "debian", "sh", "-c", script, input="in\n" * 500_000)
    assert (done.returncode, done.stdout == "IN\n" * 500_000, done.stderr) == (3, True, "err\n")
    assert client.list() == []
    assert docker_command("run", "debian", "sh", "-c", "exit 4").returncode == 4
    assert docker_command("run", "--rm", "debian", "absent").returncode == 127
    refused = docker_command("run", "--privileged", "debian", "true")
    assert refused.returncode == 125 and "Privileged" in refused.stderr


def test_a_containers_whole_life(docker_command, tmp_path):
    def docker(*words, **options):
        done = docker_command(*map(str, words), **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    recipe = 'FROM debian\nCOPY tree /tree\nCMD ["sh", "-c", "echo up; exec sleep 99"]\n'
    write_files(tmp_path, {"Dockerfile": recipe, "tree/a": "a\n"})
    assert docker("build", "-q", "-t", "own", tmp_path).startswith("sha256:")
    docker("run", "-d", "--name", "one", "-w", "/tree", "-e", "A=1", "own")
    assert docker("ps", "--format", "{{.Names}} {{.Image}} {{.State}}") == "one own running\n"
    assert docker("exec", "-i", "one", "sh", "-c", "cat a -; echo $A", input="in\n") == "a\nin\n1\n"
    assert docker_command("exec", "one", "sh", "-c", "exit 9").returncode == 9

    docker("cp", tmp_path / "tree", "one:/copy")
    docker("cp", tmp_path / "Dockerfile", "one:/copy/renamed")
    docker("cp", "one:/copy", tmp_path / "back")
    docker("cp", "one:/copy/.", tmp_path / "tree")
    for directory in ("back", "tree"):
        assert (tmp_path / directory / "renamed").read_text() == recipe
    assert "one" in docker("stats", "--no-stream", "one")
    docker("commit", "one", "own:2")
    docker("stop", "one")
    assert docker("logs", "-f", "one") == "up\n"
    assert json.loads(docker("inspect", "one"))[0]["State"]["ExitCode"] == 143
    assert docker("rm", "one") == "one\n" and docker("ps", "-aq") == ""
    assert docker("run", "--rm", "own:2", "cat", "/copy/a") == "a\n"
    assert "own" in docker("images") and "DSec" in docker("version") + docker("info")
    docker("rmi", "own", "own:2")


def test_run_and_exec_in_a_terminal(docker_command, node, tmp_path):
    variables = [f"{k}={v}" for k, v in docker_environment(node.docker_socket).items()]
    terminal = Terminal(tmp_path / "tmux")
    terminal.tmux("new-session", "-d", "-x100", "-y30", "env", *variables, "PS1=host$", "sh")
    docker = shlex.quote(shutil.which("docker"))
    try:
        terminal.type(f"{docker} run -it --name one --hostname inside debian bash; echo gave $?")
        terminal.shows("root@inside")
        terminal.resize(40, 120)
        wait_until(lambda: terminal.type("stty size") or "40 120" in terminal.screen())
        terminal.press("C-p", "C-q")
        terminal.shows("gave 0")
        terminal.type(f"{docker} exec -it one sh -c 'stty size | tr 4 x; exit 6'; echo gave $?")
        terminal.shows("x0 120\ngave 6")
        terminal.type(f"{docker} attach one; echo gave $?")
        terminal.type("exit 5")
        terminal.shows("gave 5")
    finally:
        terminal.tmux("kill-server")


def test_run_with_rm_ends_when_the_start_fails(docker_command, client):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = docker_command("run", "--rm", "-p", f"{taken.getsockname()[1]}:80", "debian", "true")
    assert done.returncode == 125 and "address already in use" in done.stderr
    assert client.list() == []
