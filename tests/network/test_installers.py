"""The real conda, Cargo, Maven, uv, Poetry, pnpm and Yarn, with upstreams that are served here."""

import bz2
import datetime
import gzip
import hashlib
import json
import os
import subprocess
import tarfile
import urllib.parse
from pathlib import Path

import pytest
import zstandard

from libdsec import InvalidArgument, Unavailable
from support import images, packages
from support.packages import NPM, RELEASES, wheel_name
from support.probes import events, output
from support.trees import shell

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

BUILD = Path(__file__).resolve().parents[2] / "build"
CONDA, CARGO, MAVEN = (f"{name}.web.test" for name in ("conda", "cargo", "maven"))
LOCKED_FILES, LOCKED_TARBALLS = "public-files.test", "public-registry.test"
"""The hosts that the lock files name. The node has no way to them."""
EARLY = {"released_before": "2023-01-01"}
FILES = {
    "native": ["bin/uv", "bin/micromamba", "bin/cargo"],
    "python": ["bin/python3.[0-9][0-9]", "lib/python3.[0-9][0-9]"],
    "node": ["bin/node", "bin/yarn*", "lib/node_modules/pnpm"],
    "java": ["opt/maven", "lib/jvm/bin/java", "lib/jvm/conf", "lib/jvm/lib"],
}
"""The parts of build/installers that make up each layer, with the libraries that they need."""


def timestamp(date):
    return datetime.datetime.fromisoformat(f"{date}T00:00:00Z").timestamp()


def publish_conda(private_network):
    records = {}
    for name, dates in RELEASES.items():
        for version, date in dates.items():
            about = {"name": name, "version": version, "build": "0", "build_number": 0}
            about |= {"depends": [], "subdir": "noarch", "timestamp": int(timestamp(date) * 1000)}
            archive = images.tar(
                images.file("info/index.json", json.dumps(about).encode()),
                images.file("info/files", f"{name}.txt\n".encode()),
                images.file(f"{name}.txt", version.encode()),
            )
            file, data = f"{name}-{version}-0.tar.bz2", bz2.compress(archive)
            private_network.put(f"{CONDA}/toys/noarch/{file}", data)
            records[file] = about | {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data)}
    index = json.dumps({"info": {"subdir": "noarch"}, "packages": records}, indent=1).encode()
    private_network.put(f"{CONDA}/toys/noarch/repodata.json.zst", zstandard.compress(index))
    private_network.put(f"{CONDA}/toys/noarch/repodata.json", index)
    for platform in ("linux-64", "linux-aarch64"):
        private_network.put(f"{CONDA}/toys/{platform}/repodata.json", b'{"packages": {}}')


def publish_crates(private_network):
    settings = {"dl": f"http://{CARGO}/files/{{lowerprefix}}/{{crate}}-{{version}}.crate"}
    private_network.put(f"{CARGO}/config.json", json.dumps(settings).encode())
    for name, dates in RELEASES.items():
        lines = []
        directory = f"{name[:2]}/{name[2:4]}"
        for version, date in dates.items():
            manifest = f'[package]\nname = "{name}"\nversion = "{version}"\n'
            archive = images.tar(
                images.file(f"{name}-{version}/Cargo.toml", manifest.encode()),
                images.file(f"{name}-{version}/src/lib.rs", version.encode()),
            )
            data = gzip.compress(archive)
            private_network.put(f"{CARGO}/files/{directory}/{name}-{version}.crate", data)
            about = {"name": name, "vers": version, "deps": [], "features": {}, "yanked": False}
            about |= {"cksum": hashlib.sha256(data).hexdigest(), "pubtime": f"{date}T00:00:00Z"}
            lines.append(json.dumps(about))
        private_network.put(f"{CARGO}/{directory}/{name}", "\n".join(lines).encode())


def pom(name, version, more=""):
    return (
        f"<project><modelVersion>4.0.0</modelVersion>{more}<groupId>test.toys</groupId>"
        f"<artifactId>{name}</artifactId><version>{version}</version>"
        "<packaging>pom</packaging></project>"
    )


