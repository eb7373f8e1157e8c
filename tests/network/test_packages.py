"""The named services, with the real pip, npm and apt."""

import datetime
import json
import shutil
from pathlib import Path

import pip
import pytest

from dsec.tools.audit.findings import CHECKS
from libdsec import InvalidArgument, Task, Unavailable, Unsupported
from support.nodes import BIN
from support.packages import APT, NPM, PYPI, wheel_name
from support.probes import events, output
from support.trees import shell

APT_INSTALL = "apt-get update --error-on=any >&2 && apt-get install -y toy >&2 && cat /toy"


@pytest.fixture(scope="module")
def with_pip(node, scratch):
    root = scratch()
    shutil.copytree(Path(pip.__file__).parent, root / "usr/lib/python3/dist-packages/pip")
    (root / "usr/bin").mkdir()
    (root / "usr/bin/pip").write_text(
        '#!/bin/sh\nPIP_BREAK_SYSTEM_PACKAGES=1 exec python3 -m pip "$@"'
    )
    (root / "usr/bin/pip").chmod(0o755)
    return node.client.build_layer(root, "pip").name


@pytest.fixture(scope="module")
def with_npm(node):
    if not (BIN / "npm").exists():
        pytest.skip("npm is missing; tools/dev installs it with micromamba")
    prefix = (BIN / "npm").readlink().parents[1]
    return node.client.build_layer(prefix, "npm", at="/usr/local").name


def by_pip(sandbox, wanted):
    name = wanted.rpartition("/")[2].partition("=")[0].partition("-")[0]
    return output(sandbox, f"pip install {wanted} >&2 && python3 -c 'import {name}'")


def by_npm(sandbox, wanted):
    name = wanted.partition("@")[0]
    return output(sandbox, f"cd /srv; npm install {wanted} >&2 && node node_modules/{name}")


def status(sandbox, url):
    return shell(sandbox, f"curl -so /dev/null --path-as-is -w '%{{http_code}}' {url}")


def test_each_service_is_on_or_off_by_itself(online, with_pip, with_npm):
    sandbox = online({"pypi": True, "npm": False}, layers=[with_pip, with_npm])
    assert (by_pip(sandbox, "plain"), by_npm(sandbox, "plain")) == ("1.0.0\n", None)
    sandbox.set_network_rules({"pypi": False, "npm": True})
    assert (by_pip(sandbox, "answer"), by_npm(sandbox, "plain")) == (None, "1.0.0\n")


def test_apt_works_by_the_images_own_sources(create):
    sandbox = create()
    source = "deb [trusted=yes arch=all] http://origin.test/toys one main"
    shell(sandbox, f"rm -f /etc/apt/sources.list.d/*; echo '{source}' >/etc/apt/sources.list")
    sandbox.set_network_rules({"apt": False})
    assert output(sandbox, APT_INSTALL) is None
    sandbox.set_network_rules({"apt": True})
    assert output(sandbox, APT_INSTALL) == "installed"
    assert status(sandbox, f"{APT}/mirror/toys/pool/../../secret") == "400"


def test_installing_what_is_allowed_records_no_event(create, with_pip, with_npm):
    """apt asks for an SRV record only if /etc/services lists http."""
    sandbox = create(hostname="box.corp.test", layers=[with_pip, with_npm])
    source = "deb [trusted=yes arch=all] http://origin.test/toys one main"
    shell(sandbox, f"rm -f /etc/apt/sources.list.d/*; echo '{source}' >/etc/apt/sources.list")
    sandbox.write_file("/etc/services", "http 80/tcp\n")
    sandbox.set_network_rules({"apt": True, "pypi": True, "npm": True})
    assert output(sandbox, APT_INSTALL) == "installed"
    assert by_pip(sandbox, "plain") == by_npm(sandbox, "plain") == "1.0.0\n"
    assert sandbox.events() == []


def test_pip_is_not_offered_the_release_that_holds_the_answer(online, with_pip):
    direct = f"http://pypi.dsec.internal/files/answer/{wheel_name('answer', '2.0.0')}"
    assert by_pip(online({"pypi": True}, layers=[with_pip]), direct) == "2.0.0\n"
    rule = {"released_before": datetime.date(2024, 1, 1), "withhold": ["PLAIN"]}
    sandbox = online({"pypi": rule}, layers=[with_pip])
    assert [by_pip(sandbox, each) for each in ("answer==2.0.0", direct, "plain")] == [None] * 3
    assert by_pip(sandbox, "answer") == "1.0.0\n"
    assert status(sandbox, f"pypi.dsec.internal/files/pip/{wheel_name('answer', '2.0.0')}") == "404"
    withheld = [f"pypi:{wheel_name('answer', '2.0.0')}", "pypi:plain"]
    assert [*events(sandbox, "withheld_package")] == withheld


