"""The `go` service, with the real `go` command."""

import io
import json
import tarfile
import zipfile

import pytest

from libdsec import Unavailable
from support import starter
from support.probes import events, output
from support.trees import shell

pytestmark = pytest.mark.slow  # it needs the image that has compilers

PROXY = "go.web.test"
ANSWER, PLAIN = "code.test/Someone/answer", "code.test/someone/plain"
COMMIT = "v1.1.1-0.20240601000000-abcdefabcdef"


def publish(private_network, module, dates):
    top = f"{PROXY}/{module.replace('S', '!s')}"
    for version, date in dates.items():
        info = json.dumps({"Version": version, "Time": f"{date}T00:00:00Z"}).encode()
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
            files.writestr(f"{module}@{version}/go.mod", f"module {module}\n")
            files.writestr(f"{module}@{version}/version", version)
        private_network.put(f"{top}/@v/{version}.info", info)
        private_network.put(f"{top}/@v/{version}.mod", f"module {module}\n".encode())
        private_network.put(f"{top}/@v/{version}.zip", archive.getvalue())
    private_network.put(f"{top}/@v/main.info", info)
    private_network.put(f"{top}/@v/list", "\n".join(x for x in dates if x != COMMIT).encode())


@pytest.fixture(scope="module")
def node(start_networked_node, private_network):
    dates = {"v1.0.0": "2020-01-01", "v1.1.0": "2024-01-01", COMMIT: "2024-06-01"}
    publish(private_network, ANSWER, dates)
    publish(private_network, f"{ANSWER}/v2", {"v2.0.0": "2020-01-01"})
    publish(private_network, PLAIN, {"v1.0.0": "2020-01-01"})
    with start_networked_node(f"GOPROXY=http://{PROXY},direct", services=None) as node:
        yield node


@pytest.fixture(scope="module")
def with_go(node, scratch):
    """Return a layer with the `go` command alone, which is enough to fetch modules."""
    program = scratch() / "go"
    with tarfile.open(starter.tarball("languages")) as archive:
        member = next(each for each in archive if each.isreg() and each.name.endswith("/bin/go"))
        program.write_bytes(archive.extractfile(member).read())
    program.chmod(0o755)
    return node.client.build_layer(program.parent, "go", at="/usr/local/bin").name


@pytest.fixture
def start(create, with_go):
    env = {"GOROOT": "/usr/local", "GOSUMDB": "off"}  # the private network has no such database
    return lambda rule: create(network_rules={"go": rule}, layers=[with_go], env=env)


def fetched(sandbox, wanted):
    """Return the version that `go` has fetched, as a file in the module gives it, or None."""
    said = output(sandbox, f"go mod download -json {wanted}")
    return said and sandbox.read_file(json.loads(said)["Dir"] + "/version").decode()


def test_go_works_when_allowed_and_fails_at_once_when_not(start):
    sandbox = start(True)
    queries = ("latest", "v1.0.0", "main")
    assert [fetched(sandbox, f"{ANSWER}@{x}") for x in queries] == ["v1.1.0", "v1.0.0", COMMIT]
    assert fetched(sandbox, "code.test/missing@latest") is None
    assert sandbox.events() == []
    assert fetched(start(False), f"{PLAIN}@latest") is None


def test_no_later_version_or_commit_is_offered(start):
    sandbox = start({"released_before": "2023-01-01"})
    assert [fetched(sandbox, f"{ANSWER}@{x}") for x in ("v1.1.0", "main", COMMIT)] == [None] * 3
    assert fetched(sandbox, f"{ANSWER}@latest") == "v1.0.0"
    assert output(sandbox, "curl -f $GOPROXY/code.test/%21someone/answer/@v/v1.1.0.zip") is None
    assert f"go:code.test/!someone/answer@{COMMIT}" in events(sandbox, "withheld_package")


def test_a_long_list_keeps_just_the_earlier_versions(start, private_network):
    dates = {f"v1.{n}.0": f"{2020 if n % 3 else 2024}-01-01" for n in range(60)}
    publish(private_network, "code.test/long", dates)
    listed = shell(
        start({"released_before": "2023-01-01"}), "curl -f $GOPROXY/code.test/long/@v/list"
    )
    assert listed.split() == [version for version, date in dates.items() if date < "2023"]


def test_a_withheld_path_is_withheld_however_it_is_spelt(start, private_network):
    sandbox = start({"withhold": [ANSWER]})
    before = len(private_network.requests)
    for module in (ANSWER, f"{ANSWER}/v2", ANSWER.lower(), f"{ANSWER}.git"):
        assert output(sandbox, f"go mod download {module}@latest") is None
    for path in (f"{PLAIN}/../../!someone/answer/@v/list", f"sumdb/a/lookup/{ANSWER.lower()}@v1"):
        assert output(sandbox, f"curl -f --path-as-is $GOPROXY/{path}") is None
    assert private_network.requests[before:] == []
    assert fetched(sandbox, f"{PLAIN}@latest") == "v1.0.0"


def test_the_checksum_database_is_passed_on(start, private_network):
    paths = ["latest", "tile/8/0/x001/234.p/5", f"lookup/{PLAIN}@v1.0.0"]
    sandbox = start(True)
    for path in paths:
        private_network.put(f"{PROXY}/sumdb/sums.test/{path}", path.encode())
        assert shell(sandbox, f"curl -fsS $GOPROXY/sumdb/sums.test/{path}") == path


def test_an_outage_of_the_proxy_is_the_platforms_fault(start, private_network):
    sandbox = start(True)
    private_network.down.add(PROXY)
    try:
        with pytest.raises(Unavailable, match=r"upstream of go failed.*503"):
            sandbox.run_shell("go mod download code.test/uncached@v1.0.0")
    finally:
        private_network.down.clear()
