"""Runs `dsecctl docker-api`, and Docker's own clients against a socket."""

import contextlib
import io
import os
import subprocess
import tarfile

import docker

from support.nodes import BIN


class DockerApi:
    """A `dsecctl docker-api` process in front of `address`, which a test can kill and start."""

    def __init__(self, directory, address, *options, env=None):
        self.socket = directory / "docker.sock"
        self._command = [BIN / "dsecctl", f"--address={address}", "docker-api"]
        self._command += [f"--socket={self.socket}", *options]
        self._env = os.environ | (env or {})
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.PIPE, env=self._env)
        with self.process.stdout:
            assert self.process.stdout.readline() == f"DOCKER_HOST=unix://{self.socket}\n".encode()

    def close(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def docker_client(socket):
    """Yield a client of docker-py, and afterwards remove all containers."""
    client = docker.DockerClient(f"unix://{socket}")
    with contextlib.closing(client):
        yield client
        for each in client.api.containers(all=True):
            with contextlib.suppress(docker.errors.NotFound):
                client.api.remove_container(each, force=True)


def docker_environment(socket):
    """Return the variables under which the `docker` command uses only that socket."""
    return {
        "PATH": os.environ["PATH"],
        "DOCKER_HOST": f"unix://{socket}",
        "DOCKER_CONFIG": str(socket.parent / "no-config"),
    }


def members_of(pieces):
    """Return the members of the archive that `get_archive` has given, each with its content."""
    with tarfile.open(fileobj=io.BytesIO(b"".join(pieces))) as archive:
        return {x.name: (x, archive.extractfile(x).read() if x.isreg() else None) for x in archive}
