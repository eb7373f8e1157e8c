import contextlib
import os

import pytest

from dsec.tools.harness import servers
from support.nodes import Node, free_address
from support.stores import FaultyLink


@pytest.fixture(scope="session")
def s3_port(scratch):
    if not servers.find_weed() and not os.environ.get("CI"):
        pytest.skip("SeaweedFS's `weed` is not installed; tools/dev gets it with micromamba")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in servers.CREDENTIALS.items():
            patch.setenv(name, value)
        # No test may ask a cloud's metadata service, or use the host's own profiles.
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, os.devnull)
        with servers.seaweedfs(scratch()) as port:
            yield port


@pytest.fixture(scope="session")
def s3_publisher(scratch, s3_port, starter_tarball):
    """A client of a node whose link to the bucket is sound."""
    with contextlib.closing(Node(scratch(), store=servers.s3_url(s3_port, "shared"))) as node:
        node.client.import_image(starter_tarball, "debian")
        yield node.client


@pytest.fixture
def link():
    with FaultyLink() as link:
        yield link


@pytest.fixture
def lazy_node(new_node):
    """By default the starter image is in its cache, so only a test's own layers are fetched."""
    return lambda **settings: new_node(lazy_load=True, metrics_address=free_address(), **settings)


@pytest.fixture
def s3_node(link, lazy_node, s3_port, s3_publisher):
    """Start nodes that reach the bucket through `link`."""
    url = servers.s3_url(link.to(s3_port), "shared")
    yield lambda **settings: lazy_node(store=url, **settings)
    link.set(None)


@pytest.fixture
def own_store(scratch):
    return scratch() / "store"


@pytest.fixture
def store_node(new_node, own_store):
    """Start nodes on a store that begins empty, each with a cache of its own."""
    return lambda **settings: new_node(**{"store": own_store, "cache_dir": None} | settings)
