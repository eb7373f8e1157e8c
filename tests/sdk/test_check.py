"""`check=True`, and the labels of forks."""

import pytest

from libdsec import CommandFailed, InvalidArgument


def test_check_raises_for_a_failure_of_any_kind_of_command(sandbox):
    session = sandbox.session()
    for run in (
        sandbox.run_shell,
        session.run_shell,
        lambda text, **options: sandbox.exec(["sh", "-c", text], **options),
        lambda text, **options: sandbox.verify(text, paths=["/srv"], **options),
    ):
        assert run("echo fine", check=True).stdout == "fine\n"
        assert run("(exit 3)").exit_code == 3
        with pytest.raises(CommandFailed, match=r"exit code 3.*why\\x1b") as raised:
            run(r"echo out; printf 'why\033' >&2; (exit 3)", check=True)
        assert raised.value.result.stdout == "out\n" and not raised.value.retryable
    with pytest.raises(CommandFailed, match="timed_out|timeout"):
        sandbox.run_shell("sleep 60", timeout=0.05, check=True)
    with pytest.raises(InvalidArgument, match="check"):
        sandbox.run_shell("true", check="no")


def test_forks_get_further_labels(client, create):
    parent = create(labels={"task": "7", "depth": "0"})
    with parent.fork(1, labels={"depth": "1"})[0] as fork:
        assert [each.id for each in client.list(labels={"task": "7", "depth": "1"})] == [fork.id]
    assert parent.info().labels == {"task": "7", "depth": "0"}
    with pytest.raises(InvalidArgument, match="labels"):
        parent.fork(1, labels={"depth": 1})
