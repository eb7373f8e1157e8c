"""Tests that credentials are treated as secrets even when the caller has not listed them."""

import contextlib
import os

import pytest

from libdsec import (
    DSecContainerRunArgs,
    DSecRolloutArgs,
    InvalidArgument,
    SandboxEnded,
    credentials,
)
from support.nodes import wait_until


def new_key():
    return f"sk-1{os.urandom(12).hex()}"


def files_with(directory, values):
    """Return the files below a node's directory that hold any of the values."""
    found = []
    for parent, directories, names in os.walk(directory):
        directories[:] = [
            each for each in directories if each not in ("containers", "trash", "cache")
        ]
        for name in names:
            with contextlib.suppress(OSError), open(f"{parent}/{name}", "rb") as file:
                data = file.read()
                found += [name for value in values if value.encode() in data]
    return found


@pytest.mark.parametrize(
    "name",
    [
        *("ANTHROPIC_API_KEY", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "DB_PASS"),
        *("GITHUB_TOKEN_2", "SECRET_KEY_BASE", "npm_config__authToken", "MYSQL_PWD", "GH_PAT"),
        *("OPENAI_KEY", "apiKey", "CLAUDE_CODE_OAUTH_TOKEN", "SSHPASS"),
    ],
)
def test_names_of_credentials(name):
    assert credentials.is_credential(name, "/wJalrXUtnFEMI/K7MDENG")


@pytest.mark.parametrize(
    "variable",
    [
        *("TOKENIZERS_PARALLELISM=false", "MAX_TOKENS=4096", "MAX_THINKING_TOKENS=unlimited"),
        *("PWD=/work", "EOS_TOKEN=<|im_end|>", "HF_TOKEN_PATH=token", "USE_AUTH=true", "API_KEY="),
        *("GOOGLE_APPLICATION_CREDENTIALS=/root/Key.json", "SSH_AUTH_SOCK=agent", "KEYBOARD=us"),
        *("GIT_AUTHOR_NAME=Ann Author", "SORT_KEY=created", "TOKEN_BUDGET=200000", "BYPASS=local"),
    ],
)
def test_harmless_variables(variable):
    assert not credentials.is_credential(*variable.split("="))


@pytest.mark.slow
def test_no_credential_is_stored_or_shown_wherever_it_was_given(new_node, dsecctl):
    node = new_node(log_level="debug")
    keys = at_create, in_url, in_exec, in_spawn, in_session, exported, cloned, in_verify = [
        new_key() for _ in range(8)
    ]
    sandbox = node.run(env={"ANTHROPIC_API_KEY": at_create, "INDEX": f"https://a:{in_url}@b.test"})
    keep = "printenv HF_TOKEN >>/srv/kept"
    sandbox.run_shell("printenv ANTHROPIC_API_KEY INDEX >/srv/kept")
    sandbox.exec(["sh", "-c", keep], env={"HF_TOKEN": in_exec})
    sandbox.spawn(["sh", "-c", keep], env={"HF_TOKEN": in_spawn}).wait()
    session = sandbox.session(env={"HF_TOKEN": in_session})
    session.run_shell(f"{keep}; export HF_TOKEN='{exported}'; {keep}")
    sandbox.run_shell(f"echo https://ann:{cloned}@git.test/x | cut -d: -f3 >>/srv/kept")
    sandbox.run_shell("ln -s /nowhere /srv/$ANTHROPIC_API_KEY")
    node.restart()

    sandbox = node.client.attach(sandbox.id)
    output = sandbox.run_shell("cat /srv/kept").stdout
    assert all(key in output for key in keys[:-1])
    verdict = sandbox.verify("cat /srv/kept; env", paths=["/srv"], env={"JUDGE_KEY": in_verify})
    assert all(key in verdict.stdout for key in keys)
    with sandbox.fork(1)[0] as fork:
        assert in_exec.encode() in fork.read_file("/srv/kept")
    assert [each.subject for each in sandbox.events()] == ["/srv/[secret ANTHROPIC_API_KEY]"]
    sandbox.stop()

    for each in (sandbox.id, fork.id, verdict.grader_id):
        shown = dsecctl("log", "--json", each, address=node.address).stdout
        assert "[secret HF_TOKEN_2]" in shown and not any(key in shown for key in keys)
    assert node.client.trajectory(sandbox.id)[0].arguments["env"] == {
        "ANTHROPIC_API_KEY": "[secret ANTHROPIC_API_KEY]",
        "INDEX": "https://a:[secret INDEX_PASSWORD]@b.test",
    }
    wait_until(lambda: not files_with(node.state.parent, keys))


