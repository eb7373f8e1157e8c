import contextlib

import pytest


@pytest.fixture(autouse=True)
def has_kernel(guest_kernel):
    pass


@pytest.fixture
def create(node):
    with contextlib.ExitStack() as stack:
        yield lambda *image, **args: stack.enter_context(node.microvm(*image, **args))
