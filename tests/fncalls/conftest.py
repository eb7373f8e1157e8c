import contextlib

import pytest

from libdsec import DSecFnCallArgs
from support import starter
from support.nodes import Node, free_address

SED = {"source": "main.sed", "run": ["sed", "-f", "main.sed"]}


@pytest.fixture(scope="package")
def node(start_node):
    settings = {"fncall_slots": 2, "languages": {"sed": SED}, "metrics_address": free_address()}
    with start_node(**settings) as node:
        yield node


@pytest.fixture(scope="package")
def languages(scratch, start_node):
    """A client whose store has an image with compilers, Node.js and NumPy."""
    storage = {"store": scratch() / "store", "cache_dir": scratch() / "cache"}
    with contextlib.closing(Node(scratch(), **storage)) as node:
        node.client.import_image(starter.tarball("languages"), "debian")
    with start_node(**storage) as node:
        yield node.client


@pytest.fixture
def call(client):
    return lambda code, *args, **more: client.run_fncall(
        DSecFnCallArgs("debian", code, *args, **more)
    )
