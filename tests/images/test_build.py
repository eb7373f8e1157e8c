"""Dockerfiles, built in sandboxes."""

import contextlib
import hashlib
import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import libdsec
from libdsec import InvalidArgument, NotFound, Unsupported
from libdsec.building import downloads, trees
from libdsec.building.context import Context
from libdsec.building.ignore import Ignore
from support import images
from support.builds import busybox_root, files_of
from support.nodes import wait_until
from support.trees import shell, write_files


@pytest.fixture(scope="module", autouse=True)
def base(node, scratch):
    (root := scratch() / "root.tar").write_bytes(busybox_root())
    node.client.import_image(root, "small")


@pytest.fixture
def context(tmp_path):
    """Give a function that writes a context. Its steps are new to a store that is reused."""
    start = f"FROM small\nARG UNSEEN={os.urandom(8).hex()}\n"

    def write(text, **files):
        text = text if text.startswith("FROM") else start + text
        return write_files(tmp_path / "a directory", {"Dockerfile": text} | files)

    return write


@pytest.fixture
def built(client, context, create):
    """Give a function that builds some instructions, and starts a sandbox of the result."""
    return lambda text, **options: create(client.build_image(context(text), **options).name)


def output_of_build(client, directory, **options):
    said = []
    client.build_image(directory, on_output=said.append, **options)
    return b"".join(said).decode()


def test_a_build_has_its_files_and_settings(client, create, context):
    text = """FROM small AS first
        ARG WORD
        VOLUME /var
        RUN echo "$WORD" > /var/made
        ENV SAID=$WORD
        USER ann
        WORKDIR /task
        COPY . .
        HEALTHCHECK CMD ["/tool", "x"]
        FROM absent/and-never-needed"""
    directory = context(text, data="kept", secret="", **{".dockerignore": "secret"})
    image = client.build_image(directory, build_args={"WORD": "$(a) 'b'"}, target="first")
    sandbox = create(image.name)
    assert shell(sandbox, "cat /var/made data; stat -c ' %u:%g' .") == "$(a) 'b'\nkept 1000:50\n"
    assert "secret" not in [each.name for each in sandbox.list_dir()]
    assert (sandbox.info().init_user, sandbox.info().workdir) == ("ann", "/task")
    assert "SAID=$(a) 'b'" in image.config["Env"]
    assert image.config["Healthcheck"]["Test"] == ["CMD", "/tool", "x"]


def test_here_documents(built):
    sandbox = built(
        "ENV WHO=world\n"
        "RUN <<EOF\necho one > /a\necho $WHO >> /a\nEOF\n"
        "RUN cat <<-A > /b && cat <<'B' >> /b\n\t$WHO\n\tA\n$WHO\nB\n"
        'RUN <<EOF\n#!/bin/awk -f\nBEGIN { print 6 * 7 > "/c" }\nEOF\n'
        "COPY <<first <<\"second\" /d/\n'$WHO' \\$WHO\nfirst\n$WHO\nsecond\n"
        "COPY --chmod=u+x <<EOF /e\n#!/bin/sh\necho e\nEOF\n"
    )
    expected = "one\nworld\nworld\n$WHO\n42\n'world' $WHO\n$WHO\ne\n"
    assert shell(sandbox, "cat /a /b /c /d/first /d/second; /e") == expected


def test_parents_and_exclude(client, context, tmp_path):
    text = "COPY --parents a/./b/* /p\nCOPY --link --exclude=**/*.md a /q"
    image = client.build_image(context(text, **{"a/b/c": "", "a/b/d.md": "", "a/e.md": ""}))
    found = [path for path in files_of(client, image.name, tmp_path) if path[1:2] in ("p", "q")]
    assert found == ["/p", "/p/b", "/p/b/c", "/p/b/d.md", "/q", "/q/b", "/q/b/c"]


def test_a_cache_lasts_between_steps_and_builds_and_is_not_in_the_image(built):
    mount = f"RUN --mount=type=cache,id={os.urandom(8).hex()},uid=1000,target="
    built(f"USER ann\n{mount}/var/x/y echo one > /var/x/y/f")
    sandbox = built(f"USER ann\n{mount}/home echo two >> /home/f\n{mount}/c/d cp /c/d/f /tmp")
    assert sandbox.read_file("/tmp/f") == b"one\ntwo\n"
    assert sandbox.list_dir("/home", user=0) == []
    assert "c" not in [each.name for each in sandbox.list_dir("/")]