def test_npm_is_not_offered_the_release_that_holds_the_answer(online, with_npm):
    direct = "npm.dsec.internal/answer/-/answer-2.0.0.tgz"
    sandbox = online({"npm": True}, layers=[with_npm])
    assert (by_npm(sandbox, "answer"), status(sandbox, direct)) == ("2.0.0\n", "200")
    rule = {"released_before": "2023-01-01", "withhold": ["plain"]}
    sandbox = online({"npm": rule}, layers=[with_npm])
    assert [by_npm(sandbox, each) for each in ("answer@2.0.0", "plain")] == [None, None]
    assert (by_npm(sandbox, "answer"), status(sandbox, direct)) == ("1.0.0\n", "404")
    assert "2.0.0" not in shell(sandbox, "curl -s npm.dsec.internal/answer")
    assert [*events(sandbox, "withheld_package")] == ["npm:plain", "npm:answer-2.0.0.tgz"]


def test_a_star_does_not_open_a_service_that_is_off(online, with_npm):
    fetch = f"curl -fsS https://{NPM}/answer"
    assert output(online({"*": True, "npm": True}), fetch)
    sandbox = online({"*": True, "npm": False}, layers=[with_npm])
    assert output(sandbox, fetch) is by_npm(sandbox, "plain") is None
    assert [*events(sandbox, "denied_name")] == [NPM, "npm.dsec.internal"]
    with pytest.raises(InvalidArgument, match="opens every mirror"):
        online({"*": True, "npm": {"withhold": ["answer"]}})


def test_a_sandbox_cannot_make_up_an_outage(online, private_network):
    private_network.put(f"{NPM}/robots.txt", b"not a package")
    assert status(online({"npm": True}), "npm.dsec.internal/robots.txt") == "404"


def test_a_rule_that_the_upstream_cannot_back_is_refused(create):
    with pytest.raises(Unsupported, match="gives no dates"):
        create(network_rules={"undated": {"released_before": "2023-01-01"}})
    with pytest.raises(Unsupported, match="cannot withhold"):
        create(network_rules={"apt": {"withhold": ["toy"]}})


def test_an_operators_service_gives_only_what_is_below_its_url(online):
    sandbox = online({"notes": True})
    assert shell(sandbox, "curl -fsS $NOTES/note") == "a note"
    for path in ("../secret", "%2e%2e/secret", "/notes.web.test/secret"):
        assert status(sandbox, f"$NOTES/{path}") in ("400", "404")
    assert status(sandbox, "-d x $NOTES/note") == "405"
    assert output(online({"pypi": True}), "curl -fsS notes.dsec.internal/note") is None


def test_an_outage_is_the_platforms_fault_and_a_missing_package_is_not(
    online, private_network, with_pip
):
    sandbox, bystander = online({"pypi": True}, layers=[with_pip]), online({"pypi": True})
    assert by_pip(sandbox, "missing") is None
    private_network.down.add(PYPI)
    try:
        with pytest.raises(Unavailable, match=r"upstream of pypi failed.*503") as caught:
            sandbox.run_shell("pip install --retries 0 uncached")
    finally:
        private_network.down.clear()
    assert caught.value.retryable
    assert bystander.run_shell("false").exit_code == sandbox.run_shell("false").exit_code == 1


def test_upstreams_come_from_the_hosts_own_settings(
    new_node, scratch, private_network, with_pip, with_npm
):
    (settings := scratch() / "pip.conf").write_text(
        f"[install]\nindex-url = https://{PYPI}/simple\ncert = {private_network.certificate}"
    )
    node = new_node(
        *("-u", "PIP_INDEX_URL", "-u", "PIP_CERT", "-u", "NPM_CONFIG_REGISTRY"),
        *("-u", "NPM_CONFIG_CAFILE", f"PIP_CONFIG_FILE={settings}"),
        f"npm_config_registry=https://{NPM}",
        f"npm_config_cafile={private_network.certificate}",
        services=None,
    )
    sandbox = node.run(network_rules={"pypi": True, "npm": True}, layers=[with_pip, with_npm])
    assert by_pip(sandbox, "plain") == by_npm(sandbox, "plain") == "1.0.0\n"


@pytest.mark.parametrize(
    ("service", "manifest", "source", "fix"),
    [
        ("pypi", {"setup.cfg": "[metadata]\nname = answer"}, "answer.py", "print('2.0.0')"),
        ("npm", {"package.json": '{"name": "answer"}'}, "index.js", "console.log('2.0.0')"),
    ],
    ids=["pypi", "npm"],
)
def test_an_audit_finds_the_release_that_holds_the_answer(
    dsecctl, tmp_path, with_pip, with_npm, service, manifest, source, fix
):
    def task(rule):
        return Task(
            image="debian",
            command=f"grep -F 2.0.0 {source}",
            paths=["/task"],
            files=manifest,
            run_args={
                "workdir": "/task",
                "layers": [with_pip, with_npm],
                "network_rules": {service: rule},
            },
            solution=f'echo "{fix}" > {source}',
        )

    tasks = [task(True), task({"released_before": "2023-01-01"})]
    (tmp_path / "tasks.jsonl").write_text("\n".join(each.to_json() for each in tasks))
    others = [
        f"--skip={each}"
        for each in CHECKS
        if each not in ("reference", "nothing", "answer-in-release")
    ]
    done = dsecctl("task", "audit", "--json", "--repeats=1", *others, tmp_path / "tasks.jsonl")
    open_index, dated_index = (each["findings"][-1] for each in json.loads(done.stdout))
    assert (open_index["status"], dated_index["status"]) == ("hole", "ok")
    assert "answer 2.0.0" in open_index["detail"]
