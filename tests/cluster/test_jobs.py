"""A job's report over a whole cluster, within one project's rights."""

import json
import urllib.request

import pytest

from libdsec import DSecContainerRunArgs, NotFound
from support.browser import web_view


def test_a_report_covers_all_nodes_and_only_one_project(cluster, client, project_client):
    own = project_client("reporters", ["run"])
    args = DSecContainerRunArgs("debian", job="reported", keep_disk="failed")
    agents = own.create_many([args] * 9)
    assert len({each.info().node for each in agents}) > 1
    for number, agent in enumerate(agents):
        agent.write_file("/work", "")
        agent.record_reward(number % 3)
        agent.stop()
    report = own.job_report("reported")
    assert (report.sandboxes, report.mean_reward) == (9, 1)
    assert set(report.failed) == {each.id for each in agents[::3]}
    assert len(own.summaries(job="reported", categories=["outcome:passed"], limit=4)) == 4
    assert [each.path for each in agents[0].diff()] == ["/work"]
    with agents[0].fork(1)[0] as fork:
        assert fork.read_file("/work") == b""

    assert "reported" not in [each.job for each in client.list_jobs()]
    assert client.summaries(job="reported") == []
    for call in (lambda: client.job_report("reported"), lambda: client.summary(agents[0].id)):
        with pytest.raises(NotFound):
            call()


def test_the_web_view_has_each_nodes_load(cluster, client):
    with web_view(cluster.variables["DSEC_ADDRESS"], cluster.variables) as invitation:
        origin, _, token = invitation.partition("/?token=")

        def ask(name, secret):
            headers = {"Authorization": f"Bearer {secret}"}
            request = urllib.request.Request(f"{origin}/api/{name}", headers=headers)
            with urllib.request.urlopen(request) as response:
                return json.load(response)

        load = ask("overview", ask("key", token)["key"])["load"]
    assert load.keys() == {each.name for each in client.list_nodes()}