def publish_poms(private_network):
    def put(path, text, date):
        private_network.put(path, text.encode())
        private_network.put(f"{path}.sha1", hashlib.sha1(text.encode()).hexdigest().encode())
        os.utime(private_network.pages / path, (timestamp(date), timestamp(date)))

    for name, dates in RELEASES.items():
        top = f"{MAVEN}/repository/test/toys/{name}"
        for version, date in dates.items():
            put(f"{top}/{version}/{name}-{version}.pom", pom(name, version), date)
        listed = "".join(f"<version>{version}</version>" for version in dates)
        versioning = f"<versioning><versions>{listed}</versions></versioning>"
        put(f"{top}/maven-metadata.xml", f"<metadata>{versioning}</metadata>", date)


@pytest.fixture(scope="module")
def node(start_networked_node, private_network, scratch):
    """Return a node that takes conda's, Cargo's and Maven's upstreams from the host's settings."""
    for publish in (publish_conda, publish_crates, publish_poms):
        publish(private_network)
    home = scratch()
    (home / ".cargo").mkdir()
    (home / ".cargo/config.toml").write_text(
        f'source.crates-io.replace-with = "own"\nsource.own.registry = "sparse+http://{CARGO}/"'
    )
    (home / ".m2").mkdir()
    mirror = f"<mirror><mirrorOf>*</mirrorOf><url>http://{MAVEN}/repository</url></mirror>"
    (home / ".m2/settings.xml").write_text(f"<settings><mirrors>{mirror}</mirrors></settings>")
    services = packages.services(private_network)
    services["pypi"]["hosts"] = [LOCKED_FILES]
    services["npm"]["hosts"] = [LOCKED_TARBALLS]
    variables = [f"HOME={home}", f"CARGO_HOME={home}/.cargo", f"CONDA_CHANNEL_ALIAS=http://{CONDA}"]
    with start_networked_node(*variables, services=services) as node:
        yield node


def libraries_of(paths, prefix):
    """Return the libraries below `prefix` that the programs and libraries in `paths` load."""
    files = [file for path in paths for file in (path.rglob("*.so") if path.is_dir() else [path])]
    said = subprocess.run(["ldd", *files], capture_output=True, text=True).stdout
    found = {Path(os.path.normpath(word)) for word in said.split() if word.startswith(str(prefix))}
    return [each for each in found if each.parent == prefix / "lib"]


@pytest.fixture(scope="module")
def start(node, scratch):
    """Return a function that starts a sandbox that has one of the layers of `FILES` in /opt."""
    prefix = BUILD / "installers"
    if not prefix.exists() and not os.environ.get("CI"):
        pytest.skip("the installers are missing; tools/dev gets them with micromamba")
    layers = {}

    def build(name):
        paths = [path for pattern in FILES[name] for path in prefix.glob(pattern)]
        with tarfile.open(file := scratch() / "layer.tar", "w") as archive:
            for path in paths:
                archive.add(path, path.relative_to(prefix))
            for library in libraries_of(paths, prefix):
                archive.add(library.resolve(), library.relative_to(prefix))
            if name == "node":
                archive.add(BUILD / "yarn-classic", "classic")
        layers[name] = node.client.build_layer(file, f"installers-{name}", at="/opt").name
        file.unlink()

    def start(name, rules):
        if name not in layers:
            build(name)
        env = {"PATH": "/usr/bin:/opt/bin:/opt/opt/maven/bin", "JAVA_HOME": "/opt/lib/jvm"}
        settings = {"layers": [layers[name]], "env": env, "memory_limit_mb": 1024}
        return node.run(network_rules=rules, workdir="/srv", job="installers", **settings)

    yield start
    node.client.stop_job("installers")


def by_conda(sandbox, wanted):
    create = f"micromamba create -y -r $(mktemp -d) -p /srv/env -c toys '{wanted}'"
    return output(sandbox, f"rm -rf env ~/.cache; {create} >&2 && cat env/*.txt")


