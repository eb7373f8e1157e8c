"""Building layers, and stacking them over an image."""

import gzip
import json
import os
import shutil
import socket

import pytest

from libdsec import DSecContainerRunArgs, InvalidArgument, NotFound
from support.images import directory, file, symlink, tar
from support.stores import new_name


@pytest.fixture
def build(client, tmp_path):
    """Build a layer of these entries, and return its name."""

    def build(*entries, name=None, **options):
        (tmp_path / "layer.tar").write_bytes(tar(*entries))
        return client.build_layer(tmp_path / "layer.tar", name or new_name(), **options).name

    return build


@pytest.fixture
def project(tmp_path):
    top = tmp_path / "project"
    (top / "src").mkdir(parents=True)
    (top / "empty").mkdir(mode=0o700)
    (top / "run me").write_text("#!/bin/sh\necho ran\n")
    (top / "run me").chmod(0o755)
    (top / "src/a").write_text("shared")
    os.link(top / "src/a", top / "src/b")
    os.setxattr(top / "src/a", "user.note", b"\xff")
    (top / "link").symlink_to("src/a")
    (top / os.fsdecode(b"caf\xe9")).touch()
    return top


def test_directories_merge_and_the_top_layer_wins(create, build):
    lower = build(file("usr/bin/one", b"lower"), file("etc/issue", b"lower"), file("w/a"))
    upper = build(file("usr/bin/one", b"upper"), file("w/b"))
    script = "cat /usr/bin/one /etc/issue; echo /w/* /usr/bin/bash*g"
    shown = create(layers=[lower, upper]).run_shell(script).stdout
    assert shown == "upperlower/w/a /w/b /usr/bin/bashbug\n"
    assert create(layers=[upper, lower]).read_file("/usr/bin/one") == b"lower"
    assert create(layers=[upper, lower, upper]).read_file("/usr/bin/one") == b"upper"
    assert create().run_shell("test -e /w").exit_code == 1


def test_a_directory_keeps_its_shape(client, create, project):
    with socket.socket(socket.AF_UNIX) as left_out:
        left_out.bind(str(project / "socket"))
    client.build_layer(project, "project:v1", at="/home/me/project", owner="1000:50")
    sandbox = create(layers=["project:v1"], workdir="/home/me/project", init_user="1000")
    listed = {each.name: (each.type, each.uid, each.gid) for each in sandbox.list_dir()}
    kinds = {"src": "directory", "empty": "directory", "link": "symlink", "run me": "file"}
    assert listed == {k: (v, 1000, 50) for k, v in (kinds | {"caf\udce9": "file"}).items()}
    assert sandbox.stat("empty").mode == 0o700 and sandbox.stat("/home/me").uid == 0
    assert sandbox.stat("src/a").mtime_ns == (project / "src/a").stat().st_mtime_ns
    script = """./run\\ me; echo ' more' >>src/b; cat link
        python3 -c 'import os; print(os.getxattr("src/a", "user.note"))'"""
    assert sandbox.run_shell(script).stdout == "ran\nshared more\nb'\\xff'\n"
    assert create(layers=["project:v1"]).read_file("/home/me/project/link") == b"shared"


def test_the_same_input_gives_the_same_digest(client, project, tmp_path):
    def digest(source, **options):
        return client.build_layer(source, new_name(), **options).digest

    first = digest(project)
    assert digest(project) == first != digest(project, at="/other")
    entries = [file("b", b"2"), file("a", b"1")]
    (tmp_path / "plain").write_bytes(tar(*entries))
    (tmp_path / "packed").write_bytes(gzip.compress(tar(*entries[::-1])))
    assert digest(tmp_path / "plain") == digest(tmp_path / "packed")
    timeless = digest(project, mtime=0)
    os.utime(project / "src/a", (5, 5))
    assert digest(project) != first and digest(project, mtime=0) == timeless


def test_a_sandbox_keeps_what_it_resolved(client, create, build):
    build(file("tool", b"old"), name="toolkit:v1")
    [old] = [each.digest for each in client.list_layers() if each.name == "toolkit:v1"]
    running = create(layers=["toolkit:v1"])
    build(file("tool", b"new"), name="toolkit:v1")
    assert create(layers=["toolkit:v1"]).read_file("/tool") == b"new"
    assert create(layers=[old]).read_file("/tool") == b"old"
    client.remove_image("toolkit:v1")
    with pytest.raises(NotFound, match="toolkit:v1"):
        create(layers=["toolkit:v1"])
    assert running.read_file("/tool") == b"old"
    assert (running.info().layers, running.info().layer_digests) == (["toolkit:v1"], [old])


