"""The suite that every backend must pass. It uses only the SDK.

Emulated VMs are slow, so without --thorough they run only the tests marked `representative`.
"""

import contextlib

import pytest

from libdsec import args
from support.nodes import SLOWNESS

# With "image", its root is an image under an overlay, and not a whole system's own disk.
BACKENDS = {
    "container": ("debian", None, {"shared_kernel", "image"}),
    "microvm": ("debian", "guest_kernel", {"image"}),
    "vm": ("system", "system_disk", set()),
}


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        needed = {mark.args[0] for mark in metafunc.definition.iter_markers("capability")}
        able = [name for name, (_, _, capabilities) in BACKENDS.items() if needed <= capabilities]
        assert able, f"no backend has {needed}"
        option, is_chosen = metafunc.config.getoption, metafunc.definition.get_closest_marker
        if option("sanitized") or not (option("thorough") or is_chosen("representative")):
            able = ["container"]  # a sanitised aether needs libraries that a guest lacks
        patient = pytest.mark.timeout(900)
        cases = [pytest.param(name, marks=[patient] * (name != "container")) for name in able]
        metafunc.parametrize("backend", cases, indirect=True)


@pytest.fixture
def backend(request):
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


@pytest.fixture
def session(sandbox):
    return sandbox.session()


@pytest.fixture
def count(sandbox):
    """How many processes have exactly this command line."""
    return lambda line: int(sandbox.exec(["pgrep", "-cxf", line]).stdout)
