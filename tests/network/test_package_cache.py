"""Tests the gateway's cache of index pages and files."""

import hashlib
import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsec.dsecd.gateway.services.file_cache import FileCache
from libdsec import DSecContainerRunArgs, Unavailable
from support.packages import APT, NPM, PYPI, publish_javascript, publish_python, wheel_name
from support.probes import events, output

MIB = 1 << 20
RULES = {"pypi": True, "npm": True, "apt": True}


def publish_file(private_network, name, size):
    """Publish a project with one file. Return a script that fetches it, and what that prints."""
    content = os.urandom(size)
    digest = hashlib.sha256(content).hexdigest()
    private_network.put(f"files.web.test/{name}", content)
    file = {"url": f"https://files.web.test/{name}", "hashes": {"sha256": digest}}
    private_network.put(f"{PYPI}/simple/{name}/index", json.dumps({"files": [file]}).encode())
    script = f"set -o pipefail; curl -fs pypi.dsec.internal/files/{name}/{name} | sha256sum"
    return script, f"{digest}  -\n"


def downloads_of(private_network, name):
    return private_network.requests.count(f"files.web.test/{name}")


@pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_the_upstream_is_asked_once_for_what_many_want_at_once(client, private_network, count):
    name = f"wanted{count}"
    script, expected = publish_file(private_network, name, 2 * MIB)
    publish_javascript(private_network, name, {"1.0.0": "2020-01-01"})
    private_network.put(f"{APT}/mirror/toys/pool/{name}.deb", b"a package")
    urls = f"npm.dsec.internal/{name}/-/{name}-1.0.0.tgz {APT}/mirror/toys/pool/{name}.deb"
    script = f"curl -fs --fail-early {urls} >/dev/null && {{ {script}; }}"
    args = DSecContainerRunArgs("debian", network_rules=RULES, job=name)
    sandboxes = client.create_many([args] * count)
    try:
        with ThreadPoolExecutor(count) as pool:
            assert set(pool.map(lambda each: output(each, script), sandboxes)) == {expected}
    finally:
        client.stop_job(name)
    asked = Counter(each for each in private_network.requests if name in each)
    assert asked.pop(f"files.web.test/{name}") == 1
    assert asked.pop(f"{NPM}/tarballs/{name}-1.0.0.tgz") == 1
    # The rest are kept for a minute, which a busy host may need, and a probe may fetch one again.
    assert len(asked) == 3 and max(asked.values()) <= count // 3, asked


def test_a_cached_file_is_still_withheld(create, private_network):
    publish_python(private_network, "secret", {"1.0.0": "2024-01-01"})
    script = f"curl -fso /dev/null pypi.dsec.internal/files/secret/{wheel_name('secret', '1.0.0')}"
    assert output(create(network_rules=RULES), script) == ""
    for rule in ({"withhold": ["secret"]}, {"released_before": "2023-01-01"}):
        sandbox = create(network_rules={"pypi": rule})
        assert output(sandbox, script) is None
        assert events(sandbox, "withheld_package")


def test_a_reader_that_stalls_holds_up_no_other(create, private_network):
    script, expected = publish_file(private_network, "shared", 32 * MIB)
    stall = "curl -s pypi.dsec.internal/files/shared/shared | { head -c1 | wc -c; sleep 900; }"
    stalled = create(network_rules=RULES).spawn(["sh", "-c", stall])
    assert stalled.stdout.readline() == b"1\n"
    assert output(create(network_rules=RULES), script) == expected
    assert downloads_of(private_network, "shared") == 1


def test_a_damaged_file_is_not_kept(create, private_network):
    script, expected = publish_file(private_network, "damaged", MIB)
    page = private_network.pages / "files.web.test/damaged"
    content = page.read_bytes()
    page.write_bytes(content[::-1])
    sandbox = create(network_rules=RULES)
    with pytest.raises(Unavailable, match="does not match its sha256") as caught:
        sandbox.run_shell(script)
    assert caught.value.result.exit_code != 0
    page.write_bytes(content)
    assert output(create(network_rules=RULES), script) == expected


def test_an_archives_index_is_never_cached(create, private_network):
    sandbox = create(network_rules=RULES)
    for text in ("old", "new"):
        private_network.put(page := f"{APT}/mirror/toys/dists/two/Release", text.encode())
        assert output(sandbox, f"curl -fs {page}") == text


def test_the_cache_drops_what_was_used_longest_ago_and_passes_large_files_by(
    new_node, private_network
):
    sandbox = new_node(package_cache_mb=4).run(network_rules=RULES)
    sizes = {"first": 2 * MIB, "second": MIB, "third": 2 * MIB, "huge": 3 * MIB}
    files = {name: publish_file(private_network, name, size) for name, size in sizes.items()}
    for name in ("first", "second", "first", "third", "huge", "first", "third", "second"):
        script, expected = files[name]
        assert output(sandbox, script) == expected
    assert [downloads_of(private_network, each) for each in ("first", "second", "third")] == [
        1,
        2,
        1,
    ]


def test_files_that_are_being_read_count_against_the_limit():
    cache = FileCache(2 * MIB)

    def is_cached(reading):
        file, _ = reading
        file.is_whole = cache.allocate(file, MIB)
        return file.is_whole

    with cache.reading("expired", life_s=-1) as old, cache.reading("other", life_s=60) as other:
        assert is_cached(old) and is_cached(other)
        with cache.reading("expired", life_s=60) as new:
            assert new[0] is not old[0] and not is_cached(new)
    with cache.reading("a", life_s=60) as a, cache.reading("b", life_s=60) as b:
        assert is_cached(a) and is_cached(b)
