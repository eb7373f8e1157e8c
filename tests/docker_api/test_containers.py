"""A container's life, its options and its logs, through docker-py."""

import json
import socket
import time
import urllib.request

import pytest
from docker.errors import APIError, ContainerError, ImageNotFound, NotFound

from support.nodes import wait_until


def refusal(call, *args, **kwargs):
    """Return the status and the message with which a call is refused."""
    with pytest.raises(APIError) as raised:
        call(*args, **kwargs)
    return raised.value.status_code, raised.value.explanation


def test_a_container_is_made_started_stopped_started_again_and_removed(engine, client):
    script = "echo run >> /runs; cat /runs; sleep 999 & trap 'exit 7' TERM; touch /up; wait"
    container = engine.containers.create("debian", ["bash", "-c", script], name="life")
    assert (container.status, container.logs()) == ("created", b"")
    assert refusal(container.exec_run, "true")[0] == 409
    assert refusal(engine.containers.create, "debian", "true", name="life")[0] == 409
    assert [each.name for each in engine.containers.list(all=True)] == ["life"]

    container.start()
    wait_until(lambda: container.exec_run("rm /up").exit_code == 0)
    assert engine.containers.get("life").attrs["State"]["Pid"] == 0
    assert refusal(container.remove)[0] == 409
    container.stop()
    assert container.wait() == {"StatusCode": 7}
    assert engine.containers.get(container.id[:8]).status == "exited"
    assert client.stats(container.id).processes == 0
    assert refusal(container.exec_run, "true")[0] == 409
    assert engine.containers.list() == []

    container.start()
    wait_until(lambda: container.logs() == b"run\nrun\nrun\n")
    container.kill()
    assert container.wait() == {"StatusCode": 137}
    container.remove()
    with pytest.raises(NotFound, match="No such container"):
        engine.containers.get("life")
    assert client.list() == []


def test_a_stop_kills_what_ignores_its_signal(engine):
    command = ["sh", "-c", "trap '' USR1; echo up; exec sleep 99"]
    container = engine.containers.run("debian", command, detach=True, stop_signal="SIGUSR1")
    wait_until(container.logs)
    container.stop(timeout=1)
    assert container.wait()["StatusCode"] == 137


def test_run_gives_output_and_failures(engine):
    options = {"environment": {"A": "1"}, "user": "nobody", "working_dir": "/new", "hostname": "h"}
    script = "echo $A $(id -un) $PWD $(hostname); echo logged > /proc/1/fd/1"
    assert engine.containers.run("debian", ["sh", "-c", script], **options).split() == (
        b"1 nobody /new h logged".split()
    )
    with pytest.raises(ContainerError) as raised:
        engine.containers.run("debian", "sh -c 'echo why >&2; exit 3'")
    assert (raised.value.exit_status, raised.value.stderr) == (3, b"why\n")
    with pytest.raises(ImageNotFound):
        engine.containers.create("absent", "true")
    status, message = refusal(engine.containers.run, "debian", "absent")
    assert status == 400 and "no such file or directory" in message


@pytest.mark.alone  # The client has only one second in which to ask for the logs.
def test_an_exit_code_and_logs_outlast_a_quick_removal(engine, client):
    container = engine.containers.run("debian", "sh -c 'exit 5'", detach=True, auto_remove=True)
    wait_until(lambda: not client.list())
    assert container.wait()["StatusCode"] == 5
    for _ in range(2):  # The second finds the name free.
        assert engine.containers.run("debian", "echo hi", auto_remove=True, name="same") == b"hi\n"