def by_cargo(sandbox, wanted):
    name, _, version = wanted.partition("==")
    manifest = (
        '[package]\nname = "own"\nversion = "0.1.0"\nedition = "2021"\n[lib]\npath = "lib.rs"\n'
    )
    sandbox.write_file("Cargo.toml", f'{manifest}[dependencies]\n{name} = "{version or "*"}"')
    # Cargo asks the compiler for its version even if it builds nothing.
    rustc = (
        "#!/bin/sh\necho rustc 1.90.0; echo host: x86_64-unknown-linux-gnu; echo release: 1.90.0"
    )
    sandbox.write_file("/opt/bin/rustc", rustc, mode=0o755)
    vendor = "cargo vendor --respect-source-config"
    clean = "rm -rf vendor Cargo.lock ~/.cargo"
    return output(sandbox, f"{clean}; {vendor} >&2 && cat vendor/{name}/src/lib.rs")


def by_maven(sandbox, wanted):
    """Maven fetches a project's parent without any plugin."""
    name, _, version = wanted.partition("==")
    parent = f"<groupId>test.toys</groupId><artifactId>{name}</artifactId>"
    parent += f"<version>{version or '[1,3)'}</version>"
    sandbox.write_file("pom.xml", pom("own", "1", f"<parent>{parent}</parent>"))
    fetched = f"cd ~/.m2/repository/test/toys/{name} && ls -d *.0 | tr -d '\\n'"
    return output(sandbox, f"rm -rf ~/.m2; mvn -q -B --strict-checksums validate >&2 && {fetched}")


INSTALLERS = {
    "conda": ("native", by_conda, "plain"),
    "cargo": ("native", by_cargo, "plain"),
    "maven": ("java", by_maven, "test.toys:plain"),
}


@pytest.mark.parametrize("service", INSTALLERS)
def test_an_installer_works_when_allowed_and_fails_at_once_when_not(start, service):
    layer, install, _ = INSTALLERS[service]
    sandbox = start(layer, {service: True})
    assert install(sandbox, "answer") == "2.0.0"
    assert sandbox.events() == []
    sandbox.set_network_rules({service: False})
    assert install(sandbox, "answer") is None


@pytest.mark.parametrize("service", INSTALLERS)
def test_an_installer_is_not_offered_what_is_withheld(start, service):
    layer, install, plain = INSTALLERS[service]
    sandbox = start(layer, {service: EARLY | {"withhold": [plain]}})
    assert install(sandbox, "answer") == "1.0.0"
    assert [install(sandbox, each) for each in ("answer==2.0.0", "plain")] == [None, None]


@pytest.mark.parametrize(
    ("service", "path", "subject"),
    [
        ("conda", "toys/noarch/answer-2.0.0-0.tar.bz2", "answer-2.0.0-0.tar.bz2"),
        ("cargo", "crates/answer/2.0.0/download", "answer@2.0.0"),
        ("maven", "test/toys/answer/2.0.0/answer-2.0.0.pom", "test.toys:answer:2.0.0"),
    ],
)
def test_a_later_file_cannot_be_asked_for_directly(create, private_network, service, path, subject):
    fetch = f"curl -fsS -o /dev/null {service}.dsec.internal/{path}"
    assert output(create(network_rules={service: True}), fetch) == ""
    sandbox = create(network_rules={service: EARLY})
    assert output(sandbox, fetch) is None
    assert [*events(sandbox, "withheld_package")] == [f"{service}:{subject}"]
    private_network.down.add(f"{service}.web.test")
    try:
        with pytest.raises(Unavailable, match=f"upstream of {service} failed"):
            create(network_rules={service: True}).run_shell(fetch.replace("answer", "uncached"))
    finally:
        private_network.down.clear()


def test_cargo_finds_its_crates_again_offline_and_works_beside_other_hosts(start):
    sandbox = start("native", {"cargo": True})
    assert by_cargo(sandbox, "answer") == "2.0.0"
    sandbox.set_network_rules({})
    shell(sandbox, "rm -r vendor; cargo vendor --offline")
    sandbox.set_network_rules({"cargo": EARLY, "open.web.test": True})
    assert by_cargo(sandbox, "answer") == "1.0.0"


@pytest.mark.parametrize(("service", "name"), [("maven", "plain"), ("pypi", "plain:1.0")])
def test_a_name_that_could_withhold_nothing_is_refused(create, service, name):
    with pytest.raises(InvalidArgument, match="to withhold from"):
        create(network_rules={service: {"withhold": [name]}})


