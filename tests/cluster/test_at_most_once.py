"""A request that changes something is done at most once, whatever is lost or restarted."""

import contextlib
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsec.cluster.claims import digest_of
from libdsec import DSecContainerRunArgs, NotFound, Unavailable
from libdsec.sync import DSecClient
from support import images
from support.clusters import HUB, Cluster
from support.nodes import wait_until
from support.relays import LossyRelay
from support.repeats import Request

pytestmark = pytest.mark.timeout(240)


def relay_to_coordinator(cluster, node, directory):
    listener = socket.create_server((HUB, 0))
    address = f"tls://{HUB}:{listener.getsockname()[1]}"
    return address, LossyRelay(listener, lambda: socket.create_connection((HUB, 7440)))


def relay_to_node(cluster, node, directory):
    """Relay to the node's own socket, as ssh does when it forwards that."""

    def connect():
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(node.socket))
        return connection

    listener = socket.create_server(str(directory / "relay"), family=socket.AF_UNIX)
    return f"unix://{directory}/relay", LossyRelay(listener, connect)


@pytest.mark.parametrize("relay_to", [relay_to_coordinator, relay_to_node])
def test_a_command_whose_reply_is_lost_does_not_run_again_after_a_restart(
    cluster, client, create, scratch, relay_to
):
    sandbox = create()
    node = cluster.node_of(sandbox)
    address, relay = relay_to(cluster, node, scratch())
    _, token, ca_file = cluster.variables.values()
    with (
        ThreadPoolExecutor() as pool,
        contextlib.closing(relay),
        DSecClient(address, token=token, ca_file=ca_file) as unlucky,
    ):
        handle = unlucky.attach(sandbox.id)
        relay.is_losing = True
        running = pool.submit(handle.run_shell, "echo ran >>/n")
        wait_until(lambda: any(step.result for step in client.trajectory(sandbox.id)))
        cluster.states(0)  # By its end, the relay's coordinator has acknowledged the reply.
        assert sandbox.read_file("/n") == b"ran\n"
        node.restart()
        cluster.await_nodes()
        relay.restore()
        with pytest.raises(Unavailable, match="not run again"):
            running.result()
    assert sandbox.read_file("/n") == b"ran\n"


@pytest.mark.parametrize("is_direct", [False, True])
def test_no_repeat_undoes_a_later_change_after_a_restart(cluster, client, create, is_direct):
    sandbox = create(job="first")
    node = cluster.node_of(sandbox)
    reader = sandbox.spawn(["cat"])
    session = sandbox.session()
    sandbox.write_file("/removed", "")
    refused = [
        Request("write_file", id=sandbox.id, path=b"/file", input=b"old"),
        Request("remove", id=sandbox.id, path=b"/removed"),
        Request("write", id=sandbox.id, target=reader.id, input=b"once"),
        Request("run_in_session", id=sandbox.id, session=session.id, script=b"echo >>/turns"),
    ]
    answered = [
        Request("spawn", id=sandbox.id, script=b"echo >>/spawns"),
        Request("pack_diff", id=sandbox.id, name=f"packed-once-{int(is_direct)}"),
        Request("fork", id=sandbox.id, count=1),
        Request("pause", id=sandbox.id),
        Request("stop_job", job="later"),
    ]

    def route():
        return node.client if is_direct else client

    for request in refused:
        request.send(route())
    replies = [request.send(route()) for request in answered]
    sandbox.write_file("/file", "new")
    sandbox.write_file("/removed", "back")
    later = node.run(job="later").id
    node.restart()
    cluster.await_nodes()

    assert answered[-1].send(route()) == replies[-1]  # As from a coordinator that had stalled.
    assert [request.repeat(route()) for request in answered] == replies
    assert (sandbox.info().state, client.inspect(later).state) == ("running", "running")
    assert len(client.list(job="first")) == 2
    for request in refused:
        with pytest.raises(Unavailable, match="not run again"):
            request.repeat(route())
    reader.close_stdin()
    with pytest.raises(Unavailable) as caught:  # It ran while those calls lost their results.
        reader.wait()
    assert caught.value.result.stdout == "once"
    assert sandbox.run_shell("cat /file /removed /turns /spawns").stdout == "newback\n\n"
    client.remove_image(replies[1]["name"])


