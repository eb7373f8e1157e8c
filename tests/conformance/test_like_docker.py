"""Tests that ordinary programs which work under Docker work here, or are refused with an event."""

import errno
import os
import platform
import subprocess
from pathlib import Path

import pytest

from support.probes import events
from support.trees import shell

pytestmark = pytest.mark.capability("image")
in_a_container = pytest.mark.capability("shared_kernel")

HOST_CPUS = len(os.sched_getaffinity(0))


def python(sandbox, code, **options):
    result = sandbox.exec(["python3", "-c", code], timeout=120, **options)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_files_have_their_directories_device(sandbox):
    shell(sandbox, "mkdir -p /app/d; head -c 5M /dev/zero >/app/d/f; touch /etc/new")
    assert int(shell(sandbox, "du -xsk /app | cut -f1")) >= 5 << 10
    code = """if True:
        import os
        print(len({os.stat(each).st_dev for each in ("/", "/app/d/f", "/etc/passwd")}))
        print(all(e.inode() == e.stat().st_ino for e in os.scandir("/app")))
    """
    assert python(sandbox, code) == "1\nTrue\n"


@in_a_container
def test_inode_numbers_outlast_the_kernels_cache(sandbox):
    numbers = "stat -c %i /app/d /usr/share /etc/passwd"
    before = shell(sandbox, f"mkdir -p /app/d; {numbers}")
    sandbox.pause()
    assert shell(sandbox, numbers) == before


SIZES = """if True:
    import os, re
    meminfo = open("/proc/meminfo").read()
    print(
        len(os.sched_getaffinity(0)),
        os.cpu_count(),
        len(re.findall(r"(?m)^processor\\s*: \\d+$", open("/proc/cpuinfo").read())),
        int(os.popen("nproc").read()),
        int(re.search(r"MemTotal: *(\\d+) kB", meminfo)[1]) >> 10,
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20,
    )
"""


@in_a_container
@pytest.mark.parametrize(
    ("memory_mb", "cores", "cpus"),
    [(256, None, 1), (1024, None, 1), (2048, None, 2), (2048, 0.5, 1), (256, 1.5, 2)],
)
def test_a_sandbox_sees_a_machine_of_its_own_size(create, memory_mb, cores, cpus):
    sandbox = create(memory_limit_mb=memory_mb, cpu_cores_limit=cores)
    expected = [str(min(cpus, HOST_CPUS))] * 4 + [str(memory_mb)] * 2
    assert python(sandbox, SIZES).split() == expected
    assert python(sandbox, SIZES, user="nobody").split() == expected


@in_a_container
def test_free_follows_what_the_sandbox_uses(create):
    sandbox = create(memory_limit_mb=512)

    def available_mb():
        return int(shell(sandbox, "sleep 0.3; free -m").splitlines()[1].split()[-1])

    assert available_mb() > 480
    shell(sandbox, "head -c 200M /dev/zero >/dev/shm/kept")
    assert 280 < available_mb() < 313


@in_a_container
def test_a_programs_cpus_can_be_chosen_and_are_inherited(create):
    code = """if True:
        import errno, os
        os.sched_setaffinity(0, [last := max(os.sched_getaffinity(0))])
        print(os.sched_getaffinity(os.getpid()) == {last}, os.popen("nproc").read())
        for wrong in ([], [os.cpu_count()]):
            try:
                os.sched_setaffinity(0, wrong)
            except OSError as error:
                print(errno.errorcode[error.errno])
    """
    for memory_mb in (512, 2048):
        printed = python(create(memory_limit_mb=memory_mb), code)
        assert printed.split() == ["True", "1", "EINVAL", "EINVAL"]


@in_a_container
def test_a_small_machine_is_pinned_to_no_core(create):
    """If it were pinned, a core could stay idle while sandboxes wait for another."""
    allowed = "grep Cpus_allowed: /proc/self/status"
    ours = subprocess.check_output(allowed, shell=True, text=True)
    assert shell(create(memory_limit_mb=512), f"taskset -c 0 {allowed}") == ours


def test_sendfile_and_splice_need_no_offset(sandbox):
    code = """if True:
        import os
        open("/from", "wb").write(data := os.urandom(300000))
        source, copy = os.open("/from", os.O_RDONLY), os.open("/to", os.O_WRONLY | os.O_CREAT)
        print(os.sendfile(copy, source, None, len(data)), open("/to", "rb").read() == data)
        near, far = os.pipe()
        print(os.splice(os.open("/from", os.O_RDONLY), far, 9), os.read(near, 99) == data[:9])
    """
    assert python(sandbox, code) == "300000 True\n9 True\n"