def test_one_mirror_can_be_the_upstream_of_several_services(new_node, private_network):
    packages.publish_debian(private_network, "all.web.test/toys")
    for kind, host in (("pypi", packages.PYPI), ("npm", NPM)):
        (private_network.pages / "all.web.test" / kind).symlink_to(f"../{host}")
    trusted = {"ca_file": private_network.certificate}
    services = {
        "apt": {"upstream": ["http://all.web.test/toys"]},
        "pypi": {"upstream": "https://all.web.test/pypi/simple", **trusted},
        "npm": {"upstream": "https://all.web.test/npm", **trusted},
    }
    sandbox = new_node(services=services).run(network_rules=dict.fromkeys(services, True))
    for url in (
        "http://all.web.test/toys/pool/toy.deb",
        f"https://all.web.test/pypi/packages/{wheel_name('plain', '1.0.0')}",
        "https://all.web.test/npm/plain/-/plain-1.0.0.tgz",
    ):
        shell(sandbox, f"curl -fsS --cacert /dev/.dsec/authority.pem -o /dev/null {url}")


def test_the_files_for_cargo_and_maven_leave_the_sandboxs_own_alone(create):
    sandbox = create()
    sandbox.write_file("/etc/mavenrc", "own")
    sandbox.set_network_rules({"cargo": True, "maven": True, "open.web.test": True})
    assert "cargo.dsec.internal" in shell(sandbox, "cat /.cargo/config.toml")
    sandbox.set_network_rules({})
    assert shell(sandbox, "test ! -e /.cargo/config.toml; cat /etc/mavenrc") == "own"


def locked_wheel(private_network, name, version):
    file = wheel_name(name, version)
    content = (private_network.pages / "files.web.test" / file).read_bytes()
    return file, f"sha256:{hashlib.sha256(content).hexdigest()}"


def by_uv(sandbox, private_network):
    file, digest = locked_wheel(private_network, "answer", "2.0.0")
    project = '[project]\nname = "own"\nversion = "1"\ndependencies = ["answer"]\n'
    sandbox.write_file("pyproject.toml", project + 'requires-python = ">=3.8"')
    lock = f"""version = 1
requires-python = ">=3.8"
[[package]]
name = "answer"
version = "2.0.0"
source = {{ registry = "https://public-index.test/simple" }}
wheels = [{{ url = "https://{LOCKED_FILES}/packages/ab/cd/ef/{file}", hash = "{digest}" }}]
[[package]]
name = "own"
version = "1"
source = {{ virtual = "." }}
dependencies = [{{ name = "answer" }}]
"""
    sandbox.write_file("uv.lock", lock)
    install = "rm -rf .venv; uv sync --frozen --no-cache >&2"
    return output(sandbox, f"{install} && .venv/bin/python -c 'import answer'")


def by_poetry(sandbox, private_network):
    """The lock file names no host, so Poetry asks the public index, which the node's pip knows."""
    file, digest = locked_wheel(private_network, "answer", "2.0.0")
    project = '[tool.poetry]\npackage-mode = false\n[tool.poetry.dependencies]\npython = "*"\n'
    sandbox.write_file("pyproject.toml", project + 'answer = "*"')
    python = "/opt/bin/python3.[0-9][0-9]"
    locker = (
        "from poetry.factory import Factory; print(Factory().create_poetry().locker._content_hash)"
    )
    lock = f"""[[package]]
name = "answer"
version = "2.0.0"
optional = false
python-versions = "*"
groups = ["main"]
files = [{{file = "{file}", hash = "{digest}"}}]
[metadata]
lock-version = "2.1"
python-versions = "*"
content-hash = "{shell(sandbox, f"{python} -c '{locker}'").strip()}"
"""
    sandbox.write_file("poetry.lock", lock)
    shell(sandbox, "rm -rf .venv ~/.cache; python3 -m venv --without-pip .venv")
    install = f"POETRY_KEYRING_ENABLED=false {python} -m poetry install >&2"
    return output(sandbox, f"{install} && .venv/bin/python -c 'import answer'")


