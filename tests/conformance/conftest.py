"""The suite that every backend must pass. It uses only the SDK.

Without --thorough, VMs and the cluster run only the tests marked `representative`.
"""

import contextlib

import pytest

from dsec.tools.harness import local_cluster
from libdsec import args
from libdsec.sync import DSecClient
from support.nodes import SLOWNESS, settings_for_tests

# With "image", its root is an image under an overlay, and not a whole system's own disk.
BACKENDS = {
    "container": ("debian", None, {"shared_kernel", "image"}),
    "microvm": ("debian", "guest_kernel", {"image"}),
    "vm": ("system", "system_disk", set()),
}
CLUSTER = "cluster"
"""Containers again, through a coordinator."""


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        needed = {mark.args[0] for mark in metafunc.definition.iter_markers("capability")}
        able = [name for name, (_, _, capabilities) in BACKENDS.items() if needed <= capabilities]
        assert able, f"no backend has {needed}"
        option, is_chosen = metafunc.config.getoption, metafunc.definition.get_closest_marker
        if option("sanitized") or not (option("thorough") or is_chosen("representative")):
            able = ["container"]  # a sanitised aether needs libraries that a guest lacks
        if not option("sanitized") and (option("thorough") or is_chosen("representative")):
            able.append(CLUSTER)
        patient = pytest.mark.timeout(900)
        marks = {"microvm": [patient], "vm": [patient, pytest.mark.slow]}
        cases = [pytest.param(name, marks=marks.get(name, ())) for name in able]
        metafunc.parametrize("backend", cases, indirect=True)


@pytest.fixture(scope="package")
def coordinated(scratch, store, importer):
    with local_cluster.running(scratch(), 2, 2, settings_for_tests(store=store)) as cluster:
        yield cluster
    for log in cluster.top.glob("*.log"):
        assert "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture
def client(node, request):
    if request.node.callspec.params["backend"] != CLUSTER:
        yield node.client
        return
    with local_cluster.client_of(request.getfixturevalue("coordinated").variables) as client:
        yield client


@pytest.fixture
def connect(client):
    """Makes another client of the same."""
    return lambda: DSecClient(
        client.address, token=client._async._token, ca_file=client._async._ca_file
    )


@pytest.fixture
def backend(request):
    if request.param == CLUSTER:
        return "container"
    if needed := BACKENDS[request.param][1]:
        request.getfixturevalue(needed)
    return request.param


@pytest.fixture
def slowness(backend):
    return SLOWNESS * (1 if backend == "container" else 10)


@pytest.fixture
def start(client, backend):
    return getattr(client, f"run_{backend}")


@pytest.fixture
def backend_args(backend):
    return lambda image=BACKENDS[backend][0], **given: args.BACKENDS[backend](image, **given)


@pytest.fixture
def create(start, backend_args):
    with contextlib.ExitStack() as stack:
        yield lambda *image, **given: stack.enter_context(start(backend_args(*image, **given)))


@pytest.fixture(scope="package")
def booted_system(node, system_disk):
    with node.vm(ttl_running_stop=86400) as system:
        system.run_shell("udevadm settle")
        yield system


@pytest.fixture
def sandbox(request, backend, create):
    """A whole system is slow to boot under emulation, so most tests get a fork of a running one."""
    if backend != "vm" or request.node.get_closest_marker("representative"):
        yield create()
        return
    with request.getfixturevalue("booted_system").fork(1, processes=True)[0] as fork:
        yield fork


@pytest.fixture
def session(sandbox):
    return sandbox.session()


@pytest.fixture
def count(sandbox):
    """How many processes have exactly this command line."""
    return lambda line: int(sandbox.exec(["pgrep", "-cxf", line]).stdout)