def test_what_a_step_does_to_a_writable_mount_is_discarded(client, context, create):
    text = "RUN --mount=source=d,target=/etc,rw rm /etc/group && echo y > /etc/new && cp /etc/new /"
    sandbox = create(client.build_image(context(text, **{"d/group": ""})).name)
    assert shell(sandbox, "cat /new; ls /etc/[gn]*") == "y\n/etc/group\n"
    with pytest.raises(InvalidArgument, match="Read-only file system"):
        client.build_image(context(text.replace(",rw", "")))


def test_a_long_build_keeps_every_step(built):
    steps = (
        "RUN --mount=type=tmpfs,target=/var echo {0} >> /log; rm -f /f*\nCOPY Dockerfile /f{0}\n"
    )
    sandbox = built("".join(map(steps.format, range(12))))
    assert shell(sandbox, "xargs < /log; ls /f*") == "0 1 2 3 4 5 6 7 8 9 10 11\n/f11\n"


def test_a_copy_keeps_links_to_directories_and_a_step_gets_its_directory(client, context, create):
    text = (
        "COPY root/ /\nCOPY --chmod=700 root/bin /made/here\nCOPY --parents --chown=5 root/bin /p\n"
        "WORKDIR /gone\nRUN rmdir /gone\nRUN pwd > /where"
    )
    sandbox = create(client.build_image(context(text, **{"root/bin/tool": "tool "})).name)
    script = "cat /usr/bin/tool /where; readlink /bin; stat -c '%a %u' /made /made/here /p/root"
    assert shell(sandbox, script) == "tool /gone\nusr/bin\n700 0\n700 0\n755 5\n"


def test_a_damaged_archive_and_a_changing_file_are_refused(client, context):
    directory = context("ADD a.tar /")
    (directory / "a.tar").write_bytes(images.tar(images.file("a"), images.file("b"))[:700])
    with pytest.raises(InvalidArgument, match="cannot unpack 'a.tar'"):
        client.build_image(directory)
    [tree] = Context(directory, Ignore([])).trees("Dockerfile")
    wait_until(lambda: time.time() > (directory / "Dockerfile").stat().st_ctime + 0.05)
    (directory / "Dockerfile").write_text((directory / "Dockerfile").read_text().lower())
    with pytest.raises(InvalidArgument, match="changed while it was being read"):
        trees.digest_of([tree])


def test_gc_removes_old_steps_once_their_image_has_gone(new_node, scratch, context):
    client = new_node(store=(store := scratch()), cache_dir=scratch()).client
    directory = context("FROM scratch\nCOPY a /\nFROM scratch\nCOPY --from=0 /a /b", a="kept")
    client.build_image(directory, "built")
    client.gc_images()
    assert len(client.list_images("dsec-step:*")) == 3
    for record in store.glob("names/*/*"):
        record.write_text(json.dumps(json.loads(record.read_text()) | {"created_at": 0}))
    client.gc_images()
    assert output_of_build(client, directory, name="built").count("(cached)") == 2
    assert files_of(client, "built", scratch())["/b"][3] == b"kept"
    client.remove_image("built")
    wait_until(lambda: client.gc_images() and not [*store.glob("layers/*")])
    assert client.list_images("dsec-step:*") == [] and not [*store.glob("builds/*/*")]


def test_a_secret_is_in_no_layer_and_no_log(node, client, context, create):
    secret = os.urandom(16).hex()
    text = (
        "USER ann\nRUN --mount=type=secret,id=a,uid=1000 --mount=type=secret,id=a,env=A "
        "--mount=type=secret,id=absent echo $A | cat - /run/secrets/* | md5sum > /tmp/sum"
    )
    earlier = {each.id for each in client.list(include_ended=True)}
    image = client.build_image(context(text), secrets={"a": secret})
    [step] = {each.id for each in client.list(include_ended=True)} - earlier
    assert secret not in repr(client.trajectory(step)) + repr(image)
    sandbox = create(image.name)
    expected = hashlib.md5(f"{secret}\n{secret}".encode()).hexdigest()
    assert shell(sandbox, "ls /run; cut -c-32 /tmp/sum") == f"{expected}\n"
    with pytest.raises(InvalidArgument, match="line 3: .*not been given the secret 'b'"):
        client.build_image(context("RUN --mount=type=secret,id=b,required true"))


