"""A node that serves Docker's API itself, and clients of it."""

import gc
import os
import shutil
import subprocess

import pytest

from support.docker_api import docker_client, docker_environment


def pytest_collection_modifyitems(items):
    """docker-py leaves the sockets of its streams to the garbage collector."""
    for each in items:
        if each.path.parent.name == "docker_api":
            each.add_marker(pytest.mark.filterwarnings("ignore::ResourceWarning"))
            ignored = "ignore::pytest.PytestUnraisableExceptionWarning"
            each.add_marker(pytest.mark.filterwarnings(ignored))


@pytest.fixture(autouse=True)
def _collect_streams():
    yield
    gc.collect()


@pytest.fixture(scope="package")
def node(start_node, scratch):
    socket = scratch() / "docker.sock"
    with start_node(docker_socket=socket) as node:
        node.docker_socket = socket
        yield node


@pytest.fixture
def engine(node):
    with docker_client(node.docker_socket) as client:
        yield client


@pytest.fixture
def running(engine):
    """Return a container that does nothing, as harnesses make them."""
    return engine.containers.run("debian", "tail -f /dev/null", detach=True)


@pytest.fixture
def docker_command(node, engine):
    """Return a function that runs the real `docker` command, and captures its output."""
    if not shutil.which("docker") and not os.environ.get("CI"):
        pytest.skip("Docker's client is not installed")

    def run(*words, **options):
        options = {"capture_output": True, "text": True, "timeout": 100} | options
        environment = docker_environment(node.docker_socket)
        return subprocess.run([shutil.which("docker"), *words], env=environment, **options)

    return run
