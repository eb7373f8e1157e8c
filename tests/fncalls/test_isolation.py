"""Tests that function calls are isolated from each other and from the host.

The node has one slot, so each call is the next fork of the same fork server.
"""

import errno

import pytest

from libdsec import DSecFnCallArgs, InvalidArgument

LOOK = """import builtins, ctypes, json, os, resource, socket
socket.socket().bind(("127.0.0.1", 8000))
print(os.listdir(), os.listdir("/dev/shm"), [n for n in os.listdir("/proc") if n.isdigit()])
print(json.dumps(1), hasattr(builtins, "secret"), os.environ.get("SECRET"), os.nice(0))
print(os.umask(0), resource.getrlimit(resource.RLIMIT_NOFILE), os.sched_getaffinity(0))
print([len(open("/proc/sysvipc/" + kind).readlines()) for kind in ("shm", "msg", "sem")])
print(ctypes.CDLL(None).mq_open(b"/left", 0), open("/proc/1/net/tcp").read().count("\\n"))
print(os.listdir("/var/tmp"), os.listdir("/dev/pts"), os.stat("/dev/pts/ptmx").st_mode)
print(open("/proc/net/snmp").read())"""
MESSES = {
    "files": "for p in ('left', '/tmp/left', '/dev/shm/left'): open(p, 'w').write('secret')",
    "/var/tmp": "open('/var/tmp/left', 'w').write('secret')",
    "terminals": "import os; os.openpty(); os.system('chmod 600 /dev/pts/ptmx')",
    "modules": """import builtins, json, os
json.dumps, builtins.secret, os.environ["SECRET"] = lambda n: 2, 1, "1" """,
    "processes": "import os; os.system('setsid sleep 99 & nohup sleep 99 &')",
    "settings": """import os, resource
os.setpriority(os.PRIO_USER, 0, 9); os.umask(0o77)
os.sched_setaffinity(0, [*os.sched_getaffinity(0)][:1])
resource.setrlimit(resource.RLIMIT_NOFILE, (9, 9))""",
    "IPC": """import ctypes, os; os.system("ipcmk -M 4096 -Q -S 1")
assert ctypes.CDLL(None).mq_open(b"/left", os.O_CREAT, 0o600, None) > 0""",
    "a port": """import socket; server = socket.socket(); server.bind(("127.0.0.1", 8000))
server.listen(); client = socket.create_connection(server.getsockname())
server.accept()[0].close(); client.close()""",
    "a counter": "import socket; socket.socket(type=2).connect_ex(('203.0.113.1', 9))",
    "signals": "import os, signal; signal.signal(15, print); os.system('kill -9 1; kill 0')",
}
SEARCH = """import re
wanted, found = re.compile(b"se" b"cret-[0-9]{9}"), set()
with open("/proc/self/mem", "rb", 0) as memory:
    for span, mode, *_ in map(str.split, open("/proc/self/maps").readlines()):
        start, end = (int(each, 16) for each in span.split("-"))
        if mode.startswith("rw"):
            memory.seek(start)
            found.update(wanted.findall(memory.read(end - start)))
print(sorted(found))"""
PROBE = """import ctypes, os, socket
libc = ctypes.CDLL(None, use_errno=True)
def c(status):
    if status < 0:
        raise OSError(ctypes.get_errno(), "")
def attempt(statement):
    try:
        exec(statement)
    except OSError as error:
        return error.errno
"""
REFUSED = [
    "open('/usr/lib/left', 'w')",
    "open('/dev/left', 'w')",
    "open('/proc/meminfo', 'w')",
    "os.chmod('/proc/cpuinfo', 0)",
    "open('/sys/devices/system/cpu/online', 'w')",
    "open('/sys/fs/cgroup/left', 'w')",
    "open('/proc/1/mem', 'rb')",
    "open('/proc/1/environ', 'rb')",
    "os.listdir('/proc/1/fd')",
    "os.listdir('/proc/1/root')",
    "open('/proc/kpagecgroup', 'rb')",
    "open('/proc/sys/kernel/hostname', 'w')",
    "c(libc.ptrace(0x4206, 1, 0, 0))",
    "c(libc.ptrace(0, 0, 0, 0))",
    "c(libc.umount2(b'/tmp', 2))",
    "c(libc.unshare(0x10000000))",
    "c(libc.sethostname(b'x', 1))",
    "os.setuid(1)",
    "socket.socket(socket.AF_INET, socket.SOCK_RAW, 1)",
]


@pytest.fixture(scope="module")
def node(start_node):
    with start_node(fncall_slots=1) as node:
        yield node


@pytest.fixture
def with_module(importer, tmp_path):
    def build(source):
        (tmp_path / "warm.py").write_text(source)
        layer = importer.build_layer(tmp_path, "warm", at="/usr/lib/python3/dist-packages")
        return {"layers": [layer.digest], "preload": ["warm"]}

    return build


@pytest.mark.parametrize("mess", MESSES)
def test_a_call_leaves_nothing_for_the_next(call, mess):
    before, made = call(LOOK, preload=["json"]), call(MESSES[mess], preload=["json"])
    assert before.exit_code == made.exit_code == 0, before.stderr + made.stderr
    assert call(LOOK, preload=["json"]).stdout == before.stdout


def test_the_fork_servers_memory_has_nothing_of_earlier_calls(call):
    secret = "secret-123456789"
    first = call(f"print(input(), {secret!r})\n{SEARCH}", stdin=secret, files={secret: secret})
    assert first.stdout.endswith(f"[b'{secret}']\n")
    assert call(SEARCH).stdout == "[]\n"


@pytest.mark.parametrize("language", ["python", "bash"])
def test_a_call_has_no_privilege(call, language):
    code = f"""{PROBE}print(*map(attempt, {[*REFUSED, "os.chroot('/tmp')"]}))
print(open("/proc/self/status").read(), repr(open("/proc/cmdline").read()))"""
    result = call(code) if language == "python" else call("python3 x", "bash", files={"x": code})
    answers, status = result.stdout.split("\n", 1)
    assert {*answers.split()} <= {*map(str, (errno.EPERM, errno.EACCES, errno.EROFS))}
    assert f"CapPrm:\t{0:016}" in status and status.endswith("''\n")


def test_the_fork_server_has_no_privilege_over_the_host(call, with_module, node):
    tries = [*REFUSED, f"os.stat({str(node.state)!r})", "c(libc.mount(None, b'/', None, 32, None))"]
    args = with_module(f"{PROBE}seen = [*map(attempt, {tries})]")
    result = call(
        "import warm; print(None in warm.seen, open('/proc/self/uid_map').read())", **args
    )
    has_worked, _, first_id, *_ = result.stdout.split()
    assert has_worked == "False" and int(first_id) > 65535


@pytest.mark.parametrize(
    "source",
    ["import mmap; m = mmap.mmap(-1, 9)", "import os; os.pipe()", "f = open('/tmp/f', 'w')"],
)
def test_a_preload_that_would_join_calls_is_refused(call, with_module, source):
    with pytest.raises(InvalidArgument, match="all calls would share"):
        call("", **with_module(source))


def test_a_file_that_the_preload_has_open_is_each_calls_own(client, with_module):
    args = with_module("f = open('/etc/passwd', 'rb', 0); f.read(1)")
    code = "import warm; print(warm.f.read(3))"
    results = client.run_fncall_batch(DSecFnCallArgs("debian", code, **args), [None] * 2)
    assert [each.stdout for each in results] == ["b'oot'\n"] * 2
