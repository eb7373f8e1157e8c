"""The suite that every backend must pass. It uses only the SDK.

Every test runs in a container. Its markers say where else it runs, if the backend has each
`capability` that the test names:

- A `representative` test also runs on both kinds of VM, through a coordinator and through ssh.
- A `critical` test also runs on a microVM and through a coordinator. Those cases are `slow`.
- With --thorough, every test runs everywhere. On cgroup v2, those two kinds then also run in the
  Helm chart's pods.
"""

import contextlib
from pathlib import Path
from typing import NamedTuple

import pytest

from dsec.isolation.cgroup_host import find_own_cgroups
from dsec.tools.harness import local_cluster
from libdsec import args
from libdsec.sync import DSecClient
from support import pod_cluster
from support.nodes import SLOWNESS, settings_for_tests, wait_until
from support.sshd import Sshd

# Each backend has an image, a fixture that it needs, and its capabilities. The capability "image"
# means that the root is an image under an overlay, and not a whole system's own disk.
BACKENDS = {
    "container": ("debian", None, {"shared_kernel", "image"}),
    "microvm": ("debian", "guest_kernel", {"image"}),
    "vm": ("system", "system_disk", set()),
}
CLUSTER = "cluster"
"""This target runs containers too, but through a coordinator."""
SSH = "ssh"
"""This one runs them on the shared node, through a real sshd on loopback."""
POD = "pod"
"""This one runs them on a node that is the Containerfile's image, in privileged pods under runc."""


class Daemon(NamedTuple):
    """Where to find a node's daemon on this host."""

    state: Path
    socket: Path
    pid: int


def _runs_in_pods(test, config):
    is_marked = test.get_closest_marker("representative") or test.get_closest_marker("critical")
    return is_marked and config.getoption("thorough") and find_own_cgroups().version == 2


def _targets_of(test, config):
    """Return the backends, and the other targets, that this run gives a test."""
    if config.getoption("sanitized"):
        return ["container"]  # a sanitised aether needs libraries that a guest lacks
    if _runs_in_pods(test, config):
        return [*BACKENDS, CLUSTER, SSH, POD]
    if config.getoption("thorough") or test.get_closest_marker("representative"):
        return [*BACKENDS, CLUSTER, SSH]
    # The lab is itself emulated, so a microVM in it would be emulated twice over.
    if test.get_closest_marker("critical") and SLOWNESS == 1:
        return ["container", "microvm", CLUSTER]
    return ["container"]


def _marks_of(test, target):
    marks = []
    if target in ("microvm", "vm"):
        marks.append(pytest.mark.timeout(900))
    if target == "vm" or (target != "container" and not test.get_closest_marker("representative")):
        marks.append(pytest.mark.slow)
    return marks


def pytest_generate_tests(metafunc):
    """Run each test on those of its targets that have the capabilities that it needs."""
    if "backend" not in metafunc.fixturenames:
        return
    test = metafunc.definition
    needed = {mark.args[0] for mark in test.iter_markers("capability")}
    cases = []
    for target in _targets_of(test, metafunc.config):
        _, _, capabilities = BACKENDS.get(target, BACKENDS["container"])
        if needed <= capabilities:
            cases.append(pytest.param(target, marks=_marks_of(test, target)))
    assert cases, f"no backend has {needed}"
    metafunc.parametrize("backend", cases, indirect=True)


@pytest.fixture(scope="package")
def coordinated(scratch, store, importer):
    """Return a running cluster on this host, and check its logs for crashes afterwards."""
    with local_cluster.running(scratch(), 2, 2, settings_for_tests(store=store)) as cluster:
        yield cluster
    for log in cluster.state_dir.glob("*.log"):
        assert "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture(scope="package")
def sshd(scratch):
    with contextlib.closing(Sshd(scratch())) as sshd:
        yield sshd


