"""The fixtures for the tests of logs, replay, snapshots and rollout workers."""

import secrets

import pytest

from libdsec import DSecContainerRunArgs


@pytest.fixture(scope="package")
def node(start_node):
    """Return a node that loads layers on demand, and whose replays wait only briefly."""
    with start_node(cache_dir=None, lazy_load=True, replay_patience_s=0.5) as node:
        yield node


@pytest.fixture
def name():
    """Return a unique name for a job or an image."""
    return f"test-{secrets.token_hex(4)}"


@pytest.fixture
def keyed(client, name):
    """Return a function that creates a sandbox with replay on, always with one job and key.

    So each call after the first stands for a restarted trainer, which replays the same sandbox.
    """
    yield lambda **args: client.run_container(
        DSecContainerRunArgs("debian", **{"job": name, "key": "k", "replay": True} | args)
    )
    client.stop_job(name)