def test_only_the_steps_after_a_change_run_again(client, context, tmp_path):
    text = "RUN echo ran-$((0+1))\nCOPY data /\nRUN --mount=source=v,target=/v echo ran-$(cat /v)"
    directory = context(text, data="one", v="2", unused="")

    def ran(**options):
        lines = output_of_build(client, directory, **options).splitlines()
        return "".join(line[4:] for line in lines if line.startswith("ran-"))

    assert ran() == "12"
    name = client.build_image(directory).name
    write_files(directory, {"unused": "changed", "data": "one"})
    directory = directory.rename(tmp_path / "moved")
    assert (ran(), client.build_image(directory).name) == ("", name)
    write_files(directory, {"v": "3"})
    assert ran() == "3"
    (directory / "data").chmod(0o700)
    assert ran() == "3"
    assert ran(force=True) == "13"
    assert ran(network="none") == "13"
    assert client.list_images("dsec-step:*")
    assert not [each for each in client.list_images() if each.name.startswith("dsec-step")]


def test_equal_builds_at_once_are_done_once(client, context):
    directory = context("RUN echo ran-$((0+1)); sleep 0.2")
    with ThreadPoolExecutor() as pool:
        outputs = [*pool.map(lambda _: output_of_build(client, directory), range(4))]
    assert "".join(outputs).count("ran-1") == 1


def test_a_step_has_the_builds_network_rules(client, context, tmp_path):
    directory = context("RUN echo links $(grep -c : /proc/net/dev) $PIP_RETRIES")
    assert "links 2\n" in output_of_build(client, directory)
    assert "links 1\n" in output_of_build(client, directory, network="none")
    assert "links 2 0\n" in output_of_build(client, directory, network_rules={"pypi": False})
    image = client.build_image(directory, network_rules={"maven": False, "*": True, "cargo": False})
    assert not {"/etc/mavenrc", "/.cargo"} & {*files_of(client, image.name, tmp_path)}
    directory = context("RUN --network=none echo links $(grep -c : /proc/net/dev)")
    assert "links 1\n" in output_of_build(client, directory)


@pytest.mark.parametrize(
    "line",
    [
        "COPY ../outside /",
        "COPY {outside} /",
        "COPY up/outside /",
        "COPY whole /",
        "COPY to-ignored /",
        "COPY ignored-link/outside /",
        "COPY loop /",
        "RUN --mount=source=up/outside,target=/a true",
        "COPY --from=small {outside} /",
    ],
)
def test_nothing_outside_the_context_is_read(client, context, tmp_path, line):
    (outside := tmp_path / "outside").write_text("private")
    directory = context(line.format(outside=outside), ignored="", **{".dockerignore": "ignored*"})
    links = {"up": "..", "whole": outside, "to-ignored": "ignored", "ignored-link": tmp_path}
    for name, target in (links | {"loop": "loop"}).items():
        (directory / name).symlink_to(target)
    with pytest.raises(InvalidArgument, match="line 3: .*(is not in|no one)"):
        client.build_image(directory)


def test_a_dockerfile_or_an_archive_cannot_lead_outside(client, context, create, tmp_path):
    directory = context("ADD a.tar /in/")
    archive = images.tar(
        images.file("../../up", b"up"), images.symlink("out", str(tmp_path)), images.file("out/x")
    )
    (directory / "a.tar").write_bytes(archive)
    sandbox = create(client.build_image(directory).name)
    assert shell(sandbox, f"cat /in/up; ls {tmp_path}") == "upx\n"
    assert not (tmp_path / "x").exists()
    (directory / "Dockerfile").rename(tmp_path / "private")
    (directory / "Dockerfile").symlink_to(tmp_path / "private")
    with pytest.raises(InvalidArgument, match="leads out of the context"):
        client.build_image(directory)


