import contextlib

import pytest

from libdsec import DSecContainerRunArgs
from support.clusters import Cluster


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
def client(cluster):
    with cluster.client() as client:
        yield client
        for each in client.list():
            client.attach(each.id).stop()


@pytest.fixture
def create(client):
    return lambda **args: client.run_container(DSecContainerRunArgs("debian", **args))


@pytest.fixture
def member(cluster, client, request):
    """Makes a project, and gives an open client of it."""
    with contextlib.ExitStack() as stack:

        def make(name, permissions=None, **quotas):
            client.create_project(name, permissions=permissions, quotas=quotas)
            own = stack.enter_context(cluster.client(client.issue_token(name).secret))
            stack.callback(lambda: [own.attach(each.id).stop() for each in own.list()])
            return own

        yield make