def write_package(sandbox, private_network):
    """Write a project that needs `answer`, and return the integrity of its latest tarball."""
    sandbox.write_file("package.json", json.dumps({"name": "own", "dependencies": {"answer": "*"}}))
    shell(sandbox, "rm -rf node_modules ~/.cache ~/.local ~/.yarn /usr/local/share/.cache")
    versions = json.loads((private_network.pages / NPM / "answer").read_bytes())["versions"]
    return versions["2.0.0"]["dist"]["integrity"]


def by_pnpm(sandbox, private_network):
    integrity = write_package(sandbox, private_network)
    lock = {
        "lockfileVersion": "9.0",
        "settings": {"autoInstallPeers": True, "excludeLinksFromLockfile": False},
        "importers": {".": {"dependencies": {"answer": {"specifier": "*", "version": "2.0.0"}}}},
        "packages": {"answer@2.0.0": {"resolution": {"integrity": integrity}}},
        "snapshots": {"answer@2.0.0": {}},
    }
    sandbox.write_file("pnpm-lock.yaml", json.dumps(lock))
    install = "node /opt/lib/node_modules/pnpm/bin/pnpm.cjs install --frozen-lockfile >&2"
    return output(sandbox, f"{install} && node node_modules/answer")


def by_classic_yarn(sandbox, private_network):
    integrity = write_package(sandbox, private_network)
    url = f"https://{LOCKED_TARBALLS}/mirror/answer/-/answer-2.0.0.tgz"
    lock = f'answer@*:\n  version "2.0.0"\n  resolved "{url}"\n  integrity {integrity}\n'
    sandbox.write_file("yarn.lock", f"# yarn lockfile v1\n{lock}")
    install = "node /opt/classic/bin/yarn.js install --frozen-lockfile >&2"
    script = f"{install} && node node_modules/answer"
    if isinstance(sandbox.info().network_rules["npm"], dict):
        # It asks five times, over 12 s, for a file that is missing.
        return sandbox.run_shell(script).stdout or None
    return output(sandbox, script)


def by_yarn(sandbox, private_network):
    write_package(sandbox, private_network)
    sandbox.write_file(".yarnrc.yml", "nodeLinker: node-modules\nenableTelemetry: false\n")
    lock = """__metadata:
  version: 8
"answer@npm:*":
  version: 2.0.0
  resolution: "answer@npm:2.0.0"
  languageName: node
  linkType: hard
"""
    sandbox.write_file("yarn.lock", lock)
    return output(sandbox, "yarn install >&2 && node node_modules/answer")


@pytest.mark.parametrize(
    ("install", "layer", "service"),
    [
        (by_uv, "native", "pypi"),
        (by_poetry, "python", "pypi"),
        (by_pnpm, "node", "npm"),
        (by_classic_yarn, "node", "npm"),
        (by_yarn, "node", "npm"),
    ],
)
def test_a_lock_file_works_unchanged_and_obeys_the_rule(
    start, private_network, install, layer, service
):
    sandbox = start(layer, {service: True})
    assert install(sandbox, private_network) == "2.0.0\n"
    for rule in (EARLY, False):
        sandbox.set_network_rules({service: rule})
        assert install(sandbox, private_network) is None
    assert not {LOCKED_FILES, LOCKED_TARBALLS} & {*private_network.queries}


def test_a_host_of_lock_files_gives_only_the_service(online, private_network):
    sandbox = online({"pypi": True})
    index = urllib.parse.urlsplit(packages.services(private_network)["pypi"]["upstream"]).hostname
    private_network.put(f"{index}/elsewhere", b"not a package")
    assert "answer-2.0.0" in shell(sandbox, f"curl -fsk https://{index}/simple/answer/")
    for options in (f"https://{index}/elsewhere", f"-d x https://{index}/simple/answer/"):
        assert output(sandbox, f"curl -fsk {options}") is None
    sandbox.set_network_rules({"pypi": True, index: True})
    assert shell(sandbox, f"curl -fs https://{index}/elsewhere") == "not a package"
    assert index not in shell(sandbox, "echo $UV_INSECURE_HOST")
