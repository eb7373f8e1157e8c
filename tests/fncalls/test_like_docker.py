"""Tests that what works in a Docker container with the same memory limit works in a call."""

import errno
import json
import os
import platform
import subprocess

import pytest

from libdsec import DSecFnCallArgs

BOTH = pytest.mark.parametrize("language", ["python", "bash"])
HOST_CPUS = len(os.sched_getaffinity(0))


@pytest.fixture
def python(call, language):
    """Return a function that runs Python code as a function call.

    The code runs in a fork of a warm fork server, or in an interpreter that a cold one starts.
    """

    def run(code, **args):
        if language == "python":
            return call(code, **args)
        return call("exec python3 x", "bash", files={"x": code}, **args)

    return run


MEASURE = """import json, os, subprocess
def first(*names):
    paths = [f"/sys/fs/cgroup/{name}" for name in names]
    return int(open(next(filter(os.path.exists, paths))).read().split()[0])
memory = {
    "sysinfo": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    "meminfo": int(open("/proc/meminfo").read().split()[1]) << 10,
    "free": int(subprocess.check_output(["free", "-b"]).split()[7]),
    "cgroup": first("memory.max", "memory/memory.limit_in_bytes"),
}
cpus = {
    "cpu_count": os.cpu_count(),
    "affinity": len(os.sched_getaffinity(0)),
    "nproc": int(subprocess.check_output("nproc")),
    "cpuinfo": sum(line.startswith("processor") for line in open("/proc/cpuinfo")),
    "cgroup": first("cpu.max", "cpu/cpu.cfs_quota_us") // 100000,
}
print(json.dumps([memory, cpus]))"""


@BOTH
def test_each_call_sees_a_machine_of_its_own_size(python):
    for limit_mb, expected_cpus in ((1600, min(2, HOST_CPUS)), (200, 1), (None, 1)):
        result = python(MEASURE, memory_limit_mb=limit_mb)
        assert result.exit_code == 0, result.stderr
        memory, cpus = json.loads(result.stdout)
        assert memory == dict.fromkeys(memory, (limit_mb or 1024) << 20)
        assert cpus == dict.fromkeys(cpus, expected_cpus)


def test_a_preload_sees_as_many_cpus_as_its_calls(call, importer, tmp_path):
    (tmp_path / "pool.py").write_text("import os; size = len(os.sched_getaffinity(0))")
    layer = importer.build_layer(tmp_path, "pool", at="/usr/lib/python3/dist-packages")
    args = {"layers": [layer.digest], "preload": ["pool"]}
    for limit_mb, expected in ((1600, min(2, HOST_CPUS)), (512, 1)):
        result = call("import pool; print(pool.size)", memory_limit_mb=limit_mb, **args)
        assert result.stdout == f"{expected}\n"


def test_a_call_that_sees_one_cpu_can_run_on_any(call):
    code = "import os; os.sched_setaffinity(0, {0}); print(open('/proc/self/status').read())"
    with open("/proc/self/status") as status:
        [allowed] = (line for line in status if line.startswith("Cpus_allowed_list"))
    assert allowed in call(code).stdout


def test_bad_questions_about_the_machine_get_the_kernels_errors(call):
    code = """import ctypes
libc = ctypes.CDLL(None, use_errno=True)
mask = ctypes.create_string_buffer(128)
print(libc.sysinfo(None), ctypes.get_errno())
print(libc.sched_getaffinity(0, 3, mask), ctypes.get_errno())
print(libc.sched_getaffinity(0, 128, libc.getpid), ctypes.get_errno())"""
    assert call(code).stdout == f"-1 {errno.EFAULT}\n-1 {errno.EINVAL}\n-1 {errno.EFAULT}\n"


def test_endless_questions_do_not_put_off_the_timeout(call):
    code = "import os\nos.fork(); os.fork()\nwhile True: os.sched_getaffinity(0)"
    assert call(code, timeout=0.3).outcome == "timed_out"


def test_recursion_through_c_has_a_large_stack_and_threads_have_the_usual_one(call):
    code = """import functools, resource, sys, threading
sys.setrecursionlimit(10**6)
@functools.lru_cache(None)
def depth(n): return n and 1 + depth(n - 1)
print(depth(100000))
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
threading.Thread(target=print, args=["thread"]).start()"""
    assert call(code).stdout == "100000\nthread\n"