@contextlib.contextmanager
def killed(cluster, nodes):
    """Kill the nodes' daemons for a block, which begins once both coordinators know it."""
    for node in nodes:
        node.stop(signal.SIGKILL)
    try:
        down = {node.id: "down" for node in nodes}
        wait_until(lambda: all(cluster.states(n).items() >= down.items() for n in (0, 1)))
        yield
    finally:
        for node in nodes:
            node.start()
        cluster.await_nodes()


def home_node_of(cluster, request):
    """Return the node that has the first copy of the request's claim."""
    ring = sorted(cluster.nodes, key=lambda node: node.id)
    digest = digest_of("default", request.id).hex()
    return next((node for node in ring if node.id > digest), ring[0])


@pytest.mark.slow
def test_no_second_sandbox_is_made_while_the_nodes_that_know_of_the_first_are_down(cluster, client):
    wait_until(lambda: all(len(each) == 3 for each in cluster.sole_holders()))
    request = Request("create", backend="container", args={"container_image": "debian", "job": "1"})
    while True:
        plain = client.attach(request.send(client))
        chosen = cluster.node_of(plain)
        if chosen is not home_node_of(cluster, request):
            break
        plain.stop()
        request.id = os.urandom(16)
    lost = [chosen, home_node_of(cluster, request)]
    [survivor] = {*cluster.nodes}.difference(lost)
    rack = {"rack": "abc"[cluster.nodes.index(chosen)]}
    keys = [
        DSecContainerRunArgs("debian", job="1", key=str(n), replay=True, node_labels=rack)
        for n in range(6)
    ]
    ids = {plain.id, *(client.run_container(args).id for args in keys)}

    def is_refused_for_good():
        with pytest.raises(Unavailable, match="cannot be reached"):
            request.repeat(client)
        return not request.may_be_sent_again

    with killed(cluster, lost):
        wait_until(is_refused_for_good)
        for args in keys:
            with pytest.raises(Unavailable, match=f"{chosen.id}. cannot be reached"):
                client.run_container(args)
        assert survivor.client.list(job="1") == []
        late = DSecContainerRunArgs("debian", job="1", key="late", replay=True)
        late_id = client.run_container(late).id
        ids.add(late_id)
        assert {survivor.id} in cluster.sole_holders()
    assert request.repeat(client) == plain.id

    # The claim that only the survivor had is copied, so that other keys do not depend on that node.
    wait_until(lambda: {survivor.id} not in cluster.sole_holders())
    with killed(cluster, [survivor]), cluster.client(reconnect_timeout=0) as impatient:
        with pytest.raises(Unavailable, match=f"{survivor.id}. cannot be reached"):
            impatient.run_container(late)
        ids.add(client.run_container(DSecContainerRunArgs("debian", job="1", key="new")).id)
    assert client.run_container(late).id == late_id
    assert {each.id for each in client.list(job="1")} == ids


@pytest.mark.slow
def test_a_key_whose_only_node_is_down_is_not_used_again(scratch, storage, importer):
    args = DSecContainerRunArgs("debian", key="once", replay=True)
    with contextlib.ExitStack() as stack:
        cluster = Cluster(scratch(), stack, [storage] * 2)
        stack.enter_context(cluster.entered())
        client = stack.enter_context(cluster.client(reconnect_timeout=0))
        first, second = cluster.nodes
        second.stop()
        wait_until(lambda: all(cluster.states(n)[second.id] == "down" for n in (0, 1)))
        made = client.run_container(args)
        first.stop(signal.SIGKILL)
        second.start()
        wait_until(lambda: all(cluster.states(n)[second.id] == "up" for n in (0, 1)))
        with pytest.raises(Unavailable, match="may have been done already"):
            client.run_container(args)
        client.forget_node(first.id)
        assert client.run_container(args).id != made.id