def test_options_and_labels_become_the_sandboxs_settings(engine, client):
    labels = {"dsec.job": "j", "dsec.network_rules": '{"example.test": true}', "own": "x" * 2000}
    limits = {"mem_limit": "100m", "nano_cpus": 5 * 10**8, "pids_limit": 50, "shm_size": "8m"}
    others = {"tmpfs": {"/t": "size=1m"}, "extra_hosts": {"h.test": "127.0.0.9"}}
    container = engine.containers.run(
        "debian", "sleep 99", detach=True, labels=labels, **limits, **others
    )
    info = client.inspect(container.id)
    assert (info.job, info.network_rules) == ("j", {"example.test": True})
    assert (info.memory_limit_mb, info.cpu_cores_limit, info.pids_limit) == (100, 0.5, 50)
    assert info.ttl_running_stop > 10**8 and container.labels == labels
    script = "stat -fc %T /t; getent hosts h.test"
    assert container.exec_run(["sh", "-c", script]).output.split()[:2] == [b"tmpfs", b"127.0.0.9"]
    closed = engine.containers.create("debian", "true", network_mode="none")
    assert client.inspect(closed.id).network_rules == {}
    assert engine.containers.list(all=True, filters={"label": "dsec.job=j"}) == [container]
    assert engine.containers.list(all=True, filters={"name": f"^/{closed.name}$"}) == [closed]
    assert container.stats(stream=False, one_shot=True)["memory_stats"]["limit"] == 100 << 20


@pytest.mark.alone  # A delay of one second between two requests ends the container.
def test_an_idle_limit_spares_a_container_that_is_waited_for(engine, client):
    labels = {"dsec.idle_limit": "1"}
    container = engine.containers.run("debian", "sleep 2", detach=True, labels=labels)
    assert container.wait()["StatusCode"] == 0
    wait_until(lambda: not client.list())


def test_sys_admin_is_accepted_and_not_granted(engine):
    host_config = engine.api.create_host_config(cap_add=["SYS_ADMIN"])
    made = engine.api.create_container("debian", "unshare -m true", host_config=host_config)
    assert made["Warnings"] == ["DSec does not grant the capability SYS_ADMIN."]
    engine.api.start(made)
    assert engine.api.wait(made)["StatusCode"] == 1


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"privileged": True}, 501, "Privileged"),
        ({"network_mode": "host"}, 501, 'NetworkMode = "host"'),
        ({"pid_mode": "host"}, 501, "PidMode"),
        ({"ipc_mode": "host"}, 501, "IpcMode"),
        ({"devices": ["/dev/null:/dev/x"]}, 501, "Devices"),
        ({"cap_add": ["NET_ADMIN"]}, 501, "NET_ADMIN"),
        ({"cap_drop": ["ALL"]}, 501, "CapDrop"),
        ({"read_only": True}, 501, "ReadonlyRootfs"),
        ({"restart_policy": {"Name": "always"}}, 501, "RestartPolicy"),
        ({"volumes": ["named:/x"]}, 501, "named volumes"),
        ({"ports": {"53/udp": None}}, 501, "TCP"),
        ({"ports": {80: ("192.0.2.1", 80)}}, 501, "only on loopback"),
        ({"labels": {"dsec.jobs": "x"}}, 400, "no label 'dsec.jobs'"),
        ({"labels": {"dsec.network_rules": "{"}}, 400, "malformed"),
        ({"name": "../x"}, 400, "name must match"),
        ({"user": "absent"}, 400, "no user"),
        ({"platform": "linux/s390x"}, 501, "platform"),
    ],
)
def test_what_is_refused_leaves_nothing(engine, client, options, status, cause):
    found, message = refusal(engine.containers.create, "debian", "true", **options)
    assert found == status and cause in message
    assert client.list() == []


def test_a_route_that_is_not_served_is_named(engine):
    assert refusal(engine.networks.list) == (501, "DSec does not serve GET /networks")


@pytest.mark.parametrize("body", [b"[", b"[]", b'{"Image": "debian", "Cmd": 1}', b"{" * 100_000])
def test_a_malformed_body_is_refused(engine, body):
    url = engine.api._url("/containers/create")
    assert engine.api.post(url, data=body).status_code == 400


