"""The fixtures for the tests of function calls."""

import contextlib

import pytest

from libdsec import DSecFnCallArgs
from support import starter
from support.nodes import Node, free_address

SED = {"source": "main.sed", "run": ["sed", "-f", "main.sed"]}


@pytest.fixture(scope="package")
def node(start_node):
    """Return a node that runs two calls at once, serves metrics, and knows sed as a language."""
    settings = {"fncall_slots": 2, "languages": {"sed": SED}, "metrics_address": free_address()}
    with start_node(**settings) as node:
        yield node


@pytest.fixture(scope="package")
def languages(scratch, start_node):
    """Return a client whose image "debian" has compilers, Node.js and NumPy."""
    storage = {"store": scratch() / "store", "cache_dir": scratch() / "cache"}
    with contextlib.closing(Node(scratch(), **storage)) as node:
        node.client.import_image(starter.tarball("languages"), "debian")
    with start_node(**storage) as node:
        yield node.client


@pytest.fixture
def call(client):
    """Return a function that runs code as a function call, and returns its result."""
    return lambda code, *args, **more: client.run_fncall(
        DSecFnCallArgs("debian", code, *args, **more)
    )
