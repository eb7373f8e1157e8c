"""A cluster of two coordinators and three nodes, in the racks a, b and c, that tests share."""

import contextlib
import subprocess

import pytest

from dsec.isolation.network import namespaces
from libdsec import DSecContainerRunArgs
from support.clusters import Cluster


def _stop_all(client):
    for each in client.list():
        client.attach(each.id).stop()


@pytest.fixture(scope="package")
def shared_cluster(scratch, storage, importer):
    own = storage | {"max_sandboxes": 40}
    with contextlib.ExitStack() as stack:
        yield Cluster(scratch(), stack, [own | {"labels": {"rack": name}} for name in "abc"])


@pytest.fixture
def cluster(shared_cluster):
    with shared_cluster.entered():
        yield shared_cluster


@pytest.fixture
def own_loopback():
    """Run the test in a new network namespace, where no other test can take the ports it picks."""
    with namespaces.inside(None):
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        yield


@pytest.fixture
def client(cluster):
    with cluster.client() as client:
        yield client
        _stop_all(client)


@pytest.fixture
def create(client):
    return lambda **args: client.run_container(DSecContainerRunArgs("debian", **args))


@pytest.fixture
def project_client(cluster, client):
    """Return a function that makes a project, and returns an open client of it."""
    with contextlib.ExitStack() as stack:

        def make(name, permissions=None, **quotas):
            client.create_project(name, permissions=permissions, quotas=quotas)
            own = stack.enter_context(cluster.client(client.issue_token(name).secret))
            stack.callback(_stop_all, own)
            return own

        yield make
