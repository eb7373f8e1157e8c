"""Tests reading and writing single files in a sandbox."""

import errno
import os

import pytest


@pytest.mark.parametrize("size", [0, 5, 262_144, 262_145, 20 << 20])
def test_round_trip(sandbox, size):
    data = os.urandom(size)
    sandbox.write_file("/new/directories/file", data)
    assert sandbox.read_file("/new/directories/file") == data
    assert (
        sandbox.exec(["stat", "-c", "%s %a %U", "/new/directories/file"]).stdout
        == f"{size} 644 root\n"
    )


def test_paths_are_relative_to_the_workdir_and_need_not_be_text(create):
    sandbox = create(workdir="/work")
    sandbox.write_file(b"odd \xff\n$name", "€")
    assert sandbox.run_shell("cat /work/odd*").stdout == "€"
    assert sandbox.read_file("../work/odd \udcff\n$name") == "€".encode()


def test_a_tilde_is_the_home_of_the_calls_user(create, tmp_path):
    sandbox = create(workdir="/work")
    sandbox.run_shell("useradd -md /srv/ada/ ada")
    sandbox.write_file("~/a", "root's")
    sandbox.write_file("~/deep/a", "ada's", user="ada")
    assert sandbox.run_shell("cat /root/a /srv/ada/deep/a").stdout == "root'sada's"
    assert sandbox.read_file("~/deep/a", user="ada") == b"ada's"
    assert sandbox.stat("~", user="ada").uid == sandbox.stat("/srv/ada").uid
    sandbox.download("~/deep", tmp_path / "copy", user="ada")
    sandbox.upload(tmp_path / "copy", "~/copy")
    assert [each.name for each in sandbox.list_dir("~/copy")] == ["a"]
    assert sandbox.run_shell("pwd", cwd="~/deep", user="ada").stdout == "/srv/ada/deep\n"
    assert sandbox.session(cwd="~").run_shell("pwd").stdout == "/root\n"
    sandbox.remove("~", user="0", recursive=True)
    with pytest.raises(FileNotFoundError, match="~/a"):
        sandbox.read_file("~/a")
    with pytest.raises(OSError, match="too long"):
        sandbox.read_file("~" + "/a" * 2047)

    for name in ("./~", "~ada", "~$draft"):
        sandbox.write_file(name, "")
    assert [each.name for each in sandbox.list_dir("/work")] == ["~", "~$draft", "~ada"]


def test_a_tilde_follows_the_variable_home_as_a_shell_does(create):
    sandbox = create(env={"HOME": "/srv"})
    sandbox.write_file("~/a", "found")
    assert sandbox.run_shell("cat ~/a; pwd", cwd="~").stdout == "found/srv\n"
    assert sandbox.run_shell("pwd", cwd="~/tmp", env={"HOME": "/"}).stdout == "/tmp\n"


def test_a_write_keeps_the_owner_mode_and_links(sandbox):
    sandbox.run_shell(
        "cd /srv; echo old | tee a b; chown 7:8 a; chmod 750 a; ln -s a soft; ln b hard"
    )
    for path in ("/srv/soft", "/srv/b", "/etc/hosts"):
        sandbox.write_file(path, "new ")
    shown = sandbox.run_shell("cd /srv; cat a hard /etc/hosts; stat -c '%u:%g %a' a; ls -A")
    assert shown.stdout.split() == ["new", "new", "new", "7:8", "750", "a", "b", "hard", "soft"]


def test_mode_and_replacing_a_running_program(sandbox):
    sandbox.run_shell(
        "cp /bin/sleep /tmp/a; ln /tmp/a /tmp/run; /tmp/run 900 & until pgrep -x run; do :; done"
    )
    sandbox.write_file("/tmp/run", "#!/bin/sh\necho replaced", mode=0o700)
    assert sandbox.run_shell("/tmp/run; stat -c %a /tmp/run").stdout == "replaced\n700\n"


