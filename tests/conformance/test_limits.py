"""Tests a sandbox's limits on memory, processes, output, CPU and disk."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.nodes import NODE_MEMORY_MB, SLOWNESS, wait_until

pytestmark = pytest.mark.critical

HOG = "python3 -c 'x = b\"x\" * (400 << 20)'"


def works(sandbox):
    return sandbox.run_shell("echo $(echo fine)", timeout=60).stdout == "fine\n"


def test_info_gives_the_limits_in_force(create):
    info = create().info()
    if NODE_MEMORY_MB >= 4096:
        assert info.memory_limit_mb == 4096
    else:  # as in the lab
        assert NODE_MEMORY_MB // 2 <= info.memory_limit_mb <= NODE_MEMORY_MB
    assert info.shm_size_mb == info.memory_limit_mb // 2
    assert (info.cpu_cores_limit, info.pids_limit) == (None, 4096)
    assert (info.disk_limit_mb, info.ttl_running_stop) == (None, 1800)


@pytest.mark.parametrize("script", [HOG, f"cd /tmp && {HOG}; exit $?"])
def test_a_memory_hog_is_killed_and_says_so(create, script):
    sandbox, neighbour = create(memory_limit_mb=64), create()
    result = sandbox.run_shell(script)
    assert (result.outcome, result.exit_code, result.oom_kills) == ("out_of_memory", 137, 1)
    after = sandbox.run_shell("kill -9 $$")
    assert (after.outcome, after.oom_kills) == ("signaled", 0)
    assert works(sandbox) and works(neighbour)
    assert neighbour.run_shell(script).exit_code == 0


def test_a_killed_child_is_counted_when_the_command_goes_on(create):
    result = create(memory_limit_mb=64).run_shell(f"{HOG}; {HOG}; echo survived")
    assert (result.outcome, result.stdout, result.oom_kills) == ("exited", "survived\n", 2)


def test_one_commands_memory_kill_is_not_blamed_on_another(create):
    sandbox = create(memory_limit_mb=64)
    with ThreadPoolExecutor() as pool:
        script = "touch /tmp/up; until [ -e /tmp/go ]; do sleep .05; done; exit 137"
        bystander = pool.submit(sandbox.run_shell, script, timeout=60)
        wait_until(lambda: sandbox.exec(["test", "-e", "/tmp/up"]).exit_code == 0)
        assert sandbox.run_shell(HOG).outcome == "out_of_memory"
        sandbox.write_file("/tmp/go", "")
    assert (bystander.result().outcome, bystander.result().oom_kills) == ("exited", 0)


def test_shm_has_its_own_limit(create):
    sandbox = create(memory_limit_mb=64)
    result = sandbox.run_shell("cat /dev/zero > /dev/shm/fill; stat -c %s /dev/shm/fill")
    assert (result.stdout, result.oom_kills) == (f"{32 << 20}\n", 0)
    assert "No space left" in result.stderr and works(sandbox)


def test_the_sandbox_outlives_shm_that_fills_its_memory(create):
    sandbox = create(memory_limit_mb=64, shm_size_mb=512)
    result = sandbox.exec(["dd", "if=/dev/zero", "of=/dev/shm/fill", "bs=64k"], timeout=60)
    assert result.outcome == "out_of_memory"
    assert sandbox.info().state == "running"
    with ThreadPoolExecutor(10) as pool:
        results = pool.map(lambda _: sandbox.exec(["sleep", "0.2"], timeout=60), range(10))
    assert {(each.outcome, each.exit_code) for each in results} <= {
        ("exited", 0),
        ("out_of_memory", 137),
    }
    sandbox.write_file("/dev/shm/fill", "")
    assert works(sandbox)


def test_a_fork_bomb_is_contained(create, backend, slowness):
    sandbox, neighbour = create(pids_limit=64, cpu_cores_limit=1), create()
    bomb = "import os\nwhile True:\n    try: os.fork()\n    except OSError: pass"
    running = sandbox.spawn(["python3", "-c", bomb], timeout=5 * slowness)
    assert wait_until(lambda: (n := sandbox.stats(disk=False).processes) >= 64 and n) == 64
    assert works(neighbour)
    assert sandbox.exec(["true"]).exit_code == 0  # a command starts even at the limit
    if backend == "container":
        assert running.wait().outcome == "timed_out"
    else:  # a VM's timeout is too long to sit out
        running.kill()
        assert running.wait().exit_code == 137
    assert sandbox.stats().processes == 0 and works(sandbox)


@pytest.mark.thorough_on_vms
def test_yes_costs_bounded_memory(create, daemon_of, slowness):
    def peak_mib():
        return int(status.read_text().split("VmRSS:")[1].split()[0]) >> 10

    sandbox, neighbour = create(), create()
    status = Path(f"/proc/{daemon_of(sandbox).pid}/status")
    with ThreadPoolExecutor() as pool:
        before = peak_mib()
        running = pool.submit(
            sandbox.run_shell, "yes | head -c 300M; touch /srv/up; sleep 900", timeout=90 * slowness
        )
        wait_until(lambda: works(neighbour) and sandbox.list_dir("/srv"), 80 * slowness / SLOWNESS)
        held = sandbox.run_shell("grep VmHWM /proc/1/status").stdout
        grown = peak_mib() - before
        sandbox.run_shell("until pkill sleep; do :; done")
    assert int(held.split()[1]) >> 10 < 128 and grown < 64
    assert running.result().truncated and running.result().stdout == "y\n" * (8 << 20)


def test_the_cpu_limit_holds(create):
    result = create(cpu_cores_limit=0.2).run_shell("yes > /dev/null & yes > /dev/null", timeout=2)
    assert 0 < result.cpu_time_s <= 0.2 * result.duration_s + 0.1


@pytest.mark.capability("shared_kernel")
def test_programs_can_read_the_limits_and_not_change_them(create):
    sandbox = create(memory_limit_mb=100, pids_limit=77)
    files = "/sys/fs/cgroup/{memory.max,memory/memory.limit_in_bytes,pids.max,pids/pids.max}"
    sandbox.run_shell(f"for file in {files}; do echo 999999999 > $file; done")
    assert sandbox.run_shell(f"cat {files}").stdout == f"{100 << 20}\n77\n"


@pytest.mark.capability("image")
def test_the_disk_limit_is_hard_and_only_its_own(create):
    sandbox, neighbour = create(disk_limit_mb=64), create(disk_limit_mb=64)
    assert sandbox.info().disk_limit_mb == 64
    result = sandbox.run_shell("cat /dev/zero >/fill; stat -c %s /fill")
    assert 56 << 20 < int(result.stdout) <= 64 << 20
    assert "No space left" in result.stderr or "quota exceeded" in result.stderr
    assert 56 << 20 < sandbox.stats().disk_bytes <= 64 << 20
    with pytest.raises(OSError, match="No space|quota"):
        sandbox.write_file("/more", bytes(9 << 20))
    neighbour.write_file("/more", bytes(9 << 20))

    sandbox.remove("/fill")
    assert sandbox.run_shell("fallocate -l 65M /large || rm /large && sync").exit_code == 0
    many = sandbox.run_shell("cd /tmp; seq 9000 | xargs touch 2>&-; ls | wc -l")
    assert 7000 < int(many.stdout) <= 8192 and works(sandbox)
