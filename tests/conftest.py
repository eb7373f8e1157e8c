"""The options and fixtures that all tests share.

The tests start real daemons and sandboxes, so they need root. The whole session is one bounded run
(see `tools/harness/bounded_run.py`), and its daemons share one store of images.
"""

import contextlib
import os
import secrets
import subprocess
import tempfile
from pathlib import Path

import hypothesis
import pytest

from dsec.dsecd._native import enter_private_mount_namespace
from dsec.tools.harness.bounded_run import BoundedRun, bounded_run
from dsec.tools.images.guests import import_disk, store_kernel
from libdsec import DSecContainerRunArgs, Unsupported
from support import guests, images, starter
from support.nodes import BIN, COMMON_SETTINGS, SLOWNESS, Node, write_config

RUN = pytest.StashKey[BoundedRun]()


def pytest_addoption(parser):
    parser.addoption(
        "--sanitized", help="the directory of a build with ASan, for the daemons to use"
    )
    parser.addoption(
        "--store", type=Path, help="a store with the starter image; `cache` lies beside it"
    )
    parser.addoption(
        "--frameworks", default="", help="those, with commas, that have an environment"
    )
    parser.addoption("--shards", type=int, help="how many shards each daemon is to have")
    parser.addoption("--soak", type=float, default=0, help="run the soak, for that many minutes")
    parser.addoption("--thorough", action="store_true", help="run the long forms, with a new seed")
    vitals = Path(__file__).parents[1] / "build/vitals.log"
    parser.addoption("--vitals", type=Path, default=vitals, help="the log of the host's vitals")


@pytest.hookimpl(tryfirst=True)  # before Hypothesis's plugin reads its option
def pytest_configure(config):
    """Apply the options. Hypothesis gets a new seed only in CI and with --thorough."""
    option = config.option
    if option.shards:
        COMMON_SETTINGS["shards"] = option.shards
    if option.hypothesis_seed is None and (option.thorough or os.environ.get("CI")):
        option.hypothesis_seed = secrets.randbits(32)
    is_fixed = option.hypothesis_seed is None
    hypothesis.settings.register_profile("dsec", deadline=None, database=None, derandomize=is_fixed)
    hypothesis.settings.load_profile("dsec")


def pytest_runtest_logreport(report):
    """In the lab and in CI, show a failure at once, since such a run is long and may be cut off."""
    if report.failed and (SLOWNESS > 1 or os.environ.get("CI")):
        print(f"\n{report.nodeid} has failed:\n{report.longreprtext}", flush=True)


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    seed = config.option.hypothesis_seed
    if exitstatus == pytest.ExitCode.TESTS_FAILED and seed is not None:
        terminalreporter.line(f"To repeat Hypothesis's examples, add --hypothesis-seed={seed}")


def pytest_collection_modifyitems(config, items):
    """Deselect the tests that need --thorough, --soak or a framework that this run lacks."""

    def is_wanted(test):
        needed = {mark.args[0] for mark in test.iter_markers("framework")}
        options = [each for each in ("thorough", "soak") if test.get_closest_marker(each)]
        if test.get_closest_marker("thorough_on_vms") and "vm" in test.callspec.params["backend"]:
            options.append("thorough")
        return all(map(config.getoption, options)) and needed <= {
            *config.getoption("frameworks").split(",")
        }

    config.hook.pytest_deselected(items=[each for each in items if not is_wanted(each)])
    items[:] = filter(is_wanted, items)