@in_a_container
def test_output_that_is_spliced_from_a_socket_comes_whole(sandbox):
    """Each splice waits with the lock of the pipe that aether is to read."""
    code = """if True:
        import os, socket, time
        ours, theirs = socket.socketpair()
        if os.fork():
            theirs.close()
            while os.splice(ours.fileno(), 1, 99):
                pass
        else:
            for number in range(10):
                theirs.send(b"%d" % number)
                time.sleep(0.05)
    """
    assert python(sandbox, code) == "0123456789"


OWNERS = ["197609:197121", "1234567890:2147483647", "65536:65535"]
UNPACK = (
    "echo x >f; tar cf t.tar --owner={} --group={} f; mkdir -p /out/{n}; tar xf t.tar -C /out/{n}"
)


def test_root_unpacks_an_archive_with_any_owner(sandbox):
    for number, owner in enumerate([*OWNERS, "4294967294:4294967294", "3000000000:5"]):
        shell(sandbox, "set -e; cd /tmp; " + UNPACK.format(*owner.split(":"), n=number))
    assert shell(sandbox, "stat -c %u:%g /out/{0,1,2}/f").split() == OWNERS


def test_a_user_may_have_a_large_id(sandbox):
    shell(sandbox, "useradd -lm -u 1000660000 big 2>/dev/null")
    assert shell(sandbox, "su big -c 'id -u'") == "1000660000\n"
    assert sandbox.run_shell("touch ~/f; stat -c %U ~/f", user="big").stdout == "big\n"
    assert sandbox.exec(["id", "-u"], user=197609).stdout == "197609\n"


@in_a_container
@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 runs i386 programs")
def test_a_32_bit_program_runs_under_the_same_rules(create, tmp_path):
    source = Path(__file__).parents[1] / "support/i386_probe.c"
    flags = ["-m32", "-nostdlib", "-static", "-fno-pie", "-fno-stack-protector", "-ffreestanding"]
    subprocess.run(["gcc", *flags, source, "-o", tmp_path / "probe"], check=True)
    sandbox = create(memory_limit_mb=512)
    sandbox.write_file("/probe", (tmp_path / "probe").read_bytes(), mode=0o755)
    result = sandbox.exec(["/probe"])
    assert result.exit_code == 7
    assert {name: int(value) for name, value in map(str.split, result.stdout.splitlines())} == {
        "listen": 0,
        "sctp": -errno.EPROTONOSUPPORT,
        "alg": -errno.EAFNOSUPPORT,
        "direct-alg": -errno.ENOSYS,
        "raw": -errno.EPERM,
        "ping": 1,
        "pair": 42,
        "mount": -errno.EPERM,
        "unshare": -errno.EPERM,
        "clone3": -errno.ENOSYS,
        "swap-extents": -errno.ENOTTY,
        "cpus": 1,
        "memory-mb": 512,
    }


GET_AND_SET_FLAGS = """if True:
    import fcntl, struct, sys
    GET, SET = 0x80086601, 0x40086602
    file = open(sys.argv[1])
    def flags():
        return struct.unpack("i4x", fcntl.ioctl(file, GET, bytes(8)))[0]
    try:
        fcntl.ioctl(file, SET, struct.pack("i4x", flags() | int(sys.argv[2])))
        print(flags() & int(sys.argv[2]))
    except OSError as error:
        print(-error.errno)
"""


@in_a_container
def test_plain_file_flags_can_be_set_by_the_owner(sandbox):
    no_dump, immutable, journal_data = 0x40, 0x10, 0x4000

    def add_flag(path, flag, user="root"):
        command = ["python3", "-c", GET_AND_SET_FLAGS, path, str(flag)]
        return int(sandbox.exec(command, user=user).stdout)

    shell(sandbox, "touch /new")
    assert add_flag("/new", no_dump, "nobody") == -errno.EPERM
    assert [add_flag(path, no_dump) for path in ("/new", "/etc/passwd")] == [no_dump] * 2
    assert add_flag("/new", immutable) == -errno.EPERM
    assert add_flag("/dev/null", no_dump) == -errno.ENOTTY
    assert sandbox.events() == []
    assert add_flag("/new", journal_data) == -errno.EOPNOTSUPP
    assert events(sandbox, "unsupported") == {"chattr": 1}


