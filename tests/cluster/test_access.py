"""Who may do what: tokens, projects, quotas, and the certificates between hosts."""

import base64
import contextlib
import os
import socket
import subprocess
import time

import pytest

from dsec.cluster import routing
from libdsec import (
    DSecContainerRunArgs,
    DSecFnCallArgs,
    DSecRolloutArgs,
    InvalidArgument,
    NotFound,
    QuotaExceeded,
    Unauthorized,
    sockets,
    tls,
    wire,
)
from libdsec._blocking_transport import run as run_blocking
from libdsec._endpoints import endpoint_of
from libdsec.protocol import replies
from libdsec.protocol.entry import Destination
from libdsec.protocol.operations import NODE_OPERATIONS, OPERATIONS
from support.nodes import wait_until
from support.trees import write_files

ARGS = DSecContainerRunArgs("debian")


def ask(client, operation, arguments):
    reply, output = run_blocking(client._async._requester.collect(OPERATIONS[operation], arguments))
    return replies.to_wire(reply), output


def exchange(connection, *frames):
    """Send the frames, and return those that come back, up to the first error or the end."""
    heard = []
    reader = wire.FrameReader()
    with connection.socket:
        connection.outbox.add(*frames)
        while connection.outbox.size:
            connection.outbox.send(connection.socket)
        while not any(kind == wire.ERROR for kind, _, _ in heard):
            try:
                if not (data := connection.receiver.receive(connection.socket)):
                    break
            except BlockingIOError:
                continue
            except OSError:
                break
            heard += reader.feed(data)
    return heard


def connect_raw(cluster, token):
    return endpoint_of(
        f"tls://{cluster.addresses[0]}", token, f"{cluster.authority}/ca.pem"
    ).connect()


def test_the_coordinator_has_a_handler_for_all_that_it_does_not_pass_on():
    own = (Destination.EVERY_NODE, Destination.COORDINATOR, Destination.NODE_ONLY)
    assert set(routing.HANDLERS) == {each for each in OPERATIONS.values() if each.route in own}


def test_no_request_is_served_with_no_token_or_a_revoked_one(cluster, client):
    token = client.issue_token("default", permissions=["delegate", "run", "admin"])
    with cluster.client(token.secret, through=0) as revoked:
        below = revoked.issue_token("default")
        client.revoke_token(token.id)
        wait_until(lambda: exchange(connect_raw(cluster, token.secret))[0][0] == wire.ERROR)
        with pytest.raises(Unauthorized, match="revoked"):
            revoked.node_info()
    requests = [
        wire.encode(wire.REQUEST, number, (operation, os.urandom(16), {}))
        for number, operation in enumerate([*OPERATIONS, "announce", "status"], 1)
    ]
    for secret in (None, "wrong", token.secret, below.secret):
        [(kind, number, body)] = exchange(connect_raw(cluster, secret), *requests)
        assert (kind, number, body["type"]) == (wire.ERROR, 0, "Unauthorized")


def test_an_idle_connection_is_cut_when_its_token_is_revoked(cluster, client):
    token = client.issue_token("default")
    connection = connect_raw(cluster, token.secret)
    connection.outbox.send(connection.socket)
    with cluster.client(token.secret, through=0) as same_worker, connection.socket:
        same_worker.node_info()
        client.revoke_token(token.id)
        connection.socket.settimeout(60)
        heard = b""
        while data := connection.socket.recv(4096):
            heard += connection.receiver._cipher.open(data)
    [(hello, _, _), (kind, number, error)] = wire.FrameReader().feed(heard)
    assert (hello, kind, number, error["type"]) == (wire.HELLO, wire.ERROR, 0, "Unauthorized")


def test_a_token_expires_and_its_calls_end_and_only_its_hash_is_stored(cluster, client):
    lasting = client.issue_token("default")
    stored = b"".join(base64.b64decode(each["value"]) for each in cluster.etcd_records()["kvs"])
    assert lasting.id.encode() in stored and lasting.secret.encode() not in stored

    sandbox = client.run_container(ARGS)  # A create can take longer than the brief token lasts.
    token = client.issue_token("default", ttl=6)
    with cluster.client(token.secret) as brief:
        handle = brief.attach(sandbox.id)
        with pytest.raises(Unauthorized, match="expired"):
            handle.exec(["sleep", "900"])
    assert time.time() >= token.expires_at
    wait_until(lambda: not client.stats(sandbox.id).processes)