@pytest.fixture
def client(request, monkeypatch):
    """Return a client that reaches the test's target."""
    target = request.node.callspec.params["backend"]
    if target == POD:
        cluster = pod_cluster.shared(request)
        with cluster.entered(), cluster.client() as client:
            yield client
        cluster.check_logs()
        return
    node = request.getfixturevalue("node")
    if target == CLUSTER:
        with local_cluster.client_of(request.getfixturevalue("coordinated").variables) as client:
            yield client
    elif target == SSH:
        monkeypatch.setenv("PATH", request.getfixturevalue("sshd").path)
        with DSecClient(f"ssh://node{node.socket}") as client:
            yield client
    else:
        yield node.client


@pytest.fixture
def daemon_of(request):
    """Return a function that finds the daemon which runs a sandbox."""

    def find(sandbox):
        if request.node.callspec.params["backend"] == POD:
            socket = pod_cluster.shared(request).socket
            with DSecClient(f"unix://{socket}") as direct:
                return Daemon(Path("/var/lib/dsec"), socket, direct.node_info().pid)
        node = request.getfixturevalue("node")
        node_id = sandbox.info().node
        if node_id == node.id:
            return Daemon(node.state, node.socket, node.pid)
        for socket in request.getfixturevalue("coordinated").state_dir.glob("node-*/socket"):
            with DSecClient(f"unix://{socket}") as direct:
                info = direct.node_info()
            if info.node_id == node_id:
                return Daemon(socket.parent, socket, info.pid)
        raise AssertionError(f"no node has the id {node_id}")

    return find


@pytest.fixture
def connect(client):
    """Return a function that makes another client of the same node or cluster."""
    return lambda: DSecClient(
        client.address, token=client._async._token, ca_file=client._async._ca_file
    )


@pytest.fixture
def backend(request):
    """Return the name of the backend under test, once the store has what it needs."""
    if request.param not in BACKENDS:
        return "container"
    if needed := BACKENDS[request.param][1]:
        request.getfixturevalue(needed)
    return request.param


@pytest.fixture
def slowness(backend):
    """Return the factor by which a test should stretch its time limits on this backend."""
    return SLOWNESS * (1 if backend == "container" else 10)


@pytest.fixture
def start(client, backend):
    """Return the client's method that creates a sandbox of this backend."""
    return getattr(client, f"run_{backend}")


@pytest.fixture
def backend_args(backend):
    """Return a function that makes run arguments for this backend, with its usual image."""
    return lambda image=BACKENDS[backend][0], **given: args.BACKENDS[backend](image, **given)


@pytest.fixture
def create(start, backend_args):
    """Return a function that creates a sandbox of this backend, which ends with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *image, **given: stack.enter_context(start(backend_args(*image, **given)))


@pytest.fixture(scope="package")
def booted_system(node, system_disk):
    """Return a full VM that has finished booting, for tests to fork."""
    with node.vm(ttl_running_stop=86400) as system:
        system.run_shell("udevadm settle")
        yield system


@pytest.fixture(scope="package")
def shared_microvm(node, guest_kernel):
    """Return the one microVM that the tests marked `shares_microvm` use."""
    with node.microvm(ttl_running_stop=86400) as microvm:
        yield microvm


@pytest.fixture
def sandbox(request, backend, create):
    """Return a sandbox with the default settings, by the cheapest way that the test allows.

    VMs are slow to start under emulation. So most tests get a fork of a whole system that is
    already running, and those marked `shares_microvm` use one microVM in turn.
    """
    is_marked = request.node.get_closest_marker
    if backend == "vm" and not is_marked("representative"):
        with request.getfixturevalue("booted_system").fork(1, processes=True)[0] as fork:
            yield fork
    elif backend == "microvm" and is_marked("shares_microvm"):
        microvm = request.getfixturevalue("shared_microvm")
        yield microvm
        microvm.run_shell("kill -9 -1; rm -rf /tmp/* /srv/*")
        wait_until(lambda: microvm.stats(disk=False).processes == 0)
    else:
        yield create()


@pytest.fixture
def session(sandbox):
    return sandbox.session()


@pytest.fixture
def count(sandbox):
    """Return a function that counts the sandbox's processes with exactly this command line."""
    return lambda line: int(sandbox.exec(["pgrep", "-cxf", line]).stdout)