def test_harmless_and_common_values_do_not_garble_the_log(client, create):
    harmless = {"TOKENIZERS_PARALLELISM": "false", "MAX_TOKENS": "4096"}
    sandbox = create(env=harmless | {"DB_PASSWORD": "postgres", "API_KEY": "x"})
    sandbox.run_shell("echo false 4096 x postgres://ann:$DB_PASSWORD@db; env | grep DB_")
    made, ran = client.trajectory(sandbox.id)
    hidden = {name: f"[secret {name}]" for name in ("DB_PASSWORD", "API_KEY")}
    assert made.arguments["env"] == harmless | hidden
    assert ran.result.stdout == (
        "false 4096 x postgres://ann:[secret DB_PASSWORD]@db\nDB_PASSWORD=[secret DB_PASSWORD]\n"
    )


def test_an_agent_cannot_use_secrets_to_hide_events_or_reveal_a_key(client, create):
    sandbox = create()
    sandbox.run_shell("echo $HF_TOKEN >/srv/kept", env={"HF_TOKEN": (key := new_key())})
    for _ in range(2):
        sandbox.run_shell(" ".join(f"A_TOKEN={new_key()}" for _ in range(300)))
    sandbox.run_shell(": x://a:stdout_bytes@b x://a:changed_program@b x://a:python3@b")
    sandbox.run_shell("rm /usr/bin/python3; cat /srv/kept")
    assert client.trajectory(sandbox.id)[-1].result.stdout == "[secret HF_TOKEN]\n"
    [event] = sandbox.events()
    assert (event.kind, event.subject) == ("changed_program", "/usr/bin/python3")
    assert key not in repr(client.trajectory(sandbox.id))


def test_a_replay_gives_true_results_also_after_the_end_and_a_restart(new_node):
    node, first, second = new_node(), new_key(), new_key()
    env = {"API_KEY": first, "PASSWORD": "abc"}

    def script():
        args = DSecContainerRunArgs("debian", key="k", replay=True, env=env)
        sandbox = node.client.run_container(args)
        sandbox.run_shell("echo $HF_TOKEN >/srv/kept", env={"HF_TOKEN": second})
        return sandbox, sandbox.run_shell("cat /srv/kept; env; echo $RANDOM").stdout

    sandbox, output = script()
    assert first in output and second in output and "PASSWORD=abc" in output
    assert script()[1] == output
    sandbox.stop()
    node.restart()
    assert script()[1] == output
    assert not files_with(node.state.parent, [first, second])


def test_errors_do_not_show_credentials(client, create, name):
    key = new_key()
    with pytest.raises(SandboxEnded, match=r"exit code 1: \[secret API_KEY\]"):
        create(env={"API_KEY": key}, command="echo $API_KEY; exit 1", healthcheck="false", job=name)
    [info] = client.list(job=name, include_ended=True)
    assert info.detail.endswith("[secret API_KEY]")
    with pytest.raises(InvalidArgument, match=r"no user '\[secret API_KEY\]'"):
        create().run_shell("true", user=key, env={"API_KEY": key})
    with pytest.raises(InvalidArgument) as raised:
        create(env=[f"API_KEY={key}"])
    assert key[-8:] not in str(raised.value)


WORKER = """
import os, sys, urllib.request
from libdsec.sync import DSecClient
key = os.environ["OPENAI_API_KEY"]
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
call = urllib.request.Request(url, b"{}".ljust(2 << 20), {"Authorization": f"Bearer {key}"})
urllib.request.urlopen(call).read()
sandbox = DSecClient().open().attach(os.environ["DSEC_SANDBOX_ID"])
print(key, sandbox.run_shell("printf $HF_TOKEN").stdout, sys.argv[1], len(sys.argv[1]))
"""


def test_a_rollouts_journal_and_log_lack_credentials(new_node):
    node = new_node()
    keys = of_worker, of_agent, in_command = [new_key() for _ in range(3)]
    url = f"https://a:{in_command}@b.test"
    args = DSecRolloutArgs(
        worker=DSecContainerRunArgs("debian", env={"OPENAI_API_KEY": of_worker}),
        sandbox=DSecContainerRunArgs("debian", env={"HF_TOKEN": of_agent}),
        command=["python3", "-c", WORKER, url],
    )
    rollout = node.client.start_rollout(args)
    call = rollout.next_call()
    node.restart()
    rollout = node.client.attach_rollout(rollout.id)
    rollout.answer(call, "hello")
    assert rollout.next_call() is None
    assert not files_with(node.state / "rollouts", keys)
    assert rollout.collect().log == (
        "[secret OPENAI_API_KEY] [secret HF_TOKEN] "
        f"https://a:[secret URL_PASSWORD]@b.test {len(url)}\n"
    )


def test_dsecctl_replay_takes_credentials_by_name(create, dsecctl):
    sandbox = create(env={"API_KEY": (key := new_key())})
    sandbox.run_shell("echo $API_KEY")
    assert dsecctl("replay", sandbox.id).stdout == "0 of 1 steps differ\n"
    sandbox.run_shell("echo $API_KEY | md5sum")
    assert "1 of 2 steps differ" in dsecctl("replay", sandbox.id).stdout
    given = dsecctl("replay", "--secret=API_KEY", sandbox.id, env=os.environ | {"API_KEY": key})
    assert given.stdout == "0 of 2 steps differ\n"
