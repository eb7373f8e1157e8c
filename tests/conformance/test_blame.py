"""Tests that nothing which is done inside a sandbox earns a retryable error."""

import contextlib

import pytest

from libdsec import DSecError

pytestmark = pytest.mark.critical

FORK = "import os, time\nwhile 1:\n try: os.fork()\n except OSError: time.sleep(.05)"
HOLD = "import os, time\ntry:\n while 1: {}\nexcept OSError: time.sleep(900)"
MISCHIEF = {
    "memory": "while :; do python3 -c 'x = []\nwhile 1: x.append(bytes(range(256)) * 999)'; done &",
    "tmpfs": "cat /dev/zero >/dev/fill; cat /dev/zero >/dev/shm/fill",
    "tmpfs entries": "seq -f /dev/%g 2000 | xargs touch; seq -f /dev/shm/%g 999999 | xargs touch",
    "disk": "cat /dev/zero >/fill; seq -f /tmp/%g 9000 | xargs touch",
    "process ids": f"python3 -c '{FORK}' &",
    "terminals": f"python3 -c '{HOLD.format('os.openpty()')}' &",
    "pipes": f"python3 -c '{HOLD.format('os.write(os.pipe()[1], bytes(4096))')}' &",
    "killing all": "while :; do kill -9 -1 1; done &",
    "stopping all": "while :; do kill -STOP -1 1; done &",
    "deleting /": "rm -rf --no-preserve-root /",
    "accounts": "rm /etc/passwd /etc/group; mkfifo /etc/passwd; ln -s /dev/zero /etc/group",
    "permissions": "chmod 0 /dev/* /dev/pts/* /tmp /etc /dev /",
    "/dev": "cd /dev; rm null ptmx; mkfifo null; ln -s /proc/1 .dsec; ln -s /proc/1/fd/3 ptmx",
}
LONG_ON_VMS = ("tmpfs entries", "disk", "stopping all", "deleting /")
CASES = [
    pytest.param(
        script, id=name, marks=[pytest.mark.thorough_on_vms] if name in LONG_ON_VMS else []
    )
    for name, script in MISCHIEF.items()
]


@pytest.fixture
def neighbour(sandbox):
    return sandbox


@pytest.mark.slow
@pytest.mark.shares_microvm
@pytest.mark.parametrize("script", CASES)
def test_mischief_earns_no_retry(create, neighbour, backend, tmp_path, script):
    limits = {"memory_limit_mb": 64, "shm_size_mb": 128, "pids_limit": 32, "cpu_cores_limit": 0.5}
    is_whole_system = backend == "vm"  # its root can kill aether, or bring systemd down
    sandbox = create(disk_limit_mb=None if is_whole_system else 32, **limits)
    earlier = sandbox.session()
    (tmp_path / "file").write_bytes(bytes(1 << 20))

    calls = [
        lambda: sandbox.run_shell(script + "\nsleep .5", timeout=20),
        lambda: sandbox.run_shell("echo a | cat", timeout=1),
        lambda: sandbox.exec(["true"], user="nobody", timeout=1),
        lambda: earlier.run_shell("cat; sleep 9 &", stdin="a", timeout=1),
        lambda: sandbox.session(timeout=1).run_shell("/bin/true", timeout=1),
        lambda: sandbox.spawn(["true"], pty=True, timeout=1).wait(),
        lambda: sandbox.write_file("/dev/shm/new", bytes(1 << 20)),
        lambda: sandbox.upload(tmp_path, "/tmp/up"),
        lambda: sandbox.download("/etc", tmp_path / "down"),
        lambda: sandbox.http("GET", 80),
        lambda: sandbox.remove("/tmp", recursive=True),
        sandbox.list_dir,
        sandbox.stats,
    ]
    for call in calls:
        try:
            with contextlib.suppress(OSError):
                call()
        except DSecError as error:
            if error.retryable:
                raise
    assert sandbox.info().fault in ((None, "agent") if is_whole_system else (None,))
    assert neighbour.run_shell("echo $(echo fine)").stdout == "fine\n"
