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
def storage_with_languages(scratch):
    """Return the settings of a store whose image "debian" has compilers, Node.js and NumPy."""
    storage = {"store": scratch() / "store", "cache_dir": scratch() / "cache"}
    with contextlib.closing(Node(scratch(), **storage)) as node:
        node.client.import_image(starter.tarball("languages"), "debian")
    return storage


@pytest.fixture(scope="package")
def languages(start_node, storage_with_languages):
    """Return a client of a node on that store."""
    with start_node(**storage_with_languages) as node:
        yield node.client


@pytest.fixture
def call(client):
    """Return a function that runs code as a function call, and returns its result."""
    return lambda code, *args, **more: client.run_fncall(
        DSecFnCallArgs("debian", code, *args, **more)
    )
