"""The same rules hold for VMs, whose root owns its side of the link."""

import pytest

from dsec.tools.harness.private_network import HOST, OTHER, WEB
from support.probes import ECHO, events, reached
from support.trees import shell

pytestmark = pytest.mark.timeout(600)
RULES = {"open.web.test": True, f"{WEB}:{ECHO}": True}
PLACES = [(WEB, ECHO), (WEB, ECHO + 1), (OTHER, ECHO), (HOST, ECHO)]


@pytest.fixture(params=["microvm", pytest.param("vm", marks=pytest.mark.thorough)])
def start(request, node):
    request.getfixturevalue({"microvm": "guest_kernel", "vm": "system_disk"}[request.param])
    yield lambda **args: getattr(node, request.param)(job="vms", **args)
    node.client.stop_job("vms")


def test_rules_hold_and_change(start):
    sandbox = start()
    assert sandbox.run_shell(f"curl -fsS -m 20 {WEB}").exit_code
    sandbox.set_network_rules(RULES)
    assert reached(sandbox, *PLACES) == PLACES[:1]
    sandbox.pause()
    assert shell(sandbox, "curl -fsS open.web.test; ! curl -fsS shut.web.test") == "open"
    assert "shut.web.test" in events(sandbox, "denied_name")
    sandbox.set_network_rules({f"{OTHER}:{ECHO}": True})
    assert reached(sandbox, *PLACES) == PLACES[2:3]


@pytest.mark.thorough
def test_a_fork_has_an_address_of_its_own(node, guest_kernel):
    with node.microvm(network_rules=RULES) as parent, parent.fork(1, processes=True)[0] as fork:
        own = [shell(each, "hostname -I").split() for each in (parent, fork)]
        assert [each.info().address for each in (parent, fork)] == [each[0] for each in own]
        assert not {*own[0]} & {*own[1]}
        assert reached(fork, *PLACES) == reached(parent, *PLACES) == PLACES[:1]


def test_a_microvm_and_a_container_in_a_group(node, guest_kernel):
    server = "python3 -m http.server -d /etc 80"
    check = "curl -fsS localhost"
    with (
        node.microvm(group="mixed", aliases=["web"], command=server, healthcheck=check) as web,
        node.run(group="mixed") as caller,
    ):
        assert shell(caller, "curl -fsS web/hostname").strip() == web.info().hostname