def test_no_request_reaches_another_projects_things(cluster, client, project_client, tmp_path):
    ours = project_client("ours")
    theirs = project_client("theirs")
    (tmp_path / "secret").write_text("theirs")
    layer = theirs.build_layer(tmp_path, "private")
    args = DSecContainerRunArgs("debian", layers=["private"], job="j", key="k", group="g")
    sandbox = theirs.run_container(args)
    rollout = theirs.start_rollout(DSecRolloutArgs(ARGS, "sleep 900", job="j"))
    theirs.fetch_image("private")
    named = {"id": sandbox.id, "rollout": rollout.id, "job": "j", "request": bytes(16)}
    own = {"node": cluster.nodes[0].id, "project": "theirs", "token": theirs.list_tokens()[0].id}
    steps = len(theirs.trajectory(sandbox.id))
    for operation in OPERATIONS:
        fields = NODE_OPERATIONS[operation].arguments if operation in NODE_OPERATIONS else None
        if fields is None:
            values = own | {"name": "theirs", "enabled": True}
            given = {name: values[name] for name in OPERATIONS[operation].arguments & {*values}}
            if operation.startswith("list_") and operation != "list_nodes":
                assert b"theirs" not in ask(ours, operation, {})[1]
            else:
                with pytest.raises((Unauthorized, NotFound)):
                    ask(ours, operation, given)
        elif target := fields & {"id", "rollout"}:
            [field] = target
            for text in (named[field], named[field][:12]):
                with pytest.raises(NotFound, match="there is no (sandbox|rollout)"):
                    ask(ours, operation, {field: text})
        elif fields & {"job", "kind"}:
            reply, rows = ask(ours, operation, {k: v for k, v in named.items() if k in fields})
            assert not (reply["sandboxes"] if isinstance(reply, dict) else reply)
            assert sandbox.id.encode() not in rows and b"private" not in rows
            assert rollout.id.encode() not in rows
    for name in ("private", layer.digest):
        for call in (
            ours.inspect_image,
            ours.fetch_image,
            ours.forget_prefetch,
            ours.restore,
            lambda x: ask(ours, "read_image", {"name": x, "pattern": b"/"}),
            lambda x: ask(ours, "locate_in_image", {"name": x, "path": b"/"}),
            lambda x: ask(ours, "extend_image", {"name": "mine", "source": "", "base": x}),
            lambda x: ours.run_container(DSecContainerRunArgs("debian", layers=[x])),
            lambda x: ours.run_fncall(DSecFnCallArgs("debian", "", layers=[x])),
            lambda x: ours.start_rollout(
                DSecRolloutArgs(DSecContainerRunArgs("debian", layers=[x]), "")
            ),
        ):
            with pytest.raises(NotFound):
                call(name)
    for call in (lambda: ours.remove_image("private"), lambda: ours.remove_image("debian")):
        with pytest.raises(NotFound):
            call()
    for call in (ours.gc_images, ours.drain):
        with pytest.raises(Unauthorized):
            call()
    twin = ours.run_container(DSecContainerRunArgs("debian", job="j", key="k", group="g"))
    assert twin.pause().sandboxes == 1 and ours.node_info().sandboxes <= 1
    assert (sandbox.info().state, len(theirs.trajectory(sandbox.id))) == ("running", steps)
    assert sandbox.read_file("/secret") == b"theirs" and client.list() == []
    rollout.remove()


def test_a_build_goes_through_a_cluster_and_its_steps_are_its_projects_own(
    client, project_client, tmp_path
):
    text = "FROM debian AS a\nCOPY a /\nRUN cat /a /a > /b\nFROM debian\nCOPY --from=a /b /"
    image = client.build_image(write_files(tmp_path, {"Dockerfile": text, "a": "x"}))
    child = project_client("child")
    with child.run_container(DSecContainerRunArgs(image.name)) as sandbox:
        assert sandbox.read_file("/b") == b"xx"
    assert child.list_images("dsec-step:*") == []
    with pytest.raises(NotFound):
        child.inspect_image(client.list_images("dsec-step:*")[0].name)


