"""Archives and bind mounts, through docker-py."""

import json
import os
import socket
import subprocess
import tarfile

import pytest
from docker.errors import APIError, NotFound

from support import images
from support.docker_api import docker_client, members_of
from support.trees import write_files

NOBODY = 65534


def shell(container, script):
    code, output = container.exec_run(["sh", "-c", script])
    assert code == 0, output
    return output.decode()


def test_an_archive_keeps_owners_modes_and_links_both_ways(engine):
    archive = images.tar(
        images.file("implied/own", b"old"),
        images.directory("d", uid=5, gid=6, mode=0o750),
        images.file("d/tool", b"x" * 3_000_000, uid=100_000, gid=8, mode=0o4755),
        images.hard_link("d/again", "d/tool"),
        images.symlink("d/link", "/etc/passwd", uid=9),
        images.entry("d/fifo", tarfile.FIFOTYPE),
        images.file("../../implied/own", b"new"),
    )
    container = engine.containers.create("debian", "stat -c %a:%u /tmp /tmp/implied")
    container.put_archive("/tmp", archive)
    container.start()
    assert container.wait()["StatusCode"] == 0
    assert container.logs() == b"1777:0\n755:0\n"

    pieces, described = container.get_archive("/tmp/d")
    found = members_of(pieces)
    assert (described["name"], described["mode"]) == ("d", 1 << 31 | 0o750)
    assert {name: (x.uid, x.gid, x.mode, x.type) for name, (x, _) in found.items()} == {
        "d": (5, 6, 0o750, tarfile.DIRTYPE),
        "d/tool": (100_000, 8, 0o4755, tarfile.REGTYPE),
        "d/again": (100_000, 8, 0o4755, tarfile.REGTYPE),
        "d/link": (9, 0, 0o777, tarfile.SYMTYPE),
        "d/fifo": (0, 0, 0o644, tarfile.FIFOTYPE),
    }
    assert found["d/again"][1] == b"x" * 3_000_000 and found["d/tool"][0].mtime == 1_600_000_000
    assert members_of(container.get_archive("tmp/implied/own")[0])["own"][1] == b"new"
    assert b"Linux" in members_of(container.get_archive("/proc/version")[0])["version"][1]


def test_an_archive_gives_no_owner_to_what_a_planted_link_leads_to(running):
    shell(running, "ln -s /root /tmp/tests")
    running.put_archive("/tmp", images.tar(images.directory("tests", uid=NOBODY)))
    assert shell(running, "stat -c %u:%a /root") == "0:700\n"


@pytest.mark.parametrize(
    ("path", "archive", "status"),
    [
        ("/absent", images.tar(images.file("a")), 404),
        ("/etc/passwd", images.tar(images.file("a")), 400),
        ("/tmp", b"not an archive", 400),
        ("/tmp", images.tar(images.file("a", bytes(9999)))[:2000], 400),
        ("/tmp", images.tar(images.symlink("a", "/etc"), images.file("a/b")), 400),
        ("/tmp", images.tar(images.entry("a", tarfile.CHRTYPE)), 501),
    ],
    ids=["absent", "a file", "no archive", "cut short", "through a link", "a device"],
)
def test_a_bad_archive_changes_nothing(running, path, archive, status):
    with pytest.raises(APIError) as raised:
        running.put_archive(path, archive)
    assert raised.value.status_code == status
    assert shell(running, "ls -A /tmp") == ""
    with pytest.raises(NotFound):
        running.get_archive("/absent")