def test_deletions_reach_the_layers_below(create, build):
    lower = build(file("t/a"), file("t/d/x"))
    upper = build(file("t/.wh.a"), file("t/d/.wh..wh..opq"), file("t/d/y"), file("etc/.wh.issue"))
    shown = create(layers=[lower, upper]).run_shell("find /t /etc/issue").stdout
    assert shown == "/t\n/t/d\n/t/d/y\n"
    assert create(layers=[upper]).run_shell("ls -A /t").stdout == "d\n"


def test_directories_on_the_way_to_a_layer_keep_their_owner_and_mode(create, build):
    home = build(directory("home/me", uid=1000, gid=1000, mode=0o750))
    layers = [home, build(file("f"), at="/home/me/work"), build(file("f"), at="/tmp/x")]
    named = build(directory("root", mode=0o711))
    script = "stat -c '%a %u' /home/me /tmp /root; cat /home/me/work/f /tmp/x/f"
    result = create(layers=[*layers, named]).run_shell(script)
    assert (result.stdout, result.exit_code) == ("750 1000\n1777 0\n711 0\n", 0)


def test_a_layer_over_a_linked_directory_is_refused_with_the_remedy(create, build):
    with pytest.raises(InvalidArgument, match="'/bin', which would hide the link.*'/usr/bin'"):
        create(layers=[build(file("tool"), at="/bin")])
    sandbox = create(layers=[build(file("tool", b"ok"), at="/usr/bin"), build(symlink("l", "/"))])
    assert sandbox.exec(["/bin/cat", "/l/bin/tool"]).stdout == "ok"


def test_many_layers(create, build):
    names = [build(file(f"many/{number}")) for number in range(8)]
    assert len(create(layers=names).list_dir("/many")) == 8
    with pytest.raises(InvalidArgument, match="layers"):
        create(layers=[f"name-{number}" for number in range(200)])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"at": "relative"}, "absolute"),
        ({"at": "/proc/x"}, "mounts over it"),
        ({"owner": "me"}, "UID"),
        ({"owner": 2**31}, "2147483647"),
        ({"mtime": -1}, "mtime"),
        ({"name": "a b"}, "not an image name"),
        ({"name": f"sha256:{'0' * 64}"}, "is a digest"),
    ],
)
def test_a_bad_option_is_named(build, options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        build(file("f"), **options)


def test_bad_sources_store_nothing(client, build, project):
    before = client.list_layers()
    with pytest.raises(NotFound):
        client.build_layer(project / "missing", "bad")
    with pytest.raises(InvalidArgument, match="not a tar"):
        client.build_layer(project / "run me", "bad")
    with pytest.raises(InvalidArgument, match="whole root"):
        build(file(".wh..wh..opq"))
    (project / "src/.wh.name").touch()
    with pytest.raises(InvalidArgument, match="stands for a deletion"):
        client.build_layer(project, "bad")
    assert client.list_layers() == before


def test_bad_lists_of_layers(client):
    for layers, error in (("one", InvalidArgument), ([7], InvalidArgument), (["none"], NotFound)):
        with pytest.raises(error):
            client.run_container(DSecContainerRunArgs("debian", layers=layers))


def test_the_command_line(dsecctl, project):
    built = dsecctl("layer", "build", project, "cli:v1", "--at", "/w", "--json")
    digest = json.loads(built.stdout)["digest"]
    shutil.rmtree(project)
    assert dsecctl("run", "--layer", "cli:v1", "debian", "--", "/w/run me").stdout == "ran\n"
    assert "cli:v1\n" in dsecctl("layer", "ls", "-q").stdout
    assert "cli:v1" not in dsecctl("image", "ls").stdout
    shown = dsecctl("image", "inspect", "cli:v1").stdout
    assert digest in shown and "100%" in shown and "whole" in shown
    assert dsecctl("layer", "rm", "cli:v1").returncode == 0
    assert dsecctl("image", "gc", "--dry-run").stdout.startswith("Would free")
    gone = dsecctl("run", "--layer", "cli:v1", "debian", "--", "true")
    assert gone.returncode == 125 and "no image or layer 'cli:v1'" in gone.stderr
