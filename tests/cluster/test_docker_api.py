"""Docker's API in front of a cluster, with one project's token."""

import contextlib
import gc

import pytest
from docker.errors import APIError

from support.docker_api import DockerApi, docker_client

pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


def test_containers_spread_over_the_nodes_within_the_projects_rights(cluster, client, scratch):
    client.create_project("dockers", permissions=["run"])
    variables = cluster.variables | {"DSEC_TOKEN": client.issue_token("dockers").secret}
    work = scratch()
    api = DockerApi(scratch(), variables["DSEC_ADDRESS"], env=variables)
    with contextlib.closing(api), docker_client(api.socket) as engine:
        closed = {"network_mode": "none", "detach": True}
        for number in range(9):
            engine.containers.run("debian", "sleep 99", name=f"c{number}", **closed)
        with cluster.client(variables["DSEC_TOKEN"]) as own:
            infos = own.list()
        assert client.list() == []
        assert len({each.node for each in infos}) > 1 and len(engine.containers.list()) == 9
        assert engine.containers.get("c3").exec_run("echo hi") == (0, b"hi\n")
        with pytest.raises(APIError, match="409"):
            engine.containers.create("debian", "true", name="c3", network_mode="none")
        with pytest.raises(APIError, match="403"):
            engine.containers.create("debian", "true")
        job = engine.containers.run("debian", "touch /w/out", volumes=[f"{work}:/w"], **closed)
        assert job.wait()["StatusCode"] == 0 and (work / "out").exists()
        job = engine.containers.run("debian", "rm /w/out", volumes=[f"{work}:/w"], **closed)
        with pytest.raises(APIError, match="500.*needs the permission 'images'"):
            job.wait()
        assert (work / "out").exists()
    gc.collect()
    client.remove_project("dockers")
