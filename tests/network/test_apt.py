"""Tests which upstream serves each of an image's apt sources, with the real apt."""

import time

import pytest

from dsec.dsecd.config import apt_sources
from support.packages import publish_debian
from support.probes import events, output
from support.trees import shell, write_files

MIRROR = "mirror.web.test/pub/linux/ubuntu"
VENDOR = "vendor.web.test/linux/ubuntu"
PPA = "ppa.web.test/someone/tools/ubuntu"
FLAT = "flat.web.test/drivers"
OPTIONS = "[trusted=yes arch=all]"
DISTRIBUTION = f"deb {OPTIONS} http://origin.test/ubuntu one main"
OTHERS = [
    f"deb {OPTIONS} http://{VENDOR} one stable",
    f"deb {OPTIONS} http://{PPA} one main",
    f"deb {OPTIONS} http://{FLAT} ./",
]


@pytest.fixture(scope="module", autouse=True)
def archives(private_network):
    publish_debian(private_network, MIRROR, "of-the-distribution")
    publish_debian(private_network, VENDOR, "of-the-vendor", index="dists/one/stable/binary-all")
    publish_debian(private_network, PPA, "of-the-ppa")
    publish_debian(private_network, FLAT, "of-the-flat", index=".")
    private_network.put(f"{FLAT}/notes.txt", b"not for apt")


@pytest.fixture(scope="module")
def start_on_a_host_with(start_networked_node, scratch):
    """Return a function that starts a node whose host's apt has these sources."""

    def start(*sources):
        top = scratch()
        settings = f'Dir::Etc::SourceList "{top}/list"; Dir::Etc::SourceParts "{top}/none";'
        write_files(top, {"list": "\n".join(sources), "apt.conf": settings})
        return start_networked_node(f"APT_CONFIG={top}/apt.conf", services=None)

    return start


@pytest.fixture(scope="module")
def node(start_on_a_host_with):
    with start_on_a_host_with(*OTHERS, f"deb http://{MIRROR} one main") as node:
        yield node


def with_sources(sandbox, *sources, rules=None):
    shell(sandbox, "rm -f /etc/apt/sources.list.d/*")
    sandbox.write_file("/etc/apt/apt.conf.d/once", 'Acquire::Retries "0";')  # else 7 s for a name
    sandbox.write_file("/etc/apt/sources.list", "\n".join(sources))
    sandbox.set_network_rules({"apt": True} | (rules or {}))
    return sandbox


def installs(sandbox, *names, update="apt-get update --error-on=any"):
    files = " ".join(f"/{each}" for each in names)
    script = f"{update} >&2 && apt-get install -y {' '.join(names)} >&2 && cat {files}"
    return output(sandbox, script) == "installed" * len(names)


def test_each_source_gets_its_own_archive_whatever_else_the_host_has(create):
    sandbox = with_sources(create(), DISTRIBUTION, *OTHERS)
    assert installs(sandbox, "of-the-distribution", "of-the-vendor", "of-the-ppa", "of-the-flat")
    assert sandbox.events() == []
    assert output(sandbox, f"curl -f http://{FLAT}/notes.txt") is None


def test_no_archive_is_answered_by_another_that_only_has_its_name(create):
    sandbox = with_sources(create(), DISTRIBUTION)
    release = "dists/one/main/binary-all/Packages"
    assert output(sandbox, f"curl -f origin.test/ubuntu/{release}")
    for url in (
        f"ppa.web.test/another/one/ubuntu/{release}",
        f"vendor.web.test/other/ubuntu/{release}",
        "origin.test/drivers/Packages",
    ):
        assert output(sandbox, f"curl -f {url}") is None


def test_a_ppa_that_the_node_lacks_spoils_no_other_source_and_opens_by_a_rule(
    create, private_network
):
    publish_debian(private_network, other := "ppa.other.test/some/thing/ubuntu", "of-another")
    sources = [DISTRIBUTION, f"deb {OPTIONS} http://{other} one main"]
    sandbox = with_sources(create(), *sources)
    assert installs(sandbox, "of-the-distribution", update="apt-get update")
    assert "ppa.other.test" in events(sandbox, "denied_name")
    assert installs(with_sources(create(), *sources, rules={"ppa.other.test": True}), "of-another")


def test_a_vendors_archive_never_stands_in_for_a_distribution(
    start_on_a_host_with, private_network
):
    with start_on_a_host_with(*OTHERS) as node, node.run() as sandbox:
        before = len(private_network.requests)
        assert not installs(with_sources(sandbox, DISTRIBUTION), "of-the-ppa")
        assert private_network.requests[before:] == []
        assert "origin.test" in events(sandbox, "denied_name")


def test_sources_that_an_agent_has_written_take_little_time():
    many = "URIs: " + "http://a/debian " * 8000 + "\nSigned-By: " + "x" * 128_000
    began = time.thread_time()
    for text in (many, "deb [" * 50_000 + "http://", "http://\n" + "# " * 128_000):
        assert len([each.is_a_vendors for each in apt_sources.parse(text.encode())]) <= 256
    assert time.thread_time() - began < 2


@pytest.mark.parametrize(
    ("text", "are_vendors"),
    [
        ("deb http://a.test/ubuntu/ one main universe # a note", [False]),
        (
            "deb\thttp://a.test/debian one main\r\n# deb-src http://b.test/debian one x",
            [False, True],
        ),
        ("deb [arch=all signed-by=/keys/vendor.gpg] http://a.test/debian one main", [True]),
        (
            "deb [ signed-by=/keys/debian-archive-keyring.gpg ] http://a.test/debian one main",
            [False],
        ),
        ("deb [signed-by=/keys/vendor.gpg] http://a.test/tools one stable", [False]),
        ("deb https://a.test/debian one main", []),
        ("URIs: http://a.test/debian\n http://b.test/debian\nComponents: main", [False, False]),
        (
            "uris: http://a.test/ubuntu\nSigned-By:\n KEY\n .\n\nURIs: http://b.test/ubuntu",
            [True, False],
        ),
        (
            "URIs: http://a.test/ubuntu\n\0\0URIs: http://b.test/ubuntu\nComponents: x",
            [False, True],
        ),
    ],
)
def test_sources_are_read_in_both_formats(text, are_vendors):
    assert [each.is_a_vendors for each in apt_sources.parse(text.encode())] == are_vendors
