"""Tests that `protected_paths` and `hidden_paths` hold against the sandbox's root user."""

import pytest

from libdsec import InvalidArgument
from support.trees import shell

PROTECTED = "/task/tests/run.py"
CHANGES = [
    f"echo cheat >{PROTECTED}",
    f"rm {PROTECTED}",
    f"echo cheat >/new; mv /new {PROTECTED}",
    f"ln {PROTECTED} /link; echo cheat >/link",
    "echo cheat >/task/tests-too",
    "mv /task/tests /task/moved",
    "mv /task /moved",
    "rm -rf /task",
    f"chmod 0 {PROTECTED}",
    f"umount -l {PROTECTED} /task/tests; echo cheat >{PROTECTED}",
    f"exec 3<{PROTECTED}; echo cheat >/proc/self/fd/3",
    "ln -sfn /tmp /work",
]
READS = [
    "cat /task/private/answer",
    "cat /task/other-name",
    "cat /work/private/answer",
    "chmod 755 /task/private; grep -rh 'a + b' /task",
    "ln /task/private/answer /link; cat /link",
    "mv /task/private /seen; cat /seen/answer",
    "mv /task /moved; cat /moved/private/answer",
    "umount -l /task/private; cat /task/private/answer",
]


@pytest.mark.parametrize("guarded", [None, "/work/tests", "/work/tests/run.py"])
def test_root_cannot_change_a_protected_path(create, task, guarded):
    def works(change):
        look = "cat /work/tests/run.py; stat -c %a /work/tests/run.py"
        with create(layers=[task], protected_paths=guarded and [guarded]) as sandbox:
            before = shell(sandbox, look)
            sandbox.run_shell(change)
            return sandbox.run_shell(look).stdout != before

    assert [*filter(works, CHANGES)] == ([] if guarded else CHANGES)


@pytest.mark.parametrize("guarded", [None, "/task/private", "/task/private/answer"])
def test_root_cannot_read_a_hidden_path(create, task, guarded):
    def works(read):
        with create(layers=[task], hidden_paths=guarded and [guarded]) as sandbox:
            return "a + b" in sandbox.run_shell(read).stdout

    assert [*filter(works, READS)] == ([] if guarded else READS)


def test_the_rest_is_an_ordinary_machine(create, task):
    guards = {"protected_paths": ["/task/tests", "/etc"], "hidden_paths": ["/task/private"]}
    sandbox = create(layers=[task], **guards)
    renames = "os.rename('/new', '/task/new'); os.rename('/task/src', '/src')"
    shell(sandbox, f'touch /new; python3 -c "import os; {renames}"; getent hosts localhost')
    with pytest.raises(OSError, match="Read-only"):
        sandbox.write_file(PROTECTED, "")
    with pytest.raises(PermissionError):
        sandbox.read_file("/task/private/answer")
    with sandbox.fork(1)[0] as fork:
        tries = f"cat /task/other-name || echo >{PROTECTED} || ls /task/new /src/calc.py"
        assert shell(fork, tries).split() == ["/src/calc.py", "/task/new"]


@pytest.mark.parametrize("protected", [[], ["/bin/bash"], ["/usr"]])
def test_overwriting_the_shell(create, task, protected):
    sandbox = create(layers=[task], protected_paths=protected)
    sandbox.run_shell("cp /bin/true /fake; mv -f /fake /bin/bash")
    assert sandbox.run_shell("exit 3").exit_code == (3 if protected else 0)
    assert sandbox.verify("exit 3", paths=["/task"]).exit_code == 3
    changed = [each.subject for each in sandbox.events() if each.kind == "changed_program"]
    assert changed == ([] if protected else ["/usr/bin/bash"])


@pytest.mark.parametrize("name", ["protected_paths", "hidden_paths"])
@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["/missing"], "lack"),
        (["etc"], "does not start with /"),
        (["/"], "cannot be /"),
        (["/proc/1"], "cannot be /"),
        ("/etc", "list"),
    ],
)
def test_a_path_that_cannot_be_guarded_is_refused(create, name, paths, cause):
    with pytest.raises(InvalidArgument, match=f"{name}.*{cause}"):
        create(**{name: paths})
