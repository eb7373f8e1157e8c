"""Tests the run argument `mounts`: a tmpfs, and the volumes that a group shares."""

import os

import pytest

from libdsec import InvalidArgument, SandboxEnded, Unsupported
from support.disks import node_on_a_small_disk
from support.nodes import wait_until

DATA = {"type": "volume", "name": "data", "target": "/data"}


def output(sandbox, script, **options):
    return sandbox.run_shell(script, check=True, **options).stdout


def volumes_on(node):
    return [*node.state.glob("containers/sandboxes/*.volume"), *node.state.glob("trash/*")]


def test_a_tmpfs_has_its_size_mode_and_owner(create):
    small = {"size_mb": 2, "mode": 0o750, "uid": 7, "gid": 8, "noexec": True}
    mounts = [{"type": "tmpfs", "target": each} for each in ("/var/run/inner", "/run", "/tmp")]
    sandbox = create(mounts=[*mounts, {"type": "tmpfs", "target": "/new/small", **small}])
    described = output(sandbox, "stat -c '%a %u %g' /new/small /tmp; stat -fc %T /run/inner")
    assert described == "750 7 8\n1777 0 0\ntmpfs\n"
    assert sandbox.run_shell("cp /bin/true /new/small; /new/small/true").exit_code == 126
    assert "No space" in sandbox.run_shell("head -c 3M /dev/zero >/new/small/big").stderr
    output(sandbox, "cp /bin/true /tmp; /tmp/true; touch /on-disk")
    with sandbox.fork(1)[0] as fork:
        assert output(fork, "ls /on-disk; ls /tmp; stat -fc %T /tmp") == "/on-disk\ntmpfs\n"
    with pytest.raises(InvalidArgument, match="cannot have the mount at '/tmp'"):
        sandbox.verify("true", paths=["/tmp/true"])
    assert sandbox.verify("test -e /on-disk", paths=["/on-disk", "/new"]).exit_code == 0


def test_a_mount_can_lie_in_one_that_is_read_only(create):
    inner = {"type": "tmpfs", "target": "/data/inner"}
    sandbox = create(group="nested", mounts=[DATA | {"read_only": True}, inner])
    assert output(sandbox, "touch /data/inner/x; touch /data/x 2>&- || ls /data") == "inner\n"


def test_an_agent_cannot_choose_where_its_forks_mounts_go(create):
    sandbox = create(mounts=[{"type": "tmpfs", "target": "/a/b"}])
    output(sandbox, "mv /a /moved; ln -s /etc /a")
    with pytest.raises(InvalidArgument, match="nothing can be mounted at '/a/b'"):
        sandbox.fork(1)


def test_a_group_shares_a_volume_until_its_last_user_has_gone(new_node):
    node = new_node()
    one = node.run(group="g", mounts=[DATA])
    other = node.run(group="g", mounts=[DATA | {"target": "/seen", "read_only": True}])
    output(one, "echo first > /data/file; chown 12:100000 /data/file")
    assert output(other, "cat /seen/file; stat -c %u:%g /seen/file") == "first\n12:100000\n"
    assert "Read-only" in other.run_shell("touch /seen/file").stderr
    for stranger in ({"group": "h"}, {"group": "g", "job": "another"}):
        with node.run(mounts=[DATA], **stranger) as sandbox:
            assert output(sandbox, "ls /data") == ""
    with pytest.raises(Unsupported, match="cannot be forked"):
        one.fork(1)
    with pytest.raises(InvalidArgument, match="cannot have the mount at '/data'"):
        one.verify("true", paths=["/data/file"])

    node.restart()
    one, other = (node.client.attach(each.id) for each in (one, other))
    one.stop()
    with node.run(group="g", mounts=[DATA]) as third:
        output(third, "echo second >> /data/file")
    assert output(other, "cat /seen/file") == "first\nsecond\n"
    other.stop()
    wait_until(lambda: not volumes_on(node))
    with node.run(group="g", mounts=[DATA]) as later:
        assert output(later, "ls /data") == ""


def test_the_first_image_with_files_there_fills_a_volume(client, create):
    empty = create(group="filled", mounts=[DATA])
    output(empty, "echo mine > /data/taken; ln -s /etc /data/trap")
    with create() as source:
        script = """
            mkdir -p /data/trap /data/sub; cd /data; touch taken trap/planted; echo x > sub/a
            ln sub/a b; ln -s /etc/passwd link; mkfifo fifo; chown -h 5:6 . sub b link; chmod 4711 b
        """
        output(source, script)
        source.pack_diff("with-data")
    filled = create("with-data", group="filled", mounts=[DATA])
    script = "cd /data; cat taken b; stat -c '%n %u:%g %a %h' . sub b link; readlink link trap"
    expected = "mine\nx\n. 0:0 755 3\nsub 5:6 755 2\nb 5:6 4711 2\nlink 5:6 777 1\n"
    assert output(empty, script) == expected + "/etc/passwd\n/etc\n"
    assert not os.path.exists("/etc/planted")
    assert output(create("with-data", group="alone", mounts=[DATA]), "stat -c %u /data") == "5\n"
    output(filled, "rm /data/b")
    assert create("with-data", group="filled", mounts=[DATA]).run_shell("ls /data/b").exit_code
    with pytest.raises(InvalidArgument, match="mounted at '/data/trap/x'"):
        create(group="filled", mounts=[DATA, {"type": "tmpfs", "target": "/data/trap/x"}])
    client.remove_image("with-data")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"mounts": [DATA]}, "needs a group"),
        ({"mounts": [{"type": "bind", "target": "/x"}]}, "type must be one of"),
        ({"mounts": [{"type": "tmpfs", "target": "x"}]}, "does not start with /"),
        ({"mounts": [{"type": "tmpfs", "target": "/x", "size": 1}]}, "has no 'size'"),
        ({"mounts": [{"type": "tmpfs", "target": "/x", "mode": "1,uid=0"}]}, "whole number"),
        ({"mounts": [{"type": "tmpfs", "target": "/x/../proc/1"}]}, "nothing can be mounted"),
        ({"mounts": [{"type": "tmpfs", "target": "/etc"}]}, "nothing can be mounted"),
        ({"mounts": [{"type": "tmpfs", "target": "/etc/passwd"}]}, "is a file"),
        ({"mounts": [{"type": "own", "target": "/none"}]}, "its layers lack"),
        ({"mounts": [{"type": "tmpfs", "target": x} for x in ("/run", "/var/run")]}, "twice"),
        (
            {"mounts": [DATA | {"target": "/usr"}], "group": "g", "hidden_paths": ["/bin/ls"]},
            "overlaps the guarded '/usr/bin/ls'",
        ),
    ],
)
def test_bad_mounts_are_refused(create, args, cause):
    with pytest.raises(InvalidArgument, match=cause):
        create(**args)


@pytest.mark.slow
@pytest.mark.parametrize("hiding", ["true", "rm /data/fill"])
def test_filling_the_disk_through_a_volume_is_the_agents_fault(scratch, start_node, hiding):
    with node_on_a_small_disk(scratch(), start_node) as node:
        reader = node.run(group="g", mounts=[DATA | {"read_only": True}])
        hog = node.run(group="g", mounts=[DATA], disk_limit_mb=8)
        script = f"exec 3>/data/fill; {hiding}; while head -c 10M /dev/zero >&3; do sleep .02; done"
        with pytest.raises(SandboxEnded) as raised:
            hog.run_shell(script)
        assert (raised.value.reason, raised.value.fault) == ("disk_full", "agent")
        assert reader.info().fault == "agent"
        node.wait_for_cleanup()
        node.run()
