"""Tests a sandbox's isolation with harmless probes, which run inside it as root."""

import errno
import os
import platform
import signal
import socket
import subprocess

import pytest

pytestmark = pytest.mark.critical

# A VM's root has every right in its own kernel. tests/vms checks how its QEMU is confined.
on_the_hosts_kernel = pytest.mark.capability("shared_kernel")
with_aether_as_pid_1 = pytest.mark.capability("image")

NAMESPACES = ["user", "pid", "mnt", "net", "ipc", "uts", "cgroup"]
PRELUDE = """
import ctypes, fcntl, os, resource, socket
libc = ctypes.CDLL(None, use_errno=True)
def c(status):
    if status < 0:
        raise OSError(ctypes.get_errno(), "")
try:
    {}
except OSError as error:
    print(error.errno)
else:
    print(0)
"""


def probe(sandbox, statement):
    return int(sandbox.exec(["python3", "-c", PRELUDE.format(statement)], timeout=60).stdout)


@on_the_hosts_kernel
def test_each_sandbox_has_its_own_namespaces(create):
    links = [f"/proc/self/ns/{name}" for name in NAMESPACES]
    first, second = create(), create()
    seen = [each.exec(["readlink", *links]).stdout.split() for each in (first, second, first)]
    assert len({*seen[0], *seen[1], *map(os.readlink, links)}) == 3 * len(NAMESPACES)
    assert seen[2][:-1] == seen[0][:-1]


@on_the_hosts_kernel
def test_root_inside_is_nobody_outside_and_no_two_share_ids(create):
    maps = [create().run_shell("cat /proc/self/uid_map").stdout.split() for _ in range(3)]
    starts = sorted(int(each.pop(1)) for each in maps)
    assert {(*each,) for each in maps} == {("0", "65536", "65536", "2147483648", "2147418112")}
    assert starts[2] + 65536 <= 2**31
    assert starts[0] > 65535 and starts[1] - starts[0] >= 65536 <= starts[2] - starts[1]


@with_aether_as_pid_1
def test_the_hosts_and_a_neighbours_files_are_out_of_sight(create, daemon_of, scratch):
    (scratch() / "marker-of-host").touch()
    sandbox, neighbour = create(), create()
    state = str(daemon_of(sandbox).state)
    neighbour.run_shell("touch /tmp/marker-1 /dev/shm/marker-2 /usr/marker-3")
    search = (
        r"find / /proc/self/root/.. -path '*/proc' -prune "
        r"-o \( -name 'marker-*' -o -type s \) -print"
    )
    assert len(set(neighbour.run_shell(search).stdout.split())) == 6
    assert sandbox.run_shell(search).stdout == ""
    assert state not in sandbox.run_shell("cat /proc/self/mountinfo").stdout
    assert sandbox.id not in sandbox.run_shell("cat /proc/net/unix").stdout
    escape = "os.chroot('/tmp'); [os.chdir('..') for _ in range(50)]; os.chroot('.'); os.stat({!r})"
    assert probe(sandbox, escape.format(state)) == errno.ENOENT


@with_aether_as_pid_1
def test_other_processes_are_out_of_sight(create):
    sandbox, neighbour = create(), create()
    neighbour.run_shell("sleep 900 & ipcmk -M 4096")
    assert sandbox.exec(["ps", "-eo", "comm="]).stdout.split() == ["aether", "ps"]
    assert "0x" in neighbour.exec(["ipcs"]).stdout and "0x" not in sandbox.exec(["ipcs"]).stdout


@pytest.mark.shares_microvm
def test_the_daemons_socket_and_the_hosts_ports_are_out_of_reach(sandbox, daemon_of):
    connect = "socket.socket(socket.{}).connect({!r})"
    path = str(daemon_of(sandbox).socket)
    assert probe(sandbox, connect.format("AF_UNIX", path)) == errno.ENOENT
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.socket(socket.AF_UNIX) as abstract,
    ):
        abstract.bind("")
        abstract.listen()
        for family, each in (("AF_INET", server), ("AF_UNIX", abstract)):
            assert probe(sandbox, connect.format(family, each.getsockname())) == errno.ECONNREFUSED


@pytest.mark.shares_microvm
def test_a_sandboxs_mounts_are_not_in_the_hosts_table(sandbox, daemon_of):
    table = subprocess.check_output(["cat", "/proc/self/mountinfo"], text=True)
    assert sandbox.id not in table and str(daemon_of(sandbox).state) not in table


@pytest.mark.parametrize(
    "statement",
    [
        "c(libc.ptrace(0x4206, 1, 0, 0))",
        "open('/proc/1/mem', 'rb')",
        "open('/proc/1/maps', 'rb')",
        "open('/proc/1/.real/environ', 'rb')",
        "open('/proc/1/.real/exe', 'rb')",
        "os.listdir('/proc/1/.real/fd')",
        "os.listdir('/proc/1/task/1/fd')",
        "os.sched_setaffinity(1, os.sched_getaffinity(1))",
        "open('/proc/1/oom_score_adj', 'w')",
        "resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, 1, 19)",
    ],
)
@on_the_hosts_kernel
def test_pid_1_cannot_be_read_traced_or_hobbled(sandbox, statement):
    assert probe(sandbox, statement) in (errno.EPERM, errno.EACCES)


