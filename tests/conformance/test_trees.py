"""Tests uploading, downloading, listing and removing trees of files."""

import errno
import os
import stat

import pytest

from libdsec import InvalidArgument

ODD = os.fsdecode(b"caf\xe9\n*")


def shape(top):
    found = {}
    for path in [top, *top.rglob("*")]:
        info = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(info.st_mode) else None
        link = os.readlink(path) if path.is_symlink() else None
        found[path.relative_to(top)] = (info.st_mode, content, link or info.st_mtime_ns)
    return found


@pytest.fixture
def tree(tmp_path):
    top = tmp_path / "tree"
    (top / "empty").mkdir(parents=True)
    (top / "a directory/locked").mkdir(parents=True)
    (top / "a directory/locked/name with spaces").write_bytes(os.urandom(3 << 20))
    (top / "a directory/locked").chmod(0o555)
    (top / "script").write_text("#!/bin/sh\necho ran")
    (top / "script").chmod(0o755)
    (top / ODD).write_bytes(b"")
    (top / "link").symlink_to("script")
    (top / "dangling").symlink_to("/no/such/place")
    os.utime(top / "script", ns=(0, -1_500_000_001))
    return top


@pytest.mark.parametrize("user", ["root", "nobody"])
def test_trees_keep_their_shape(sandbox, tree, tmp_path, user):
    sent = sandbox.upload(tree, "/tmp/new/parents/copy", user=user)
    assert (sent.entries, sent.bytes, sent.skipped) == (9, (3 << 20) + 18, [])
    result = sandbox.run_shell(
        "copy/link; find . -printf '%u\\n' | sort -u", cwd="/tmp/new/parents"
    )
    assert result.stdout == f"ran\n{user}\n"
    assert sandbox.download("/tmp/new/parents/copy", tmp_path / "x/y", user=user) == sent
    assert shape(tmp_path / "x/y") == shape(tree)


def test_the_calls_need_no_program(sandbox, tree, tmp_path):
    sandbox.run_shell("rm -rf --no-preserve-root /")
    sandbox.upload(tree, "/t")
    sandbox.download("/t", tmp_path / "back")
    assert shape(tmp_path / "back") == shape(tree)
    sandbox.remove("/t", recursive=True)
    assert "t" not in [each.name for each in sandbox.list_dir("/")]


@pytest.mark.representative
def test_one_file_and_one_link(sandbox, tree, tmp_path):
    sandbox.upload(tree / "link", f"deep/{ODD}")
    sandbox.upload(tree / "link", "/deep/kept", follow_symlinks=False)
    assert [(each.name, each.type, each.link_target) for each in sandbox.list_dir("/deep")] == [
        (ODD, "file", None),
        ("kept", "symlink", "script"),
    ]
    sandbox.download(f"/deep/{ODD}", tmp_path / ODD)
    assert os.access(tmp_path / ODD, os.X_OK)
    sandbox.download("/deep/kept", tmp_path / "kept", follow_symlinks=False)
    assert os.readlink(tmp_path / "kept") == "script"
    sandbox.download("/proc/version", tmp_path / "version")
    assert (tmp_path / "version").read_text().startswith("Linux")


def test_a_directory_that_exists_is_added_to(sandbox, tree, tmp_path):
    sandbox.run_shell("cd /tmp; echo old >mine; echo old >link; ln -s mine script; mkfifo dangling")
    for _ in range(2):
        sandbox.upload(tree, "/tmp/")
    assert sandbox.run_shell("cd /tmp; cat mine; ./link; stat -c %a .").stdout == "old\nran\n1777\n"
    (tmp_path / "bin").mkdir()
    (tree / "script").rename(tmp_path / "bin/new")
    sandbox.upload(tmp_path / "bin", "/bin")
    assert sandbox.run_shell("/usr/bin/new").stdout == "ran\n"


def test_errors_name_the_path(sandbox, tree, tmp_path):
    sandbox.run_shell("mkdir -p /t/script /t/in; install -m 600 /dev/null /t/in/secret")
    for call, error, filename in [
        (lambda: sandbox.upload(tree, "/t"), IsADirectoryError, "/t/script"),
        (lambda: sandbox.upload(tree, "/root/x", user="nobody"), PermissionError, "/root/x"),
        (lambda: sandbox.upload(tree / "script", "/t"), IsADirectoryError, "/t"),
        (lambda: sandbox.upload(tree / "no", "/t"), FileNotFoundError, str(tree / "no")),
        (lambda: sandbox.download("/no", tmp_path / "no/no"), FileNotFoundError, "/no"),
        (
            lambda: sandbox.download("/t", tmp_path / "t", user="nobody"),
            PermissionError,
            "/t/in/secret",
        ),
        (lambda: sandbox.download("/etc/passwd", tmp_path), IsADirectoryError, str(tmp_path)),
    ]:
        with pytest.raises(error) as raised:
            call()
        assert raised.value.filename == filename
    assert not (tmp_path / "no").exists()
    with pytest.raises(InvalidArgument, match="no user"):
        sandbox.upload(tree, "/t", user="nosuch")


def test_a_failed_copy_leaves_the_old_file_whole(create, tree, tmp_path):
    sandbox = create(shm_size_mb=1)
    sandbox.run_shell("cd /dev/shm; echo old >file; echo old >linked; ln linked other")
    for name in ("file", "linked"):
        with pytest.raises(OSError, match="No space"):
            sandbox.upload(tree / "a directory/locked/name with spaces", f"/dev/shm/{name}")
    assert (
        sandbox.run_shell("cd /dev/shm; ls -A; cat *").stdout
        == "file\nlinked\nother\n" + "old\n" * 3
    )

    with pytest.raises(OSError, match="No space"):
        sandbox.upload(tree, "/dev/shm/new/tree/")
    assert sandbox.stat("/dev/shm/new/tree/a directory").mode == 0o755

    (tmp_path / "out").mkdir()
    (tmp_path / "out/file").write_text("old")
    with pytest.raises(OSError, match="Larger than the limit"):
        sandbox.download("/proc/kallsyms", tmp_path / "out/file", max_bytes=600_000)
    assert [(each.name, each.read_text()) for each in (tmp_path / "out").iterdir()] == [
        ("file", "old")
    ]