@in_a_container
def test_what_cannot_be_made_safe_is_refused_with_an_event(sandbox):
    code = """if True:
        from socket import *
        import os
        for attempt in (
            lambda: os.mknod("/tmp/null", 0o20666, os.makedev(1, 3)),
            lambda: socket(AF_INET, SOCK_RAW, IPPROTO_ICMP),
            lambda: socket(AF_PACKET, SOCK_RAW),
            lambda: socket().setsockopt(SOL_IP, IP_TRANSPARENT, 1),
        ):
            try:
                attempt()
            except PermissionError:
                print("refused")
    """
    assert python(sandbox, code, user="nobody") == "refused\n" * 4
    shell(sandbox, "mkfifo /tmp/fifo")
    assert sandbox.events() == []  # Docker refuses those to other users too
    assert python(sandbox, code) == "refused\n" * 4
    assert events(sandbox, "unsupported") == {"mknod": 1, "raw socket": 2, "IP_TRANSPARENT": 1}
    assert {each.kind for each in sandbox.events()} == {"unsupported"}


@in_a_container
def test_the_probes_of_browsers_and_build_tools_make_no_event(sandbox):
    number = {"x86_64": 56, "aarch64": 220}[platform.machine()]
    code = f"""if True:
        import ctypes
        libc = ctypes.CDLL(None, use_errno=True)
        for flags in (0x10000000, 0x20000, 0x38020000):
            print(libc.syscall({number}, flags | 17, 0, 0, 0, 0), ctypes.get_errno())
            print(libc.unshare(flags), ctypes.get_errno())
    """
    assert python(sandbox, code) == f"-1 {errno.EPERM}\n" * 6
    assert sandbox.events() == []


@in_a_container
def test_pid_1_can_be_looked_at_and_logged_to(sandbox):
    script = "set -e; echo lost >/proc/1/fd/1; cat /proc/1/environ /proc/1/io >/dev/null"
    assert shell(sandbox, f"{script}; ls /proc/1/fd; ls -d /proc/1/root/etc/") == (
        "0\n1\n2\n/proc/1/root/etc/\n"
    )


@in_a_container
def test_pid_1_stands_for_the_main_process(create):
    sandbox = create(command="until [ -e /go ]; do sleep 0.05; done", env={"WHO": "main"})
    assert "WHO=main\0" in shell(sandbox, "cat /proc/1/environ")
    shell(sandbox, "ln -s /proc/1/fd/1 /var/log/access; echo out >/var/log/access")
    shell(sandbox, "echo err >/proc/1/fd/2; touch /go")
    result = sandbox.attach_process("main").wait()
    assert (result.stdout, result.stderr) == ("out\n", "err\n")
    shell(sandbox, "echo later >/var/log/access")


@in_a_container
def test_the_link_to_the_main_process_opens_nothing_of_aethers(sandbox):
    shell(sandbox, "mkdir -p /fake/fd; for n in {0..99}; do ln -s /tmp /fake/fd/$n; done")
    shell(sandbox, "ln -sfn /fake /dev/.main")
    for path in ("/proc/1/.real/environ", "/proc/1/maps", "/proc/thread-self/maps"):
        with pytest.raises(PermissionError):
            sandbox.read_file(path)
    assert b"overlay" in sandbox.read_file("/proc/mounts")


@in_a_container
def test_sync_does_not_reach_the_kernel(sandbox):
    """The descriptor is a bad one, which the kernel would refuse."""
    assert (
        python(sandbox, "import ctypes, os; os.sync(); print(ctypes.CDLL(None).syncfs(-1))")
        == "0\n"
    )


@in_a_container
def test_aether_cannot_be_made_to_fill_the_host_with_page_tables(create):
    """Each address needs a table of its own, and nothing but aether touches them."""
    code = """if True:
        import ctypes, mmap, re
        libc, stride, count = ctypes.CDLL(None), 2 << 20, 6000
        libc.mmap.restype = ctypes.c_long
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        base = libc.mmap(None, ctypes.c_long(stride * count), mmap.PROT_READ, flags, -1, 0)
        for index in range(count):
            libc.sched_setaffinity(0, 8, ctypes.c_long(base + index * stride))
        print(re.search(r"VmPTE:\\s*(\\d+)", open("/proc/self/status").read())[1], flush=True)
        input()
    """
    sandbox = create(memory_limit_mb=256)
    process = sandbox.spawn(["python3", "-c", code])
    tables_kib = int(process.stdout.readline())
    assert tables_kib > 24000
    assert sandbox.stats().memory_bytes >> 10 > tables_kib - 9000
    assert python(sandbox, SIZES).split() == ["1"] * 4 + ["256"] * 2