@BOTH
def test_a_call_has_terminals_and_a_var_tmp_of_its_own(python):
    code = """import os, pty, shutil
pid, terminal = pty.fork()
if not pid:
    os.execlp("tty", "tty")
print(os.read(terminal, 10).decode(), os.listdir("/var/tmp"))
open("/tmp/same-name", "w")
shutil.copy("/tmp/same-name", "/var/tmp")"""
    for result in (python(code), python(code), python(code)):
        assert (result.stdout, result.stderr) == ("/dev/pts/0 []\n", "")
    filled = python("import os; os.system('cat /dev/zero >/var/tmp/x')", memory_limit_mb=32)
    assert filled.oom_kills


def test_an_image_whose_var_tmp_is_a_link_keeps_it(call, importer, tmp_path):
    (tmp_path / "tmp").symlink_to("/tmp")
    layer = importer.build_layer(tmp_path, "linked-var-tmp", at="/var")
    result = call("touch /var/tmp/x; ls /tmp", "bash", layers=[layer.digest])
    assert result.stdout == "work\nx\n"


def test_root_can_unpack_an_archive_with_any_owner(call):
    code = """touch a; tar cf a.tar --owner=1234567890 --group=1000 a; rm a
tar xf a.tar && ls a*"""
    result = call(code, "bash")
    assert (result.stdout, result.stderr) == ("a\na.tar\n", "")


def test_the_images_files_and_directories_are_on_one_device(call):
    code = "import os; print(os.stat('/etc/passwd').st_dev == os.stat('/etc').st_dev)"
    assert call(code).stdout == "True\n"


def test_sendfile_and_splice_work_without_an_offset(call):
    code = """import os, socket
source, copy = os.open("in", os.O_RDONLY), os.open("copy", os.O_WRONLY | os.O_CREAT)
os.sendfile(copy, source, None, 3)
os.sendfile(1, source, None, 3)
ours, theirs = socket.socketpair()
theirs.send(b"ghi")
os.splice(ours.fileno(), 1, 3)"""
    result = call(code, files={"in": "abcdef"}, fetch_files=["copy"])
    assert (result.files, result.stdout, result.stderr) == ({"copy": b"abc"}, "defghi", "")


I386_PROGRAM = """
static int call(int number, long a, long b, long c)
{
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(a), "c"(b), "d"(c) : "memory");
    return number;
}

void _start(void)
{
    static unsigned mask[32], info[16];
    call(242, 0, sizeof mask, (long)mask); /* sched_getaffinity */
    call(116, (long)info, 0, 0);           /* sysinfo */
    int results[] = {
        mask[0],
        info[4] / (1024 * 1024 / info[13]),
        call(26, 0, 0, 0),           /* ptrace */
        call(120, 0x8000 | 17, 0, 0) /* clone, with CLONE_PARENT */
    };
    call(4, 1, (long)results, sizeof results);
    call(1, 7, 0, 0);
}"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 runs i386 programs")
def test_a_32_bit_program_runs_under_the_same_rules(client, tmp_path):
    flags = ["-m32", "-nostdlib", "-static", "-fno-pie", "-fno-stack-protector", "-ffreestanding"]
    command = ["cc", *flags, "-x", "c", "-o", tmp_path / "program", "-"]
    subprocess.run(command, input=I386_PROGRAM, text=True, check=True)
    files = {"program": (tmp_path / "program").read_bytes()}
    code = "chmod +x program; ./program"
    args = DSecFnCallArgs("debian", code, "bash", files=files, memory_limit_mb=512)
    result = client.run_fncall(args)
    assert result.exit_code == 7
    assert [*memoryview(result.stdout_bytes).cast("i")] == [1, 512, -errno.EPERM, -errno.EPERM]


def test_the_executor_cannot_be_made_to_fill_the_host_with_page_tables(call):
    """Each address needs a table of its own. Past a bound the kernel answers, and the call pays."""
    code = """if True:
        import ctypes, mmap
        libc, stride, count = ctypes.CDLL(None), 2 << 20, 1500
        libc.mmap.restype = ctypes.c_long
        flags, rights = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000, 3  # MAP_NORESERVE
        base = libc.mmap(None, ctypes.c_long(stride * count), rights, flags, -1, 0)
        libc.madvise(ctypes.c_long(base), ctypes.c_long(stride * count), mmap.MADV_NOHUGEPAGE)
        by_the_executor = 0
        for address in range(base, base + stride * count, stride):
            libc.sysinfo(ctypes.c_long(address))
            by_the_executor += ctypes.c_long.from_address(address + 32).value == 256 << 20
        print(by_the_executor)
    """
    for _ in range(2):
        assert 900 < int(call(code, memory_limit_mb=256).stdout) <= 1024
