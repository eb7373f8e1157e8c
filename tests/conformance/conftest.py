"""The suite that every backend must pass. It uses only the SDK.

Emulated VMs are slow, so without --thorough they run only the tests marked `representative`.
"""

import contextlib

import pytest

from libdsec import args

BACKENDS = {
    "container": ("debian", None, {"shared_kernel", "layers"}),
    "microvm": ("debian", "guest_kernel", {"layers"}),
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
        metafunc.parametrize("backend", able, indirect=True)


@pytest.fixture
def backend(request):
    if needed := BACKENDS[request.param][1]:
        request.getfixturevalue(needed)
    return request.param


@pytest.fixture
def backend_args(backend):
    return lambda image=BACKENDS[backend][0], **given: args.BACKENDS[backend](image, **given)


@pytest.fixture
def create(client, backend, backend_args):
    run = getattr(client, f"run_{backend}")
    with contextlib.ExitStack() as stack:
        yield lambda *image, **given: stack.enter_context(run(backend_args(*image, **given)))


@pytest.fixture
def session(sandbox):
    return sandbox.session()


@pytest.fixture
def count(sandbox):
    """How many processes have exactly this command line."""
    return lambda line: int(sandbox.exec(["pgrep", "-cxf", line]).stdout)