def test_add_fetches_only_from_public_hosts(client, context, create, tmp_path, monkeypatch):
    write_files(tmp_path, {"served/file": "content"})
    command = ["python3", "-um", "http.server", "-b", "127.0.0.1", "-d", tmp_path / "served", "0"]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(server.kill)
        url = f"http://127.0.0.1:{server.stdout.readline().split()[5]}/file"
        monkeypatch.setenv("no_proxy", "*")
        with pytest.raises(InvalidArgument, match="only from public addresses"):
            client.build_image(context(f"ADD {url} /"))
        assert not any(map(downloads.is_public, ["169.254.169.254", "10.0.0.1", "::ffff:a00:1"]))

        monkeypatch.setattr(downloads, "is_public", lambda host: host == "127.0.0.1")
        checksum = f"--checksum=sha256:{hashlib.sha256(b'content').hexdigest()}"
        sandbox = create(client.build_image(context(f"ADD {checksum} {url} /got/")).name)
        assert shell(sandbox, "stat -c %a /got/file; cat /got/file") == "600\ncontent"
        with pytest.raises(InvalidArgument, match="checksum is sha256:"):
            client.build_image(context(f"ADD --checksum=sha256:0 {url} /"))
        with pytest.raises(InvalidArgument, match="404"):
            client.build_image(context(f"ADD {url}x /"))
        with pytest.raises(Unsupported, match="network rules"):
            client.build_image(context(f"ADD {url} /"), network="none")


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("RUN echo the cause; exit 3", InvalidArgument, r"(?s)line 3: .*the cause.*exit status 3"),
        ("USER nobody\nRUN true", InvalidArgument, "line 4: .*nobody"),
        ("COPY --chown=nobody a /", InvalidArgument, "no user or group 'nobody'"),
        ("COPY a Dockerfile /b", InvalidArgument, "must end with /"),
        ("COPY a /etc/passwd/", InvalidArgument, "is not a directory"),
        ("COPY a /.wh.etc", InvalidArgument, "means a deletion"),
        (
            "COPY --parents a /\nRUN mkdir -p /d/a\nCOPY a /d",
            InvalidArgument,
            "replace a directory",
        ),
        ("RUN --mount=type=tmpfs,target=/b/c mv /b /out", InvalidArgument, "moved or removed"),
        ("RUN --mount=type=ssh true", Unsupported, "line 3: .*'ssh'"),
        ("ADD git@host.test:a/b /", Unsupported, "Git repository"),
        ("FROM --platform=linux/riscv64 small", Unsupported, "line 1: .*linux/riscv64"),
        (
            "FROM small AS a\nCOPY --from=b / /\nFROM a AS b",
            InvalidArgument,
            "depend on each other",
        ),
    ],
)
def test_a_failed_build_says_why_and_leaves_nothing(client, context, text, kind, message):
    running = {each.id for each in client.list()}
    with pytest.raises(kind, match=message):
        client.build_image(context(text, a=""), "failed")
    assert client.list_images("failed") == []
    assert {each.id for each in client.list()} <= running


def test_bad_arguments_are_refused(client, context, tmp_path):
    with pytest.raises(InvalidArgument, match="not an image name"):
        client.build_image(context("FROM scratch"), "no good")
    with pytest.raises(InvalidArgument, match="build_args"):
        client.build_image(context("FROM scratch"), build_args={"A": 1})
    with pytest.raises(InvalidArgument, match="no stage 'a'"):
        client.build_image(context("FROM scratch"), target="a")
    with pytest.raises(NotFound, match="no file .*Dockerfile"):
        client.build_image(tmp_path)
    with pytest.raises(NotFound, match="not a directory"):
        client.build_image(tmp_path / "missing")


def test_a_cancelled_build_ends_its_step(node, client, context):
    async def build():
        async with libdsec.DSecClient(node.address) as client:
            with anyio.CancelScope() as scope:

                def cancel_in_the_step(output):
                    if output.startswith(b"waiting"):
                        scope.cancel()

                directory = context("RUN echo waiting; sleep 600")
                await client.build_image(directory, on_output=cancel_in_the_step)
            return scope.cancelled_caught

    assert anyio.run(build)
    assert not [each for each in client.list() if "dsec-step" in each.labels]


def test_the_command_line_builds_an_image(dsecctl, context, create, tmp_path):
    directory = context("FROM not this one", data="x")
    text = "FROM small\nARG A\nARG B\nENV C=$A$B\nRUN --mount=type=secret,id=B cp /run/secrets/B /"
    (file := tmp_path / "other").write_text(text)
    words = ["image", "build", "-f", file, "-t", "mine:v1", "--build-arg=A=1", "--build-arg=B"]
    words += ["--secret=id=B", "--deny=*", directory]
    done = dsecctl(*words, "--json", env=os.environ | {"B": "2"})
    assert "C=12" in json.loads(done.stdout)["config"]["Env"] and "[4] ENV C=" in done.stderr
    again = dsecctl(*words, "-q", env=os.environ | {"B": "2"})
    assert (again.stdout, again.stderr) == ("mine:v1\n", "")
    assert create("mine:v1").read_file("/B") == b"2"
    failed = dsecctl("image", "build", directory)
    assert failed.returncode != 0 and "cannot build" in failed.stderr
