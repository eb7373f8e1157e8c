"""Tests that a grader keeps links to the image's files, but none to what it must not see."""

import pytest

from support.images import directory, file, hard_link, symlink
from support.trees import shell

LINKS = "find /task/src -type l -printf '%P\\n' | sort"


def escaping(agent):
    return sorted(each.subject for each in agent.events() if each.kind == "escaping_link")


@pytest.fixture(scope="module")
def data(layer_of):
    return layer_of(
        "link-targets",
        *(file(f"opt/{name}", b"data") for name in ("plain", "changed", "replaced", "reserved")),
        file("opt/excluded.ini", b"data"),
        file("opt/protected/expected", b"data"),
        file("opt/tests/expected", b"data"),
        file("opt/hidden/answer", b"data"),
        hard_link("opt/alias", "opt/hidden/answer"),
        symlink("opt/shortcut", "hidden/answer"),
        symlink("opt/redirected", "plain"),
        file("opt/unreadable", b"data", mode=0o600),
        directory("opt/closed", mode=0o700),
        file("opt/closed/answer", b"data"),
        file("task/expected", b"data"),
    )


@pytest.mark.parametrize("user", ["root", "nobody"])
def test_a_virtual_environment_works_in_the_grader(create, task, user):
    agent = create(layers=[task], workdir="/task", protected_paths=["/usr/bin"])
    shell(agent, "chown nobody src")
    make = """cd src; python3 -m venv --without-pip env
        echo 'print(42)' > $(echo env/lib/*/site-packages)/installed.py"""
    assert agent.run_shell(make, user=user).exit_code == 0
    verdict = agent.verify("src/env/bin/python -c 'import installed'", paths=["src"])
    assert (verdict.exit_code, verdict.stdout, escaping(agent)) == (0, "42\n", [])


def test_a_link_to_a_replaced_program_leads_to_the_original(agent):
    shell(agent, "python3 -m venv --without-pip src/env")
    shell(agent, "cp /bin/true /new; mv /new $(readlink -f /usr/bin/python3)")
    assert agent.verify("src/env/bin/python -c 'exit(3)'", paths=["src"]).exit_code == 3


def test_a_python_that_the_agent_installed_is_missing_and_no_event(agent):
    shell(agent, "install -D /usr/bin/python3 /root/uv/bin/python3.11; ln -s /root/uv/bin/* src/py")
    assert (agent.verify(LINKS, paths=["src"]).stdout, escaping(agent)) == ("", [])


def test_no_link_leads_to_what_the_grader_must_not_be_led_to(create, task, data, layer_of):
    tests = layer_of(
        "link-tests",
        *(file(path, b"test") for path in ("opt/replaced", "opt/added", "task/src/expected")),
        symlink("opt/redirected", "added"),
    )
    agent = create(
        layers=[task, data],
        workdir="/task",
        hidden_paths=["/opt/hidden", "/task/src/lib"],
        protected_paths=["/opt/protected"],
    )
    targets = [
        *("/opt/replaced", "/opt/added", "/opt/redirected", "expected"),
        *("/opt/hidden/answer", "/opt/alias", "/opt/shortcut", "lib/old.py"),
        *("/opt/reserved", "/opt/excluded.ini", "/opt/changed", "/opt/missing", "/opt"),
        *("/opt/protected/expected", "/opt/tests/expected", "../tests/run.py", "../expected"),
        *("/opt/unreadable", "/opt/closed/answer", "/proc/self/root/opt/added", "/dev/stdin"),
        *("/etc/hostname", "/opt/missing/../plain", "/opt/../task/src/0"),
    ]
    shell(agent, "echo more >>/opt/changed; chown nobody src")
    links = "".join(f"ln -s {each} {number}; " for number, each in enumerate(targets))
    script = f"set -e; cd src; {links} ln -s /opt/plain kept; ln -s kept chained"
    assert agent.run_shell(script, user="nobody").exit_code == 0
    verdict = agent.verify(
        f"{LINKS}; cat src/chained",
        paths=["src"],
        layers=[tests],
        files={"/opt/reserved": "test"},
        exclude=["*.ini"],
        reveal=["/opt/hidden", "/task/src/lib"],
    )
    assert verdict.stdout.split() == ["chained", "kept", "data"]
    assert escaping(agent) == sorted(f"/task/src/{number}" for number in range(len(targets)))
