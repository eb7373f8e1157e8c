"""The chart's pods, from the Containerfile's image, under runc. See `support/kubelet.py`.

They need pure cgroup v2. On another host, `docs/kubernetes.md` says how to run them in the lab.
"""

import dataclasses
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsec.isolation.cgroup_host import find_own_cgroups
from libdsec import DSecContainerRunArgs, DSecFnCallArgs, NoCapacity, SandboxLost
from support import pod_cluster
from support.kubelet import HOST_IP
from support.nodes import SLOWNESS, wait_until

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.timeout(200 * SLOWNESS),
    pytest.mark.skipif(find_own_cgroups().version != 2, reason="it needs cgroup v2, as in the lab"),
]
ARGS = DSecContainerRunArgs("debian", memory_limit_mb=256, ttl_running_stop=3600)


@pytest.fixture
def cluster(request):
    cluster = pod_cluster.shared(request)
    with cluster.entered():
        yield cluster
    pod_cluster.print_logs(cluster.kubelet.directory)
    cluster.check_logs()


@pytest.fixture
def client(cluster):
    with cluster.client() as client:
        yield client


def assert_reaches_the_host(sandbox):
    with socket.create_server((HOST_IP, 0)) as server:
        port = server.getsockname()[1]
        assert sandbox.exec(["bash", "-c", f"echo hello >/dev/tcp/{HOST_IP}/{port}"]).exit_code == 0
        with server.accept()[0] as connection:
            assert connection.recv(100) == b"hello\n"


def test_the_probes_pass(cluster):
    for pod in (cluster.etcd, cluster.coordinator, cluster.daemon_pod):
        done = pod.probe("readiness")
        assert done.returncode == 0, done.stderr


def test_a_pod_that_cannot_enrol_with_a_new_secret_serves_on_and_fails_its_probes(cluster):
    files = cluster.kubelet.secrets["dsec-join-secret"]
    good = json.loads(files["join-secret"])
    unreachable = good | {"name": "secret-1", "coordinators": ["127.0.0.1:1"]}
    for secret, complaint in ((unreachable, "cannot enroll with the new secret"), (good, "")):
        files["join-secret"] = json.dumps(secret)
        cluster.daemon_pod.remove()
        cluster.start_daemon_pod()
        done = cluster.daemon_pod.probe("liveness")
        assert bool(done.returncode) == bool(complaint) and complaint in done.stderr


def test_sandboxes_are_in_their_own_pod_and_do_not_share_a_kill_for_memory(cluster, client):
    with client.run_container(ARGS) as sandbox:
        assert sandbox.exec(["true"]).exit_code == 0
        assert [*cluster.sandboxes_pod.cgroup.glob("dsec-*/*/aethers/*/cgroup.procs")]
    assert not [*cluster.daemon_pod.cgroup.glob("*/cgroup.procs")]
    setting = cluster.sandboxes_pod.cgroup / "memory.oom.group"
    assert setting.read_text() == "0\n"
    setting.write_text("1")  # So does the runtime, when the kubelet updates a container.
    wait_until(lambda: setting.read_text() == "0\n")


def test_sandboxes_live_through_a_replacement_of_the_daemons_pod(cluster, client):
    online = dataclasses.replace(ARGS, network_rules={HOST_IP: True})
    with ThreadPoolExecutor() as threads, client.run_container(online) as sandbox:
        session = sandbox.session()
        session.run_shell("answer=42")
        script = "touch /tmp/begun; until [ -e /tmp/go ]; do sleep 1; done; echo finished"
        in_flight = threads.submit(sandbox.run_shell, script, timeout=3000)
        wait_until(lambda: sandbox.exec(["test", "-e", "/tmp/begun"]).exit_code == 0)
        [before] = client.list_nodes()

        cluster.daemon_pod.delete()
        cluster.start_daemon_pod()

        assert [each.id for each in client.list_nodes()] == [before.id]
        sandbox.exec(["touch", "/tmp/go"])
        assert in_flight.result().stdout == "finished\n"
        assert session.run_shell("echo $answer").stdout == "42\n"
        # Nothing has read git yet, so the old pod's layer server has to fetch it.
        assert sandbox.exec(["git", "--version"]).stdout.startswith("git version")
        assert_reaches_the_host(sandbox)
        with client.run_container(online) as new:
            assert_reaches_the_host(new)
        call = DSecFnCallArgs("debian", "print(6 * 7)", timeout=300)
        assert client.run_fncall(call).stdout == "42\n"


def test_deleting_both_pods_drains_the_node_and_new_ones_bring_it_back(cluster, client):
    with ThreadPoolExecutor() as threads:
        with client.run_container(ARGS) as sandbox:
            pods = (cluster.sandboxes_pod, cluster.daemon_pod)
            deletions = [threads.submit(pod.delete) for pod in pods]
            cluster.await_states(["draining"])
            with pytest.raises(NoCapacity):
                client.run_container(ARGS, timeout=1)
            assert not cluster.daemon_pod.has_exited(timeout=3)
            assert sandbox.exec(["echo", "alive"]).stdout == "alive\n"
        for deletion in deletions:
            deletion.result()
    cluster.await_states([])

    cluster.start_sandboxes_pod()
    cluster.start_daemon_pod()
    with client.run_container(ARGS) as sandbox:
        assert sandbox.exec(["echo", "back"]).stdout == "back\n"


def test_the_daemon_is_restarted_once_the_sandboxes_pod_has_been_killed(cluster, client):
    sandbox = client.run_container(ARGS)
    workload = cluster.kubelet.objects["DaemonSet", "dsec-sandboxes"]
    workload["spec"]["template"]["spec"]["containers"][0]["args"] = ["--drain-timeout=1"]
    killed = cluster.sandboxes_pod
    killed.kill_main_process()
    cluster.start_sandboxes_pod()
    cluster.sandboxes_pod.await_ready()
    assert not killed.cgroup.exists()
    killed.remove()
    if not cluster.daemon_pod.has_exited():
        assert cluster.daemon_pod.probe("liveness").returncode != 0
    cluster.daemon_pod.delete()
    cluster.start_daemon_pod()
    with pytest.raises(SandboxLost):
        sandbox.exec(["true"])

    # This pod's drain has a short timeout, after which it stops the sandbox and the daemon.
    sandbox = client.run_container(ARGS)
    cluster.sandboxes_pod.delete()
    assert "stopping the sandboxes that are left" in cluster.sandboxes_pod.log.read_text()
    assert cluster.daemon_pod.has_exited()
    cluster.daemon_pod.remove()
    cluster.start_sandboxes_pod()
    cluster.start_daemon_pod()
    with pytest.raises(SandboxLost):
        sandbox.exec(["true"])
