"""What a sandbox has changed, while it runs and from the disk that it leaves."""

import os
import subprocess
import time

import pytest

from libdsec import DSecMicroVMRunArgs, NotFound, SandboxEnded, Unsupported
from support.nodes import wait_until


def kinds(changes):
    return {each.path: each.kind for each in changes}


def test_a_diff_lists_exactly_what_has_changed(sandbox):
    assert sandbox.diff() == []
    script = """
        echo x >> /etc/passwd; chmod 600 /etc/group; touch /etc/fstab; rm /etc/issue
        mkdir /new; ln -s /etc /new/link; printf x > /new/$'\\xff'; mv /etc/skel /etc/moved
    """
    sandbox.run_shell(script, check=True)
    found = kinds(sandbox.diff())
    moved = {path for path in found if path.startswith("/etc/moved")}
    assert "/etc/moved/.profile" in moved
    assert found == {
        "/etc/passwd": "changed",
        "/etc/group": "changed",
        "/etc/issue": "deleted",
        **dict.fromkeys(["/new", "/new/link", "/new/\udcff", *moved], "added"),
        **{each.replace("moved", "skel"): "deleted" for each in moved},
    }
    assert kinds(sandbox.diff(paths=["/new/link", "/etc/issue", "/absent"])) == {
        "/etc/issue": "deleted",
        "/new/link": "added",
    }
    [fork] = sandbox.fork(1)
    with fork:
        assert kinds(fork.diff()) == found


def test_git_applies_a_patch(create, dsecctl, tmp_path):
    maker = create()
    maker.run_shell("mkdir /w; cd /w; seq 50 > a; printf old > b; echo c > c; echo d > d; touch e")
    maker.download("/w", tmp_path / "w")
    agent = create(maker.pack_diff("with-files").name)
    script = """
        cd /w; sed -i s/25/x/ a; printf 'new\\r\\n\\xff' > b; rm c; ln -sf a d; chmod +x e
        echo odd > $'a "name"\\n\\e[31m'; touch empty; echo x > 'two words'
    """
    agent.run_shell(script, check=True)
    patch = dsecctl("diff", "--patch", agent.id, "/w", text=False)
    subprocess.run(["git", "apply"], input=patch, cwd=tmp_path, check=True)
    agent.download("/w", tmp_path / "wanted")
    subprocess.run(["diff", "-r", "--no-dereference", "w", "wanted"], cwd=tmp_path, check=True)
    assert os.access(tmp_path / "w/e", os.X_OK)
    assert 'A /w/a "name"\\n\\x1b[31m\n' in dsecctl("diff", agent.id)
    agent.write_file("/w/a", b"\0")
    assert agent.diff(["/w/a"], patch=True)[0].patch.endswith("a/w/a and b/w/a differ\n")


def test_a_very_deep_tree_does_not_hide_the_other_changes(sandbox):
    sandbox.exec(["bash", "-c", "touch /z; for i in {1..20}; do mkdir $0; cd $0; done", "x" * 255])
    assert kinds(sandbox.diff())["/z"] == "added"


@pytest.mark.parametrize(
    ("keep_disk", "grade", "is_kept"),
    [
        ("never", "exit 1", False),
        ("failed", "exit 1", True),
        ("failed", -1, True),
        ("failed", "true", False),
        ("failed", None, False),
        ("always", None, True),
    ],
)
def test_which_disks_are_kept(create, client, keep_disk, grade, is_kept):
    agent = create(keep_disk=keep_disk)
    agent.write_file("/work", "")
    if isinstance(grade, str):
        agent.verify(grade, paths=["/srv"])
    elif grade:
        agent.record_reward(grade)
    agent.stop()
    assert client.summary(agent.id).has_kept_disk == is_kept
    if is_kept:
        assert kinds(agent.diff()) == {"/work": "added"}
    else:
        with pytest.raises(SandboxEnded, match="its disk is not kept"):
            agent.diff()


@pytest.mark.parametrize("disk_limit_mb", [None, 64])
def test_a_kept_disk_can_be_forked_and_copied_from(
    create, client, dsecctl, job, tmp_path, disk_limit_mb
):
    secret = "a-secret-of-the-trainer"
    settings = {"secrets": [secret], "env": {"KEY": secret}, "disk_limit_mb": disk_limit_mb}
    parent = create(job=job, keep_disk="always", ttl_paused_stop=0.5, **settings)
    parent.run_shell("echo first > /one")
    [agent] = parent.fork(1)
    agent.run_shell("echo second > /two; chown 1000 /two; mv /etc/skel /skel")
    agent.pause()  # A short ttl_running_stop could run out between two of the calls above.
    wait_until(lambda: agent.info().reason == "paused_ttl")
    [fork] = agent.fork(1)
    with fork:
        found = fork.run_shell("cat /one /two; stat -c %u /two; ls /skel/.profile; echo $KEY")
        assert found.stdout == "first\nsecond\n1000\n/skel/.profile\n[secret 0]\n"
    dsecctl("cp", f"{agent.id}:/two", tmp_path)
    assert (tmp_path / "two").read_text() == "second\n"
    assert client.job_report(job).sandboxes == 2


@pytest.mark.slow
def test_kept_disks_outlast_the_daemon_within_their_quota_and_retention(new_node):
    node = new_node(kept_disks_mb=9, shards=1)
    agents = [node.run(keep_disk="always") for _ in range(6)]
    for agent, size in zip(agents, (2, 2, 2, 2, 2, 3), strict=True):
        agent.run_shell(f"head -c {size}M /dev/urandom > /data")
        agent.pause()
        agent.stop()
        node.client.summary(agent.id)
    assert node.stop() == 0
    node.start()
    is_kept = [node.client.summary(each.id).has_kept_disk for each in agents]
    assert is_kept == [False, True, True, True, True, False]
    assert kinds(node.client.attach(agents[1].id).diff()) == {"/data": "added"}

    node = new_node(log_retention_s=2)
    with node.run(keep_disk="always", job="old") as agent:
        stopped_at = time.monotonic()
    try:
        assert agent.diff() == []
    except (SandboxEnded, NotFound):  # On a busy host, the retention may be over already.
        assert time.monotonic() - stopped_at > 2
    wait_until(lambda: not any((node.state / "kept-disks").iterdir()))
    wait_until(lambda: node.client.list_jobs() == [])


@pytest.mark.slow
def test_a_microvm_has_a_diff_only_while_it_runs(client, guest_kernel):
    with pytest.raises(Unsupported, match="only for containers"):
        client.run_microvm(DSecMicroVMRunArgs("debian", keep_disk="always"))
    with client.run_microvm(DSecMicroVMRunArgs("debian", memory_limit_mb=256)) as vm:
        vm.write_file("/srv/work", "text\n")
        [change] = vm.diff(["/srv"], patch=True)
        assert change.patch.endswith("+text\n")