def test_a_download_cannot_write_outside_its_target(sandbox, tmp_path):
    outside, target = tmp_path / "outside", tmp_path / "target"
    outside.mkdir()
    (outside / "file").write_text("untouched")
    sandbox.run_shell(f"mkdir /t; ln -s {outside} /t/directory; ln -s {outside}/file /t/file")
    sandbox.download("/t", target)
    sandbox.run_shell(
        "cd /t; rm *; mkdir directory; echo new | tee file directory/file; chmod 4755 file"
    )
    for name in ("file", "directory"):
        with pytest.raises(FileExistsError, match="left alone"):
            sandbox.download(f"/t/{name}", target / name)
    sandbox.download("/t", target)
    assert (outside / "file").read_text() == "untouched"
    assert (target / "directory/file").read_text() == (target / "file").read_text() == "new\n"
    assert stat.S_IMODE((target / "file").stat().st_mode) == 0o755


@pytest.mark.capability("image")  # where aether is process 1
def test_nothing_can_hang_a_download(sandbox, tmp_path):
    script = """mkdir /t /deep; cd /t; mkfifo fifo; ln -s /dev/zero zero; ln -s . loop
        python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("socket")'
        while echo more; do :; done >growing &
        truncate -s 1T /sparse; cd /deep; mkdir -p $(printf 'd/%.0s' {1..300})"""
    sandbox.run_shell(script)
    assert sorted(sandbox.download("/t", tmp_path / "t").skipped) == ["fifo", "socket"]
    assert "null" in sandbox.download("/dev", tmp_path / "dev").skipped
    for remote, number in [
        ("/t/fifo", errno.EINVAL),
        ("/t/zero", errno.EINVAL),
        ("/sparse", errno.EFBIG),
        ("/deep", errno.ENAMETOOLONG),
        ("/proc/1/task/1/fd", errno.EACCES),
    ]:
        with pytest.raises(OSError) as raised:
            sandbox.download(remote, tmp_path / f"copy-{number}")
        assert raised.value.errno == number
    for call in (
        sandbox.list_dir,
        lambda path, **limit: sandbox.download(path, tmp_path / "e", **limit),
    ):
        with pytest.raises(OSError, match="More entries"):
            call("/etc", max_entries=5)


def test_an_upload_skips_special_files(sandbox, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    assert sandbox.upload(tmp_path, "/t").skipped == ["fifo"]
    with pytest.raises(OSError, match="FIFO"):
        sandbox.upload(tmp_path / "fifo", "/t/fifo")


def test_stat_and_list_dir(create):
    sandbox = create(workdir="/t")
    sandbox.run_shell("printf abc >f; chown 5:6 f; chmod 4750 f; touch -d @7.5 f")
    sandbox.run_shell("ln -s f l; mkfifo p; mkdir -m 700 d")
    info = sandbox.stat("l")
    assert (info.name, info.type, info.size, info.mode) == ("l", "file", 3, 0o4750)
    assert (info.uid, info.gid, info.mtime) == (5, 6, 7.5)
    listed = sandbox.list_dir()
    assert [each.type for each in listed] == ["directory", "file", "symlink", "fifo"]
    assert listed[2] == sandbox.stat("/t/l", follow_symlinks=False)
    assert sandbox.stat("/dev/null").type == "device" and sandbox.stat("/").is_dir
    for call, error in [
        (lambda: sandbox.stat("missing"), FileNotFoundError),
        (lambda: sandbox.list_dir("p"), NotADirectoryError),
        (lambda: sandbox.list_dir("d", user="nobody"), PermissionError),
        (lambda: sandbox.stat("d/x", user="nobody"), PermissionError),
    ]:
        with pytest.raises(error):
            call()


@pytest.mark.capability("image")  # where aether is process 1
def test_aethers_descriptors_are_not_listed(sandbox):
    with pytest.raises(PermissionError):
        sandbox.list_dir("/proc/thread-self/fd")
    with pytest.raises(PermissionError):
        sandbox.stat("/proc/1/task/1/fd/5", follow_symlinks=False)


def test_remove(sandbox):
    deep = "import os\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')\n"
    deep += "open('f', 'wb').write(bytes(50 << 20))"
    sandbox.run_shell("mkdir -p /t/empty; cd /t; ln -s /etc link; ln -s /etc other")
    sandbox.exec(["python3", "-c", deep], cwd="/t")
    sandbox.exec(["sync", "-f", "/t"])  # a guest's cache is not on its disk
    assert sandbox.stats().disk_bytes > 50 << 20
    with pytest.raises(PermissionError):
        sandbox.remove("/t/link", user="nobody")
    with pytest.raises(OSError, match="not empty"):
        sandbox.remove("/t")
    for path in ("/", "/t/.."):
        with pytest.raises(OSError, match="Invalid argument"):
            sandbox.remove(path, recursive=True)
    sandbox.remove("/t/link/", recursive=True)
    sandbox.remove("/t/empty")
    sandbox.remove("/t", recursive=True)
    with pytest.raises(FileNotFoundError):
        sandbox.remove("/t")
    sandbox.remove("/t", missing_ok=True)
    assert sandbox.stat("/etc/passwd").size
