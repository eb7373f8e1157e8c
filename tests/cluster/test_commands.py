"""The `dsecctl cluster` and `dsecctl project` commands, as an operator runs them."""

import json
import os
import subprocess
import time

import pytest

from dsec.tools.harness import local_cluster
from support.nodes import BIN, wait_until


def dsecctl(*words, code=0, **variables):
    command = [BIN / "dsecctl", *words]
    env = os.environ | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)
    assert done.returncode == code, done.stderr
    return done.stderr if code else done.stdout.strip()


@pytest.mark.timeout(240)
@pytest.mark.usefixtures("own_loopback")
def test_a_local_cluster_and_a_first_job(scratch, store, importer):
    directory = scratch()
    file = directory / "client.env"
    command = ["cluster", "local", "--nodes=2", "--state-dir", directory, "--store", store]
    with subprocess.Popen([BIN / "dsecctl", *command]) as process:
        try:
            wait_until(lambda: file.exists() or process.poll() is not None, 100)
            admin = dict(line.split("=", 1) for line in file.read_text().splitlines())
            nodes = json.loads(dsecctl("cluster", "nodes", "--json", **admin))
            assert [each["state"] for each in nodes] == ["up"] * 2
            dsecctl("cluster", "drain", nodes[0]["id"], **admin)
            dsecctl("project", "create", "--memory-mb=512", "team", **admin)
            user = admin | {"DSEC_TOKEN": dsecctl("project", "token", "team", **admin)}
            assert dsecctl("run", "-m512m", "debian", "--", "echo", "hi", **user) == "hi"
            assert "quota" in dsecctl("run", "debian", "--", "true", code=125, **user)
            assert "0/512" in dsecctl("project", "ls", **user)
            dsecctl("project", "revoke", dsecctl("project", "tokens", **user).split()[5], **user)
            assert "revoked" in dsecctl("ps", code=125, **user)
            [first] = json.loads(dsecctl("project", "tokens", "--json", **admin))
            assert first["expires_at"] < time.time() + 30 * 86400
        finally:
            process.terminate()
    assert (process.returncode, file.exists()) == (0, False)


@pytest.mark.timeout(240)
@pytest.mark.usefixtures("own_loopback")
def test_a_local_cluster_starts_again_after_its_token_has_been_revoked(scratch, store, importer):
    directory = scratch()
    for _ in range(2):
        with (
            local_cluster.running(directory, 1, 1, {"store": store}) as local,
            local_cluster.client_of(local.variables) as client,
        ):
            [token] = client.list_tokens()
            client.revoke_token(token.id)


def test_init_add_and_join(tmp_path):
    top = tmp_path / "cluster"
    config = tmp_path / "dsecd.toml"
    made = dsecctl("cluster", "init", "--coordinator=a", "--node=a", "--node=b", top).split()
    assert made == [f"{top}/hosts/a", f"{top}/hosts/b"]
    assert "not empty" in dsecctl("cluster", "init", "--coordinator=a", top, code=125)
    assert "HOST:PORT" in dsecctl("cluster", "add", "--node=../c", top, code=125)
    config.write_text("[labels]\nrack = 'a'\n")
    join = ("cluster", "join", "--to", tmp_path / "etc", "--config", config)
    for _ in range(2):
        assert "restart dsecd" in dsecctl(*join, dsecctl("cluster", "add", "--node=c", top))
    assert config.read_text() == f"cluster = \"{tmp_path}/etc\"\n[labels]\nrack = 'a'\n"
    assert sorted(os.listdir(tmp_path / "etc")) == ["ca.pem", "node.json", "node.pem"]
    assert "no host 'z'" in dsecctl("cluster", "revoke", "z", top, code=125)
    assert "not what" in dsecctl("cluster", "token", tmp_path, code=125)