def test_projects_share_no_warm_parent(cluster, client, project_client):
    """Calls that are forked from one warm process would show the same hash seed."""
    for node in cluster.nodes[1:]:
        client.reserve_node(node.id, client.create_project(f"own-{node.id}").name)
    try:
        call = DSecFnCallArgs("debian", "print(hash('a'))")
        pair = (project_client("p"), project_client("q"))
        seeds = [[each.run_fncall(call).stdout for _ in range(2)] for each in pair]
        assert seeds[0][0] == seeds[0][1] != seeds[1][0]
        made = pair[0].create_many([ARGS] * 6)
        assert {each.info().node for each in made} == {cluster.nodes[0].id}
    finally:
        for node in cluster.nodes[1:]:
            client.reserve_node(node.id, None)


def test_permissions_are_checked(project_client):
    limited = project_client("limited", ["run"])
    sandbox = limited.run_container(ARGS)
    for call in (
        lambda: limited.run_container(DSecContainerRunArgs("debian", network_rules={"*": True})),
        lambda: limited.run_container(DSecContainerRunArgs("debian", gpus=1)),
        lambda: sandbox.set_network_rules({"pypi": True}),
        lambda: sandbox.verify("true", paths=["/srv"], network_rules={"pypi": True}),
        lambda: sandbox.pack_diff("mine"),
        lambda: limited.run_fncall(DSecFnCallArgs("debian", "")),
        lambda: limited.issue_token("limited"),
    ):
        with pytest.raises(Unauthorized, match="lacks the permission"):
            call()


def test_logs_and_journals_are_read_only_with_the_permission_to_run(
    cluster, client, project_client
):
    owner = project_client("watched")
    rollout = owner.start_rollout(DSecRolloutArgs(ARGS, "echo private-$((6 * 7))"))
    assert b"private-42" in ask(owner, "wait_rollout", {"rollout": rollout.id})[1]
    sandbox = owner.run_container(ARGS)
    sandbox.run_shell("echo private")
    named = {"id": sandbox.id, "rollout": rollout.id}
    token = client.issue_token("watched", permissions=["fncall", "network", "gpu", "delegate"])
    served = set()
    with cluster.client(token.secret) as watcher:
        for operation, entry in NODE_OPERATIONS.items():
            if arguments := {field: named[field] for field in entry.arguments & named.keys()}:
                with contextlib.suppress(Unauthorized):
                    assert "private" not in repr(ask(watcher, operation, arguments))
                    served.add(operation)
    assert served == {"info", "stats", "rollout_info"}
    assert owner.trajectory(sandbox.id)[1].result.stdout == "private\n"
    rollout.remove()


def test_quotas_hold_for_creates_forks_and_subprojects(cluster, project_client):
    team = project_client("team", sandboxes=5, memory_mb=1000)
    small = DSecContainerRunArgs("debian", memory_limit_mb=100)
    with pytest.raises(QuotaExceeded, match="memory_mb"):
        team.run_container(ARGS)
    with pytest.raises(Unauthorized, match="at most"):
        team.create_project("team/more", quotas={"sandboxes": 6})
    team.create_project("team/agent")
    made = team.create_many([small] * 8)
    assert [isinstance(each, QuotaExceeded) for each in made] == [False] * 5 + [True] * 3
    with cluster.client(team.issue_token("team/agent").secret) as agent:
        agent.list_projects()  # This refreshes its worker, which may be another than the team's.
        with pytest.raises(QuotaExceeded, match="sandboxes"):
            agent.run_container(small)
        made[0].stop()
        agent.run_container(small).stop()
    with pytest.raises(QuotaExceeded):
        made[1].fork(2)
    assert len(made[1].fork(1)) == 1
    assert made[1].verify("true", paths=["/srv"]).exit_code == 0  # A grader is never refused.
    assert team.list_projects()[0].used["memory_mb"] == 500