def pytest_sessionstart(session):
    """Check for root, clean the environment, and enter the bounded run."""
    if os.geteuid() != 0:
        pytest.exit("the tests start real sandboxes, and need root: run `sudo tools/dev test`", 2)
    for name in ("DSEC_ADDRESS", "DSEC_CONFIG"):
        os.environ.pop(name, None)
    # A proxy may be needed to fetch packages, but what is meant for loopback must stay here.
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = ",".join(filter(None, [direct, "127.0.0.1", "localhost"]))
    config = session.config
    config.add_cleanup((stack := contextlib.ExitStack()).close)
    try:
        config.stash[RUN] = stack.enter_context(bounded_run(config.option.vitals, "collecting"))
    except Unsupported as error:
        pytest.exit(str(error), 2)
    enter_private_mount_namespace()  # so that the tests' own mounts end with the run too


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Tell the bounded run which test is running."""
    item.config.stash[RUN].set_case(item.nodeid)
    return (yield)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session")
def scratch(pytestconfig):
    """Return a function that makes a new directory, which other users can pass through.

    The directories are on a real disk, since /tmp may be a tmpfs.
    """
    top = pytestconfig.stash[RUN].make_directory(Path("/var/tmp"), "dsec-tests-")
    top.chmod(0o755)

    def make():
        directory = Path(tempfile.mkdtemp(dir=top))
        directory.chmod(0o755)
        return directory

    return make


@pytest.fixture(scope="session")
def starter_tarball():
    return starter.tarball()


@pytest.fixture(scope="session")
def store(request, scratch):
    """Return the path of the store that all daemons share."""
    return (request.config.getoption("store") or scratch() / "store").absolute()


@pytest.fixture(scope="session")
def storage(store):
    """Return the storage settings with which a daemon starts soonest.

    They name the shared store and a shared cache, and turn the layer server off.
    """
    return {"store": store, "cache_dir": store.with_name("cache"), "lazy_load": False}


@pytest.fixture(scope="session")
def importer(request, scratch, storage, starter_tarball):
    """Return a client that puts images in the shared store, which already has "debian".

    Its daemon is never a sanitised build.
    """
    with contextlib.closing(Node(scratch(), **storage)) as node:
        if not node.client.list_images():
            node.client.import_image(starter_tarball, "debian")
        node.client.fetch_image("debian")
        yield node.client


def _is_stored(client, name):
    return any(name in each.name for each in client.list_layers())


@pytest.fixture(scope="session")
def guest_kernel(importer):
    """Make sure that the shared store has the kernel that microVMs boot."""
    if not _is_stored(importer, "dsec-kernel"):
        store_kernel(importer, guests.kernel_directory(), "dsec-kernel")


@pytest.fixture(scope="session")
def system_disk(importer, scratch):
    """Make sure that the shared store has "system", the disk that full VMs boot."""
    if not _is_stored(importer, "system"):
        guests.write_disk(disk := scratch() / "disk.raw")
        import_disk(importer, disk, "system")
        disk.unlink()


@pytest.fixture(scope="session")
def start_node(request, scratch, storage, importer):
    """Return a function that starts a daemon with the given settings, for a `with` block."""
    env = {}
    if site := request.config.getoption("sanitized"):
        runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
        env = {"PYTHONPATH": os.path.abspath(site), "LD_PRELOAD": runtime}
        env["ASAN_OPTIONS"] = "detect_leaks=0"  # Python itself leaks at exit

    def start(**settings):
        node = Node(scratch(), env=env, **storage | settings)
        assert not site or env["PYTHONPATH"] in Path(f"/proc/{node.pid}/maps").read_text()
        return contextlib.closing(node)

    return start


@pytest.fixture(scope="session")
def node(start_node):
    """Return the session's shared node, which loads its layers on demand."""
    with start_node(cache_dir=None, lazy_load=True) as node:
        yield node


@pytest.fixture(scope="session")
def two_cpu_node(start_node):
    """Return a node that may use only two CPUs.

    Work on it takes about as long, and does as little harm, on a host of any size.
    """
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    with start_node(command=("taskset", "-c", cpus, BIN / "dsecd")) as node:
        yield node


@pytest.fixture
def new_node(start_node):
    """Return a function that starts a daemon for this test alone, and stops it afterwards."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(start_node(**settings))


@pytest.fixture
def client(node):
    return node.client


@pytest.fixture
def create(client):
    """Return a function that creates a container, which is stopped when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda image="debian", **args: stack.enter_context(
            client.run_container(DSecContainerRunArgs(image, **args))
        )


@pytest.fixture
def sandbox(create):
    return create()


@pytest.fixture(scope="session")
def hello_layer(scratch):
    """Return a tar archive that holds one static program, and nothing else."""
    source = '#include <stdio.h>\nint main(int n, char **v) { printf("hello %s", v[1]); return 7; }'
    return images.tar(images.file("hello", images.static_program(scratch(), source), mode=0o755))


@pytest.fixture
def embedded_config(scratch, storage, importer):
    """Return the path of a configuration file for an embedded daemon on the shared store."""
    directory = scratch()
    return write_config(directory, socket=directory / "unused.sock", **storage)


@pytest.fixture
def dsecctl(node):
    """Return a function that runs `dsecctl` against the shared node, and captures its output."""

    def run(*words, address=node.address, **options):
        options = {"capture_output": True, "text": True, "timeout": 100} | options
        return subprocess.run([BIN / "dsecctl", f"--address={address}", *words], **options)

    return run