def test_results_return_through_a_bound_directory(engine, tmp_path):
    files = {"work/in": "1", "work/gone/x": "", "work/kept": "k", "work/kind": "", "patch": "p"}
    write_files(tmp_path, files)
    before = (tmp_path / "work/kept").stat()
    script = """
        cd /etc/apt; ls | xargs; cat in /patch > out; rm -r gone kind; mkdir kind; ln -s /etc link
        cp -p in t; printf 2 > in; touch -r t in; rm t; printf q >> /patch; mkfifo fifo
    """
    volumes = [f"{tmp_path}/work:/etc/apt", f"{tmp_path}/patch:/patch", f"{tmp_path}/new:/new"]
    container = engine.containers.create(
        "debian", ["sh", "-ec", script], volumes=volumes, auto_remove=True
    )
    output = container.attach(stream=True)  # After the start, it might have removed itself.
    container.start()
    assert b"".join(output) == b"gone in kept kind\n"
    assert container.wait()["StatusCode"] == 0
    work = tmp_path / "work"
    assert sorted(os.listdir(work)) == ["in", "kept", "kind", "link", "out"]
    texts = [each.read_text() for each in (work / "in", work / "out", tmp_path / "patch")]
    assert texts == ["2", "1p", "pq"] and (work / "kind").is_dir() and (tmp_path / "new").is_dir()
    assert (work / "kept").stat().st_ino == before.st_ino


def test_each_exec_sees_the_hosts_changes_and_passes_its_own_on(engine, tmp_path):
    write_files(tmp_path, {"rw/a": "1", "ro/b": "2"})
    volumes = [f"{tmp_path}/rw:/rw", f"{tmp_path}/ro:/ro:ro"]
    container = engine.containers.run("debian", "sleep 99", volumes=volumes, detach=True)
    (tmp_path / "rw/a").rename(tmp_path / "rw/moved")
    assert (
        shell(container, "ls /rw; cat /ro/b > /rw/c; touch /ro/x 2>&- || echo no") == "moved\nno\n"
    )
    assert (tmp_path / "rw/c").read_text() == "2"
    image = container.commit()
    assert engine.containers.run(image, "find /ro /rw") == b"/ro\n/rw\n"
    engine.images.remove(image.id)

    with pytest.raises(APIError, match="501.*which is running"):
        engine.containers.run("debian", "true", volumes=[f"{tmp_path}:/all"])
    (tmp_path / "ro/b").write_text("changed")
    with pytest.raises(APIError, match="501.*read-only mount"):
        container.exec_run("true")


def test_a_file_that_both_sides_change_gives_no_exit_code(engine, tmp_path):
    write_files(tmp_path, {"file": "first"})
    command = ["sh", "-c", "echo inside > /work/file; echo up; exec sleep 99"]
    container = engine.containers.run("debian", command, volumes=[f"{tmp_path}:/work"], detach=True)
    next(container.logs(stream=True))
    (tmp_path / "file").write_text("outside")
    container.stop()
    with pytest.raises(APIError, match="500.*cannot merge"):
        container.wait()
    assert (tmp_path / "file").read_text() == "outside"
    assert members_of(container.get_archive("/work/file")[0])["file"][1] == b"inside\n"


def test_a_link_from_a_container_leads_no_later_write_elsewhere(engine, tmp_path):
    write_files(tmp_path, {"work/d/file": "", "outside/file": "mine"})
    volumes = [f"{tmp_path}/work:/work"]
    container = engine.containers.run("debian", "sleep 99", volumes=volumes, detach=True)
    shell(container, f"rm -r /work/d; ln -s {tmp_path}/outside /work/d")
    shell(container, "rm /work/d; mkdir /work/d; echo theirs > /work/d/file")
    assert (tmp_path / "work/d/file").read_text() == "theirs\n"
    assert (tmp_path / "outside/file").read_text() == "mine"


def test_a_socket_cannot_be_bound(engine, client, tmp_path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "s"))
    for source in (tmp_path, tmp_path / "s"):
        with pytest.raises(APIError, match="501.*is a socket"):
            engine.containers.create("debian", "true", volumes=[f"{source}:/x"])
    assert client.list() == []