@pytest.mark.representative
def test_access_is_the_asking_users(sandbox):
    with pytest.raises(PermissionError):
        sandbox.read_file("/etc/shadow", user="nobody")
    for path in ("/etc/passwd", "/etc/new"):
        with pytest.raises(PermissionError):
            sandbox.write_file(path, "x", user="nobody")
    sandbox.write_file("/tmp/made/mine", "x", user="nobody")
    assert sandbox.run_shell("stat -c %U /tmp/made /tmp/made/mine").stdout == "nobody\nnobody\n"
    assert sandbox.read_file("/etc/shadow").startswith(b"root:")


@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("/missing", FileNotFoundError),
        ("", FileNotFoundError),
        ("/etc", IsADirectoryError),
        ("/etc/passwd/x", NotADirectoryError),
    ],
)
def test_errors_are_the_usual_ones(sandbox, path, error):
    with pytest.raises(error) as raised:
        sandbox.read_file(path)
    assert raised.value.filename == path
    if path != "/missing":
        with pytest.raises(error):
            sandbox.write_file(path, bytes(5 << 20))


@pytest.mark.parametrize("path", ["/tmp/fifo", "/dev/zero"])
def test_fifos_and_devices_cannot_hang_a_call(sandbox, path):
    sandbox.run_shell("mkfifo /tmp/fifo")
    with pytest.raises(OSError, match="FIFO"):
        sandbox.read_file(path)
    with pytest.raises(OSError, match="FIFO"):
        sandbox.write_file(path, "x")


def test_a_huge_file_is_refused(sandbox):
    sandbox.run_shell("truncate -s 1T /tmp/huge; echo 123 > /tmp/small")
    for path, options in (("/tmp/huge", {}), ("/tmp/small", {"max_bytes": 3})):
        with pytest.raises(OSError) as raised:
            sandbox.read_file(path, **options)
        assert raised.value.errno == errno.EFBIG


def test_files_in_proc(sandbox):
    assert sandbox.read_file("/proc/sys/kernel/ostype") == b"Linux\n"
    assert b"local_address" in sandbox.read_file("/proc/net/tcp")
    assert b" /dev/shm " in sandbox.read_file("/proc/mounts")


def test_a_write_keeps_extended_attributes(sandbox):
    sandbox.run_shell("""python3 -c 'import os; os.setxattr("/etc/issue", "user.a", b"1")'""")
    sandbox.write_file("/etc/issue", "new")
    code = 'import os; print(os.getxattr("/etc/issue", "user.a"))'
    assert sandbox.exec(["python3", "-c", code]).stdout == "b'1'\n"


def test_a_failed_write_leaves_the_old_file_whole(create):
    sandbox = create(shm_size_mb=1)
    sandbox.write_file("/dev/shm/file", "old")
    with pytest.raises(OSError) as raised:
        sandbox.write_file("/dev/shm/file", bytes(8 << 20))
    assert raised.value.errno == errno.ENOSPC
    assert sandbox.run_shell("cat /dev/shm/file; ls -A /dev/shm").stdout == "oldfile\n"


@pytest.mark.parametrize("target", ["/proc/self/maps", "/proc/$PPID/comm", "/proc/1/task/1/fd/0"])
def test_a_planted_link_does_not_lead_a_file_call_into_aether(sandbox, target):
    sandbox.run_shell(f"ln -s {target} /tmp/report")
    with pytest.raises(OSError) as raised:
        sandbox.read_file("/tmp/report")
    assert raised.value.errno in (errno.EACCES, errno.ELOOP)


def test_file_calls_and_stop_work_after_everything_is_deleted(create):
    sandbox, neighbour = create(), create()
    sandbox.run_shell("rm -rf --no-preserve-root / 2> /dev/null")
    assert sandbox.run_shell("true").exit_code == 127
    sandbox.write_file("/still/here", "yes")
    assert sandbox.read_file("/still/here") == b"yes"
    sandbox.stop()
    assert neighbour.run_shell("echo fine").stdout == "fine\n"