@pytest.mark.thorough
def test_a_large_cluster_takes_new_keys_until_eight_nodes_are_down(scratch, storage, importer):
    with contextlib.ExitStack() as stack:
        cluster = Cluster(scratch(), stack, [storage] * 9, coordinators=1)
        stack.enter_context(cluster.entered())
        client = stack.enter_context(cluster.client())

        def stop(nodes):
            for node in nodes:
                node.stop()
            wait_until(lambda: {cluster.states()[node.id] for node in nodes} == {"down"})

        client.run_container(DSecContainerRunArgs("debian", key="with all nodes"))
        assert cluster.sole_holders() == []
        stop(cluster.nodes[:7])
        client.run_container(DSecContainerRunArgs("debian", key="with two"))
        stop(cluster.nodes[7:8])
        with pytest.raises(Unavailable, match="the 8 nodes that would know"):
            client.run_container(DSecContainerRunArgs("debian", key="with one"))
        client.run_container(DSecContainerRunArgs("debian"))


def test_a_repeated_change_of_a_project_a_token_or_a_node_is_not_made_again(cluster, client):
    def quota():
        return {each.name: each.quotas for each in client.list_projects()}.get("again")

    def caught_up(own):
        """Make a write, which returns once the client's coordinator has all earlier changes."""
        own.issue_token("default")
        return own

    with cluster.client(through=1) as other:
        create = Request("create_project", name="again")
        create.send(client)
        update = Request("update_project", name="again", quotas={"sandboxes": 1})
        update.send(client)
        client.update_project("again", quotas={"sandboxes": 2})
        update.repeat(caught_up(other))
        assert quota() == {"sandboxes": 2}

        issue = Request("issue_token", project="again")
        issue.send(client)
        other.revoke_token(issue.repeat(caught_up(other))["id"])
        with pytest.raises(Unavailable, match="has since"):
            issue.repeat(other)

        node = cluster.nodes[0].id
        reserve = Request("reserve_node", node=node, project="again")
        reserve.send(client)
        client.reserve_node(node, None)
        reserve.repeat(caught_up(other))
        assert not any(each.reserved_for for each in client.list_nodes())

        drain = Request("drain_node", node=node, enabled=True)
        drain.send(client)
        client.drain_node(node, False)
        drain.repeat(caught_up(other))
        assert cluster.states(1)[node] == "up"

        remove = Request("remove_project", name="again")
        remove.send(other)
        with pytest.raises(Unavailable, match="has since"):
            create.repeat(other)
        token = client.issue_token(caught_up(client).create_project("again").name)
        remove.repeat(caught_up(other))
        assert quota() == {} and token.id in {each.id for each in client.list_tokens()}
    client.remove_project("again")


def test_a_repeated_removal_of_an_image_is_not_done_by_another_node(cluster, client, tmp_path):
    path = tmp_path / "root.tar"
    path.write_bytes(images.tar(images.file("note", b"x")))
    client.import_image(path, "replaced")
    client.list_nodes()  # Until the nodes report, one that was draining a moment ago is left out.
    remove = Request("remove_image", name="replaced")
    remove.send(client)
    client.import_image(path, "replaced")
    first = max(cluster.nodes, key=lambda x: int(x.id, 16) ^ int.from_bytes(remove.id[:6]))
    with killed(cluster, [first]), pytest.raises(Unavailable, match="cannot be reached"):
        remove.repeat(client)
    remove.repeat(client)
    client.inspect_image("replaced")
    client.remove_image("replaced")
    with pytest.raises(NotFound):
        client.inspect_image("replaced")