@with_aether_as_pid_1
def test_pid_1_cannot_be_killed_or_stopped(sandbox):
    sandbox.write_file("/tmp/so-that-it-has-had-a-thread", "")
    sandbox.run_shell("for signal in {1..64}; do kill -$signal 1; done; kill -9 -1")
    assert sandbox.run_shell("echo alive", timeout=30).stdout == "alive\n"


def test_replacing_the_shell_does_not_fool_the_platforms_own_calls(sandbox):
    sandbox.run_shell("cp /bin/true /bin/fake; mv /bin/fake /bin/bash; ln -f /bin/bash /bin/cat")
    sandbox.write_file("/tmp/file", "real")
    assert sandbox.read_file("/tmp/file") == b"real"
    assert sandbox.exec(["false"]).exit_code == 1


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("c(libc.unshare(0))", errno.EPERM),
        ("c(libc.unshare(0x10000000))", errno.EPERM),
        ("c(libc.mount(None, b'/missing', None, 0, None))", errno.EPERM),
        ("c(libc.umount(b'/missing'))", errno.EPERM),
        ("c(libc.setns(-1, 0))", errno.EPERM),
        ("c(libc.syscall(435, None, 0))", errno.ENOSYS),  # clone3
        ("c(libc.syscall(425, 0, None))", errno.ENOSYS),  # io_uring_setup
        ("socket.socket(socket.AF_PACKET, socket.SOCK_RAW)", errno.EPERM),
        ("socket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET)", errno.EAFNOSUPPORT),
        ("socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12)", errno.EPROTONOSUPPORT),
        ("socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 0)", 0),
        ("socket.socket(socket.AF_INET, socket.SOCK_STREAM, 132)", errno.EPROTONOSUPPORT),
        ("socket.socket(socket.AF_INET, socket.SOCK_SEQPACKET)", errno.ESOCKTNOSUPPORT),
        ("socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP)", 0),
        ("socket.socket(socket.AF_INET6, socket.SOCK_STREAM, socket.IPPROTO_TCP)", 0),
        ("os.mknod('/tmp/null', 0o20666, os.makedev(1, 3))", errno.EPERM),
        ("os.setxattr('/tmp', 'trusted.overlay.opaque', b'y')", errno.EPERM),
        ("open('/proc/sys/kernel/hostname', 'w')", errno.EROFS),
        # With a bad descriptor, the kernel's own answer is EBADF: any other is the filter's.
        ("c(libc.ioctl(-1, ctypes.c_ulong(0xC028660F), 0))", errno.ENOTTY),  # EXT4_IOC_MOVE_EXT
        ("c(libc.ioctl(-1, ctypes.c_ulong(0xC0C0586D), 0))", errno.ENOTTY),  # XFS_IOC_SWAPEXT
        ("c(libc.ioctl(-1, ctypes.c_ulong(0x5423), 0))", errno.ENOTTY),  # TIOCSETD
        ("c(libc.ioctl(-1, ctypes.c_ulong(0x5413), 0))", errno.EBADF),  # TIOCGWINSZ
    ],
)
@on_the_hosts_kernel
def test_dangerous_calls_are_refused(sandbox, statement, expected):
    assert probe(sandbox, statement) == expected


@on_the_hosts_kernel
def test_clone_cannot_make_namespaces(sandbox):
    number = {"x86_64": 56, "aarch64": 220}[platform.machine()]
    # With CLONE_FS the kernel would say EINVAL, and make nothing.
    assert probe(sandbox, f"c(libc.syscall({number}, 0x10000200, 0, 0, 0, 0))") == errno.EPERM


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has that ABI")
@on_the_hosts_kernel
def test_a_call_of_the_x32_abi_is_killed(sandbox):
    code = "import ctypes; ctypes.CDLL(None).syscall(0x40000000 + 39)"  # getpid
    assert sandbox.exec(["python3", "-c", code]).exit_code == 128 + signal.SIGSYS


@on_the_hosts_kernel
def test_capabilities(sandbox):
    def sets(user):
        return sandbox.exec(["grep", "^Cap", "/proc/self/status"], user=user).stdout.split()[1::2]

    none, docker_less_two = "0" * 16, f"{0xA80425FB & ~(1 << 27 | 1 << 29):016x}"
    assert sets("root") == [none, docker_less_two, docker_less_two, docker_less_two, none]
    assert sets("nobody") == [none, none, none, docker_less_two, none]


@on_the_hosts_kernel
def test_the_hosts_side_of_proc_and_sys_is_masked(sandbox):
    files = "/proc/{kpagecgroup,kpageflags,kcore,keys,kmsg,timer_list,interrupts,cmdline}"
    result = sandbox.run_shell(f"grep -r ^ {files}; ls -A /proc/bus /sys/firmware", timeout=60)
    assert result.stdout.split() == ["/proc/bus:", "/sys/firmware:"]
    assert "denied" not in result.stderr
    assert sandbox.run_shell("ls /sys/fs /sys/class/net | grep -c ext4").stdout == "0\n"
    assert sandbox.run_shell("touch /sys/x /sys/firmware/x").stderr.count("Read-only") == 2


def test_one_sandbox_cannot_use_up_anothers_inotify_instances(create):
    greedy, neighbour = create(), create()
    take_all = "import ctypes, os, time\nwhile ctypes.CDLL(None).inotify_init() >= 0: pass\n"
    greedy.exec(["python3", "-c", take_all + "os.fork() or time.sleep(900)"], timeout=60)
    assert probe(greedy, "c(libc.inotify_init())") == errno.EMFILE
    assert probe(neighbour, "c(libc.inotify_init())") == 0