def test_a_client_of_the_node_has_only_its_own_rights(new_node, scratch):
    top = write_files(scratch(), {"private/secret": "", "public/roots": "root's", "own/a": ""})
    (top / "private").chmod(0o700)
    os.chown(top / "own", NOBODY, NOBODY)
    node = new_node(docker_socket=(path := top / "docker.sock"), group=4242)

    def ask(method, route, body="{}", groups=(4242,)):
        command = [
            "curl",
            "-s",
            "--unix-socket",
            path,
            "-X",
            method,
            "-d",
            body,
            f"http://x{route}",
        ]
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": groups}
        return subprocess.run(command, capture_output=True, text=True, **user).stdout

    def run(name, host_config):
        body = json.dumps(
            {"Image": "debian", "Cmd": ["touch", "/x/new"], "HostConfig": host_config}
        )
        answer = ask("POST", f"/containers/create?name={name}", body)
        if "Id" in answer:
            answer = ask("POST", f"/containers/{name}/start")
        return answer or ask("POST", f"/containers/{name}/wait")

    def bind(name):
        return run(name, {"Binds": [f"{top / name}:/x"]})

    with docker_client(path) as engine:
        engine.containers.create("debian", "true", name="roots", volumes=[f"{top}/private:/x"])
        assert "another user's bind mounts" in ask("POST", "/containers/roots/start")
        assert bind("own") == '{"StatusCode": 0}\n' and (top / "own/new").stat().st_uid == NOBODY
        assert "Permission denied" in bind("private")
        assert "Permission denied" in bind("public") and os.listdir(top / "public") == ["roots"]
        assert "only root can" in run("port", {"PortBindings": {"80/tcp": [{"HostPort": "80"}]}})
        assert ask("GET", "/_ping", groups=()) == ""
        path.chmod(0o666)
        assert "only root and" in ask("GET", "/_ping", groups=())
    assert node.client.list() == []


def test_a_container_that_moves_a_bind_away_deletes_nothing(engine, tmp_path):
    write_files(tmp_path, {"file": "kept"})
    volumes = [f"{tmp_path}:/top/my work"]
    container = engine.containers.run("debian", "sleep 99", volumes=volumes, detach=True)
    assert b"busy" in container.exec_run("mv '/top/my work' /top/old").output
    with pytest.raises(APIError, match="500.*has moved or replaced"):
        shell(container, "mv /top /old; mkdir -p '/top/my work'")
    assert (tmp_path / "file").read_text() == "kept"


def test_changes_that_cannot_be_copied_are_never_lost_in_silence(engine, tmp_path):
    write_files(tmp_path, {"file": "first"})
    command = ["sh", "-c", "echo inside > /work/file; echo up; exec sleep 99"]
    container = engine.containers.run("debian", command, volumes=[f"{tmp_path}:/work"], detach=True)
    next(container.logs(stream=True))
    (tmp_path / "file").write_text("outside")
    with pytest.raises(APIError, match="501.*cannot merge"):
        container.exec_run("true")
    with pytest.raises(APIError, match="500.*a second removal"):
        container.remove(force=True)
    assert members_of(container.get_archive("/work/file")[0])["file"][1] == b"inside\n"
    container.remove(force=True)


def test_a_path_too_long_to_copy_spoils_only_its_own_container(engine, tmp_path):
    script = "cd /work; for i in {1..17}; do mkdir $0; cd $0; done"
    options = {"volumes": [f"{tmp_path}:/work"], "detach": True, "auto_remove": True}
    container = engine.containers.run("debian", ["bash", "-c", script, "x" * 255], **options)
    with pytest.raises(APIError, match="500.*too long"):
        container.wait()
    assert [each["Id"] for each in engine.api.containers(all=True)] == [container.id]
    container.remove()


def test_the_directories_above_a_bind_keep_their_modes(engine, tmp_path):
    volumes = [f"{tmp_path}:/tmp/work"]
    assert engine.containers.run("debian", "stat -c %a /tmp", volumes=volumes) == b"1777\n"
