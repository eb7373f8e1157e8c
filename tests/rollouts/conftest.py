import secrets

import pytest

from libdsec import DSecContainerRunArgs


@pytest.fixture(scope="package")
def node(start_node):
    with start_node(cache_dir=None, lazy_load=True, replay_patience_s=0.5) as node:
        yield node


@pytest.fixture
def name():
    """For a job or an image."""
    return f"test-{secrets.token_hex(4)}"


@pytest.fixture
def keyed(client, name):
    """Each call is a further run of one script."""
    yield lambda **args: client.run_container(
        DSecContainerRunArgs("debian", **{"job": name, "key": "k", "replay": True} | args)
    )
    client.stop_job(name)
