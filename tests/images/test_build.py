"""Dockerfiles, built by the real buildah from a registry on loopback."""

import contextlib
import json
import os
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import libdsec
from libdsec import InvalidArgument, NotFound, Unsupported
from libdsec._build_key import build_key
from libdsec.registry_settings import registry_settings
from support import images
from support.builds import Builder
from support.registry import free_port
from support.trees import write_files

TOOL = """#include <stdio.h>
#include <unistd.h>
int main(int n, char **v) {
    if (n == 1) return puts("waiting"), fflush(stdout), sleep(60);
    if (n == 2) return puts(v[1]), 3;
    return fputs(v[2], fopen(v[1], "w")) < 0;
}"""


@pytest.fixture(scope="module")
def builder(scratch):
    with contextlib.closing(Builder(scratch())) as builder, pytest.MonkeyPatch.context() as patch:
        tool = images.file("tool", images.static_program(scratch(), TOOL), mode=0o755)
        builder.offer("someone/base", images.tar(tool))
        for name, value in builder.env.items():
            patch.setenv(name, value)
        yield builder


@pytest.fixture
def context(tmp_path, builder):
    unseen = {"unseen": os.urandom(8).hex()}  # by a store that is used again
    directory = tmp_path / "a directory"
    return lambda text, **more: write_files(directory, {"Dockerfile": text} | unseen | more)


def test_a_build_has_its_files_and_settings(client, create, context):
    text = """FROM someone/base AS first
        ARG WORD
        SHELL ["/tool", "/made"]
        RUN the step
        ENV SAID=$WORD
        WORKDIR /task
        COPY . .
        USER 1000
        HEALTHCHECK CMD ["/tool", "x"]
        FROM scratch"""
    directory, said = context(text, data="kept", secret="", **{".dockerignore": "secret"}), []
    arguments = {"build_args": {"WORD": "$(a) 'b'"}, "target": "first", "on_output": said.append}
    image = client.build_image(directory, **arguments)
    sandbox = create(image.name)
    assert (sandbox.read_file("/made"), sandbox.read_file("data")) == (b"the step", b"kept")
    assert "secret" not in [each.name for each in sandbox.list_dir()]
    assert (sandbox.info().init_user, sandbox.info().workdir) == ("1000", "/task")
    assert "SAID=$(a) 'b'" in image.config["Env"]
    assert image.config["Healthcheck"]["Test"] == ["CMD", "/tool", "x"]
    assert b"RUN the step" in b"".join(said)


def test_the_same_content_is_built_once(client, create, context, builder, tmp_path, monkeypatch):
    directory, before = context("FROM scratch\nCOPY data /", data="one"), builder.count()
    with ThreadPoolExecutor() as pool:
        [name] = {*pool.map(lambda _: client.build_image(directory).name, range(3))}
    assert builder.count() == before + 1
    (directory / "data").write_text("two")
    assert create(client.build_image(directory).name).read_file("/data") == b"two"
    (directory / "data").write_text("one")
    client.build_image(directory, force=True)
    assert builder.count() == before + 3
    monkeypatch.setenv("PATH", "/nowhere")  # another machine, with no buildah
    assert client.build_image(directory.rename(tmp_path / "moved")).name == name
    with pytest.raises(Unsupported, match="install the `buildah`"):
        client.build_image(tmp_path / "moved", build_args={"A": ""})


def test_a_step_that_mounts_a_changed_file_runs_again(client, context):
    text = 'FROM someone/base\nRUN --mount=type=bind,source=v,target=/v ["/tool", "/made", "x"]'
    for value in ("one", "two"):
        said = []
        client.build_image(context(text, v=value), on_output=said.append)
        assert b"RUN" in b"".join(said) and b"Using cache" not in b"".join(said)