def test_logs_keep_their_order_and_can_be_selected(engine, client):
    # Two pipes have no order while both have unread bytes, so each line waits for the one before.
    script = """
        say() { echo $1 $2; until test -e /seen-$1-$2; do sleep .01; done; }
        for n in 1 2 3; do say out $n; say err $n >&2; done; printf z
    """
    container = engine.containers.run("debian", ["sh", "-c", script], detach=True)
    lines = [f"{name} {n}\n".encode() for n in (1, 2, 3) for name in ("out", "err")]
    followed, sandbox = container.logs(stream=True), client.attach(container.id)
    for line in lines:
        assert next(followed) == line
        sandbox.write_file("/seen-{}-{}".format(*line.decode().split()), "")
    assert list(followed) == [b"z"]
    assert container.logs() == b"".join(lines) + b"z"
    assert container.logs(stdout=False, tail=2) == b"err 2\nerr 3\n"
    assert container.logs(since=time.time() + 10) == b""
    stamp, line = container.logs(timestamps=True).split(b"\n")[0].split(b" ", 1)
    assert line == b"out 1" and stamp.startswith(time.strftime("%Y-", time.gmtime()).encode())


@pytest.mark.slow
def test_logs_say_where_output_was_dropped(engine):
    script = "echo first; head -c 70M /dev/zero; echo; echo last"
    container = engine.containers.run("debian", ["sh", "-c", script], detach=True)
    container.wait()
    text = container.logs().replace(b"\0", b"")
    assert text == b"first\n\n[DSec dropped %d bytes here]\n\nlast\n" % ((6 << 20) + 12)


def test_looking_at_a_paused_container_leaves_it_paused(engine, client):
    script = "while echo tick; do sleep .02; done"
    container = engine.containers.run("debian", ["sh", "-c", script], detach=True)
    followed = container.logs(stream=True)
    next(followed)
    container.pause()
    assert container.logs(tail=1) == b"tick\n"
    assert [each.status for each in engine.containers.list()] == ["paused"]
    assert refusal(container.exec_run, "true")[0] == 409
    assert refusal(container.get_archive, "/etc")[0] == 501
    assert client.inspect(container.id).state == "paused"
    count = container.logs().count(b"\n")
    container.unpause()
    wait_until(lambda: container.logs().count(b"\n") > count)
    followed.close()


def test_a_published_port_leads_to_the_container_while_it_runs(engine):
    command = "python3 -m http.server 80"
    container = engine.containers.run("debian", command, detach=True, ports={80: None})
    container.reload()
    [place] = container.ports["80/tcp"]
    assert place["HostIp"] == "127.0.0.1"

    def hostname():
        try:
            with urllib.request.urlopen(
                f"http://127.0.0.1:{place['HostPort']}/etc/hostname"
            ) as page:
                return page.read().decode()
        except OSError:
            return None

    assert wait_until(hostname).startswith(container.id[:12])
    second = engine.containers.create("debian", command, ports={80: int(place["HostPort"])})
    assert "address already in use" in refusal(second.start)[1]
    container.stop()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(place["HostPort"])))
    second.start()
    assert wait_until(hostname).startswith(second.id[:12])


def test_a_containers_settings_are_in_no_listing_or_log(engine, client):
    secret = "sk-ant-api03-" + "a1B2" * 20
    container = engine.containers.run(
        "debian", "sleep 99", detach=True, environment={"KEY": secret}
    )
    assert f"KEY={secret}" in container.attrs["Config"]["Env"]
    assert secret not in json.dumps([client.list(), client.trajectory(container.id)], default=repr)
    with client.attach(container.id).fork(1)[0]:
        assert engine.containers.list(all=True) == [container]


def test_a_removal_takes_no_output_from_a_client_that_has_yet_to_read_it(engine):
    expected = b"".join(b"%01000d\n" % number for number in range(1, 5001))
    assert engine.containers.run("debian", "seq -f %01000g 5000", remove=True) == expected


def test_a_removal_ends_a_stream_that_waits_for_the_start(engine):
    container = engine.containers.create("debian", "true")
    stream = container.attach(stream=True)
    container.remove()
    assert list(stream) == []


def test_an_exit_that_nobody_has_seen_gets_no_code_after_the_removal(engine, client):
    container = engine.containers.run("debian", "sleep 0.1", detach=True)
    wait_until(lambda: client.stats(container.id).processes == 0)
    container.remove(force=True)
    with pytest.raises(NotFound):
        container.wait()