def test_a_burst_whose_limits_the_node_chooses_keeps_to_the_quota(project_client):
    team = project_client("chosen", memory_mb=300)
    made = team.create_many([DSecContainerRunArgs("debian", memory_up_to_mb=100)] * 6)
    assert sum(isinstance(each, QuotaExceeded) for each in made) == 3


def test_quotas_of_cpus_and_of_creates(project_client):
    slow = project_client("slow", cpu_cores=1, creates_per_minute=3)
    with pytest.raises(InvalidArgument, match="cpu_cores_limit"):
        slow.run_container(ARGS)
    with pytest.raises(QuotaExceeded, match="cpu_cores"):
        slow.run_container(DSecContainerRunArgs("debian", cpu_cores_limit=2))
    for _ in range(3):
        slow.run_container(DSecContainerRunArgs("debian", cpu_cores_limit=1)).stop()
    with pytest.raises(QuotaExceeded, match="creates_per_minute"):
        slow.run_container(DSecContainerRunArgs("debian", cpu_cores_limit=1))


def test_a_node_serves_only_a_coordinators_certificate(cluster):
    def is_served(identity):
        try:
            settings = tls.context(cluster.authority / "ca.pem", identity)
            connected, cipher = tls.dial(("10.77.0.10", 7441), settings)
            with connected:
                connected.sendall(cipher.seal([wire.encode(wire.HELLO, 0, {"versions": [1]})]))
                return bool(cipher.open(connected.recv(4096)))
        except OSError:
            return False

    hosts = cluster.authority / "hosts"
    assert is_served(hosts / "10.77.0.1/coordinator.pem")
    others = (None, hosts / "10.77.0.11/node.pem", hosts / "10.77.0.1/etcd-client.pem")
    assert not any(map(is_served, others))
    with pytest.raises(Unauthorized, match="DSEC_CA_FILE"):
        endpoint_of(
            cluster.variables["DSEC_ADDRESS"], "", f"{cluster.authority}/etcd-ca.pem"
        ).connect()


def test_whatever_listens_beyond_loopback_speaks_only_tls(cluster):
    def listeners(pid):
        command = ["nsenter", f"--net=/proc/{pid}/ns/net", "ss", "-Hlntu"]
        lines = subprocess.check_output(command, text=True).splitlines()
        return [sockets.place_of(line.split()[4]) for line in lines]

    pids = [cluster.etcd.process.pid, *(node.pid for node in cluster.nodes)]
    exposed = [place for pid in pids for place in listeners(pid) if place[0] != "127.0.0.1"]
    assert sorted(port for _, port in exposed) == [2379, 2380, 7440, 7440, 7441, 7441, 7441]
    hello = wire.encode(wire.HELLO, 0, {"versions": [wire.VERSION]})
    for place in exposed:
        authority = "etcd-ca.pem" if place[1] in (2379, 2380) else "ca.pem"
        tls.dial(place, tls.context(cluster.authority / authority))[0].close()
        for plain in (b"GET /version HTTP/1.0\r\n\r\n", hello):
            with socket.create_connection(place, 30) as connected:
                connected.sendall(plain)
                with contextlib.suppress(ConnectionResetError):
                    assert connected.recv(1) in (b"", b"\x15")  # Nothing, or a TLS alert.


@pytest.mark.parametrize(
    "frame",
    [
        b"\0\0\0\3abc",
        wire.encode(wire.PREFACE, 1, ("default", None, False, None)),
        wire.encode(wire.REQUEST, 1, ("info", b"short", {})),
        wire.encode(wire.DATA, 1, [1, "text"]),
        b"\0\0\0\4\x93\x06\x01\xc1",
    ],
)
def test_a_bad_frame_ends_only_its_own_connection(cluster, sandbox, frame):
    heard = exchange(connect_raw(cluster, cluster.variables["DSEC_TOKEN"]), frame)
    assert "protocol error" in heard[-1][2]["message"]
    assert sandbox.run_shell("echo fine").stdout == "fine\n"