def test_the_cache_key_changes_only_with_what_affects_the_build(tmp_path):
    ignores = "early\n!late\nlogs\n**/*.pyc\n/top\n[xy]"
    write_files(tmp_path, {"Dockerfile": "", ".dockerignore": ignores, "sub/file": ""})
    keys = [build_key(tmp_path, tmp_path / "Dockerfile", [])]

    def counts(*done):
        keys.append(build_key(tmp_path, tmp_path / "Dockerfile", []))
        return keys[-1] != keys[-2]

    for name in ("logs/a", "a.pyc", "sub/b.pyc", "top"):
        assert not counts(write_files(tmp_path, {name: "x"})), name
    assert not counts(os.utime(tmp_path / "sub/file", (1, 1)))
    for name in ("early", "sub/logs", "sub/top", "x", "a.pyc2", "Dockerfile", "sub/file"):
        assert counts(write_files(tmp_path, {name: "x"})), name
    assert counts((tmp_path / "x").chmod(0o755))
    assert counts((tmp_path / "link").symlink_to("/nowhere"))
    assert counts(os.mkfifo(tmp_path / "fifo"))


def test_a_failed_build_says_why_and_stores_nothing(client, context, tmp_path):
    names = {each.name for each in client.list_images()}
    with pytest.raises(InvalidArgument, match=r"(?s)the cause.*exit status 3"):
        client.build_image(context('FROM someone/base\nRUN ["/tool", "the cause"]'), "failed")
    with pytest.raises(InvalidArgument, match="not an image name"):
        client.build_image(context("FROM scratch"), "no good")
    with pytest.raises(InvalidArgument, match="build_args"):
        client.build_image(context("FROM scratch"), build_args={"A": 1})
    with pytest.raises(NotFound, match="no file .*Dockerfile"):
        client.build_image(tmp_path)
    with pytest.raises(NotFound, match="not a directory"):
        client.build_image(tmp_path / "missing")
    assert {each.name for each in client.list_images()} == names


def test_a_cancelled_build_ends_its_step(node, context, builder, scratch, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(top := scratch()))  # Other tests build in /var/tmp.

    async def build():
        async with libdsec.DSecClient(node.address) as client:
            with anyio.CancelScope() as scope:

                def cancel_in_the_step(output):
                    if b"waiting" in output:
                        assert [*top.glob("dsec-build-*")]
                        scope.cancel()

                directory = context('FROM someone/base\nRUN ["/tool"]')
                await client.build_image(directory, on_output=cancel_in_the_step)
            return scope.cancelled_caught

    assert anyio.run(build)
    assert subprocess.run(["pgrep", "-xf", "/tool"], capture_output=True).stdout == b""
    assert not [*top.glob("dsec-build-*")]


def test_the_hosts_mirrors_are_used(client, context, builder, tmp_path, monkeypatch):
    closed = f"127.0.0.1:{free_port()}"
    mirror = f'[[registry.mirror]]\nlocation = "{builder.host}"\ninsecure = true'
    (settings := tmp_path / "own.conf").write_text(f'[[registry]]\nlocation = "{closed}"\n{mirror}')
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(settings))
    assert client.build_image(context(f"FROM {closed}/someone/base")).size_bytes

    (dockers := tmp_path / "daemon.json").write_text('{"registry-mirrors": ["http://m.test:5/"]}')
    monkeypatch.setattr("libdsec.registry_settings.DOCKER_SETTINGS", dockers)
    _, added = tomllib.loads(registry_settings())["registry"]
    assert added["mirror"] == [{"location": "m.test:5", "insecure": True}]


def test_the_command_line_builds_an_image(dsecctl, context, create, tmp_path):
    directory = context("not this one", data="x")
    (file := tmp_path / "other").write_text("FROM scratch\nARG A\nARG B\nENV C=$A$B\nCOPY data /")
    words = [
        "image",
        "build",
        "-f",
        file,
        "-t",
        "mine:v1",
        "--build-arg=A=1",
        "--build-arg=B",
        directory,
    ]
    done = dsecctl(*words, "--json", env=os.environ | {"B": "2"})
    assert "C=12" in json.loads(done.stdout)["config"]["Env"] and "COPY data" in done.stderr
    again = dsecctl(*words, "-q", env=os.environ | {"B": "2"})
    assert (again.stdout, again.stderr) == ("mine:v1\n", "")
    assert create("mine:v1").read_file("/data") == b"x"
    failed = dsecctl("image", "build", directory)
    assert failed.returncode != 0 and "cannot build" in failed.stderr
