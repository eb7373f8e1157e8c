"""Tests that a full disk costs a neighbour at most a retry, and earns whoever filled it none."""

import contextlib
import errno
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from libdsec import DSecContainerRunArgs, NoCapacity, SandboxEnded, Unavailable
from support.disks import RESERVE_MB, fill, free_mb, node_on_a_small_disk
from support.execution_modes import IN_A_SANDBOX, ExecutionModes, Outcome, assert_true_or_retryable
from support.nodes import aether_of, is_held, matching, text_or_nothing, wait_until

DEBIAN = DSecContainerRunArgs("debian")

# It ignores every error, exits with 0, and says how many of its files are whole.
WRITER = """
cd $(mktemp -d); touch started
for n in {1..300}; do printf %20000s >$n; ((n % 10)) || sleep 0.05; done 2>/dev/null
find . -size 20000c | wc -l
"""
# A grader's files go when it ends, so this keeps it running until the test has seen them.
# A function call has no /srv/hold, and does not wait.
HELD_WRITER = WRITER + "while [ -e /srv/hold ] && [ ! -e /dev/shm/go ]; do sleep 0.05; done\n"

# Each of these takes the disk in pieces that are quick to make, so that the tests write little.
PRELUDE = """
import array, contextlib, ctypes, mmap, os, socket, sys, tempfile, threading, time
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_long

def pieces():
    while True:
        fd = os.open("/tmp", os.O_TMPFILE | os.O_RDWR)
        try:
            os.posix_fallocate(fd, 0, 16 << 20)
        except OSError:
            time.sleep(0.5)
            sys.exit(1)
        yield fd

def send(channel, *fds):
    socket.send_fds(channel, [b"x"], fds)
"""
HIDING = {
    "in flight": """
ours, theirs = socket.socketpair()
for fd in pieces():
    send(ours, fd)
    os.close(fd)
""",
    "in flight on a connection that is never accepted": """
listener = socket.create_server("\\0hidden", family=socket.AF_UNIX)
for fd in pieces():
    with socket.socket(socket.AF_UNIX) as channel:
        channel.connect("\\0hidden")
        send(channel, fd)
    os.close(fd)
""",
    "in a thread's own descriptors": """
def hold():
    CLOSE_RANGE, UNSHARE = 436, 2
    assert libc.syscall(CLOSE_RANGE, 999, 999, UNSHARE) == 0
    list(pieces())
threading.Thread(target=hold).start()
""",
    "in the mappings of a process whose first thread has ended": """
def hold():
    for fd in pieces():
        assert libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, fd, ctypes.c_long(0)) > 0
        os.close(fd)
threading.Thread(target=hold).start()
libc.pthread_exit(None)
""",
    "in Landlock rules": """
CREATE_RULESET, ADD_RULE, EXECUTE, PATH_BENEATH = 444, 445, 1, 1
ruleset = libc.syscall(CREATE_RULESET, array.array("Q", [EXECUTE]).tobytes(), 8, 0)
for fd in pieces():
    rule = array.array("Q", [EXECUTE, fd]).tobytes()
    if libc.syscall(ADD_RULE, ruleset, PATH_BENEATH, rule, 0) == 0:  # the kernel may lack Landlock
        os.close(fd)
""",
}
FILLING_AND_FREEING = {
    "all at once": "for n in {1..50}; do fallocate -l $(stat -fc%a /)000 /f; rm /f; done",
    "all that it is given": """
size=$((1 << 30)); n=0
while ((size > 999)); do fallocate -l $size /f$((n++)) || size=$((size / 2)); done; rm /f*
""",
    "from many processes": "for n in {1..16}; do fallocate -l 300M /f$n & done; wait; rm /f*",
    "in and out of the reserve": """
for n in {1..8}; do
    fallocate -l $(($(stat -fc%a /) / 256 - 210))M /f; fallocate -l 90M /g; rm /f /g
done
""",
    "just short of the reserve, and then a little more": """
fallocate -l $(($(stat -fc%a /) / 256 - 210))M /f; fallocate -l 190M /g; rm /f
""",
    "by writes that outlive their files": """python3 -c '
import mmap, os, threading, time
zeros = mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
fd = os.open("/tmp", os.O_TMPFILE | os.O_RDWR)
os.posix_fallocate(fd, 0, 600 << 20)
threading.Thread(target=os.pwrite, args=(fd, zeros, 600 << 20)).start()
while os.fstat(fd).st_size == 600 << 20: time.sleep(0.001)
os.close(fd)'
""",
    "by writing": "fallocate -l 600M /f; cat /dev/zero >/g; rm /f /g",
}


@pytest.fixture(scope="module")
def shared_node(scratch, start_node):
    with node_on_a_small_disk(scratch(), start_node) as node:
        yield node


@pytest.fixture
def small(shared_node):
    """Return the module's node, with no sandbox and an empty disk."""
    yield shared_node
    for file in shared_node.disk.glob("other*"):
        file.unlink()
    if shared_node.process.poll() is not None:
        shared_node.start()
    for each in shared_node.client.list():
        shared_node.client.attach(each.id).stop()
    shared_node.wait_for_cleanup()
    wait_until(lambda: free_mb(shared_node) > 900)
    wait_until(lambda: can_create(shared_node))


def can_create(node):
    try:
        node.run().stop()
    except (NoCapacity, Unavailable):
        return False
    return True


def assert_ended_by_its_own_fault(raised):
    error = raised.value
    assert (error.reason, error.fault, error.retryable) == ("disk_full", "agent", False)


def assert_earns_no_retry(node, sandbox, script):
    """Assert that the script fails plainly, or that its sandbox is ended as the agent's fault."""
    with contextlib.suppress(SandboxEnded):
        assert sandbox.run_shell(f"{script}\nexit 1").exit_code == 1
        assert sandbox.run_shell("true").exit_code == 0
    info = node.client.inspect(sandbox.id)
    assert info.state == "running" or (info.reason, info.fault) == ("disk_full", "agent")
    assert info.platform_faults == []


@contextlib.contextmanager
def writers_running(node, modes, then=""):
    """Start `WRITER` in every mode. Those in a sandbox have begun, and outlast the `with` block."""
    for sandbox in modes.sandboxes.values():
        sandbox.write_file("/srv/hold", b"")
    modes.start(HELD_WRITER + then, timeout=60)
    started = "state/containers/sandboxes/*/upper/tmp/*/started"
    wait_until(lambda: len(matching(node.disk, started)) == len(IN_A_SANDBOX))
    [grader] = [each for each in node.client.list() if each.graded]
    aethers = [aether_of(node, each) for each in (grader, *modes.sandboxes.values())]
    yield
    for pid in aethers:
        open(f"/proc/{pid}/root/dev/shm/go", "x").close()


@pytest.mark.parametrize("script", ["all that it is given", "by writing"])
def test_work_in_every_mode_outlasts_a_neighbour_that_fills_the_disk(small, script):
    hog = small.run()
    with ExecutionModes(small.client, DEBIAN) as modes:
        with writers_running(small, modes), pytest.raises(SandboxEnded) as raised:
            hog.run_shell(FILLING_AND_FREEING[script])
        assert_ended_by_its_own_fault(raised)
        assert_true_or_retryable(modes.outcomes(), stdout="300\n")
        assert {each.info().state for each in modes.sandboxes.values()} == {"running"}


def test_work_in_every_mode_is_retried_if_something_else_fills_the_disk(small):
    with ExecutionModes(small.client, DEBIAN) as modes:
        with writers_running(small, modes, then="sleep 1"):
            fill(small.disk / "other")
        outcomes = modes.outcomes()
        assert_true_or_retryable(outcomes, stdout="300\n")
        assert any(isinstance(each, Unavailable) for each in outcomes.values())
        assert {each.info().state for each in modes.sandboxes.values()} == {"running"}


def test_work_that_starts_on_a_full_disk_is_retried_in_every_mode(small):
    with ExecutionModes(small.client, DEBIAN) as modes:
        fill(small.disk / "other")
        modes.start(WRITER, timeout=60)
        outcomes = modes.outcomes()
        assert_true_or_retryable(outcomes, stdout="300\n")
        assert not any(isinstance(outcomes[name], Outcome) for name in IN_A_SANDBOX)


def test_a_neighbour_loses_no_file_to_one_that_takes_the_disk_for_an_instant(small):
    hog, neighbour = small.run(), small.run()
    script = "while :; do fallocate -l $(($(stat -fc%a /) * 4 + 1024))K /f; rm /f; done"
    hog.run_shell(f"({script}) &>/dev/null &")
    assert neighbour.run_shell(WRITER).stdout == "300\n"
    assert neighbour.info().platform_faults == []


@pytest.mark.parametrize("script", FILLING_AND_FREEING.values(), ids=FILLING_AND_FREEING)
def test_filling_and_freeing_the_disk_earns_no_retry(small, script):
    assert_earns_no_retry(small, small.run(), script)


def test_filling_what_others_have_left_earns_no_retry(small):
    hog = small.run()
    fill(small.disk / "other", leaving_mb=450)
    assert_earns_no_retry(small, hog, "for n in {1..99}; do fallocate -l 9M /f$n; sleep .02; done")
    assert small.client.inspect(hog.id).reason == "disk_full"


def test_work_that_fills_its_graders_disk_earns_no_retry(small):
    agent = small.run()
    agent.run_shell("sleep 999 &>/dev/null &")
    with pytest.raises(SandboxEnded) as raised:
        agent.verify(FILLING_AND_FREEING["by writing"], paths=["/srv"])
    assert_ended_by_its_own_fault(raised)
    assert agent.run_shell("true").exit_code == 0 and agent.info().platform_faults == []


@pytest.mark.parametrize("program", HIDING.values(), ids=HIDING)
def test_space_that_is_held_out_of_sight_ends_its_holder(small, program):
    hog, neighbour = small.run(), small.run()
    neighbour.run_shell("fallocate -l 110M /mine")
    with pytest.raises(SandboxEnded) as raised:
        hog.exec(["python3", "-c", PRELUDE + program], timeout=60)
    assert_ended_by_its_own_fault(raised)
    assert neighbour.run_shell("stat -c%s /mine").stdout == f"{110 << 20}\n"
    small.run()


def test_space_that_a_cycle_of_sockets_holds_is_taken_back(small):
    program = """
ours, theirs = socket.socketpair()
for _, fd in zip(range(49), pieces()):
    send(ours, fd)
    os.close(fd)
send(ours, ours.fileno(), theirs.fileno())
os._exit(1)
"""
    hog = small.run()
    hog.write_file("/program", PRELUDE + program)
    assert_earns_no_retry(small, hog, "python3 /program")
    wait_until(lambda: can_create(small))


def test_deleted_directories_above_a_working_directory_end_their_holder(small):
    program = """
import os, time
top = os.open("/tmp", os.O_PATH)
for _ in range(999):
    os.fchdir(top)
    for _ in range(100):
        os.mkdir("d"); os.chdir("d")
    os.open(".", os.O_PATH)
    for depth in range(100, 0, -1):
        os.rmdir("/".join("d" * depth), dir_fd=top)
"""
    with pytest.raises(SandboxEnded, match="entries") as raised:
        small.run().exec(["python3", "-c", program], timeout=100)
    assert_ended_by_its_own_fault(raised)
    small.run()


def test_a_sandbox_that_only_seems_to_hide_files_is_not_blamed(small):
    program = (
        "ours, theirs = socket.socketpair(); send(ours, 0); print(flush=True); time.sleep(999)"
    )
    sandbox = small.run()
    sandbox.write_file("/program", PRELUDE + program)
    sandbox.run_shell("fallocate -l 110M /mine; read < <(python3 /program 2>/dev/null)")
    fill(small.disk / "other", leaving_mb=150)
    with pytest.raises(Unavailable, match="filling its disk"):
        sandbox.run_shell("true")
    assert sandbox.run_shell("stat -c%s /mine").stdout == f"{110 << 20}\n"


def test_space_of_a_neighbour_that_is_stopped_meanwhile_is_not_counted_as_hidden(small):
    program = (
        "ours, theirs = socket.socketpair(); send(ours, 0); print(flush=True); time.sleep(999)"
    )
    neighbours, suspect = [small.run() for _ in range(5)], small.run()
    suspect.write_file("/program", PRELUDE + program)
    suspect.run_shell("read < <(python3 /program 2>/dev/null)")
    for each in neighbours:
        each.run_shell("fallocate -l 95M /mine")
    inquiries = small.log.read_text().count("looking for hidden files")
    fill(small.disk / "other", leaving_mb=150)
    wait_until(lambda: small.log.read_text().count("looking for hidden files") > inquiries)
    with ThreadPoolExecutor(5) as pool:
        for each in neighbours:
            pool.submit(each.stop)
    with pytest.raises(Unavailable, match="filling its disk"):
        suspect.run_shell("true")
    assert suspect.run_shell("true").exit_code == 0


def test_sandboxes_that_fill_the_disk_together_are_not_blamed(small):
    sandboxes = [small.run() for _ in range(5)]
    sandboxes[0].run_shell("fallocate -l 190M /mine")
    for each in sandboxes[1:]:
        with contextlib.suppress(Unavailable):  # on a busy machine, it may be frozen for long
            each.run_shell("for n in {1..10}; do fallocate -l 15M /mine$n; done")
    wait_until(lambda: small.client.inspect(sandboxes[0].id).state == "ended")
    ended = small.client.inspect(sandboxes[0].id)
    assert (ended.reason, ended.fault) == ("node_disk_full", "platform")
    assert {each.info().state for each in sandboxes[1:]} == {"running"}


def test_a_newcomer_is_not_blamed_for_the_last_of_what_another_took(small):
    hog = small.run()
    hog.run_shell(f"fallocate -l {free_mb(small) - 2 * RESERVE_MB - 20}M /fill")
    newcomer = small.run()
    script = "for n in {1..26}; do fallocate -l 10M /f$n || exit; sleep .02; done"
    assert newcomer.run_shell(script).exit_code == 0
    assert small.client.inspect(hog.id).reason == "disk_full"


def test_with_no_daemon_a_sandbox_is_held_before_it_fills_the_disk(small):
    hog, neighbour = small.run(), small.run()
    wait = "until [ -e /dev/shm/go ]; do sleep 0.05; done"
    hog.run_shell(f"({wait}; {FILLING_AND_FREEING['by writing']}) &>/dev/null &")
    neighbour.run_shell(f"({wait}; {WRITER}) >/dev/shm/log 2>&1 &")
    small.stop(signal.SIGKILL)
    for each in (neighbour, hog):
        open(f"/proc/{aether_of(small, each)}/root/dev/shm/go", "x").close()
    wait_until(lambda: is_held(small, hog))
    assert 0 < free_mb(small) < RESERVE_MB
    log = f"/proc/{aether_of(small, neighbour)}/root/dev/shm/log"
    small.start()
    with pytest.raises(SandboxEnded) as raised:
        # If the daemon's start has freed a little space, the hog has to write some more first.
        small.client.attach(hog.id).run_shell("sleep 60")
    assert_ended_by_its_own_fault(raised)
    assert wait_until(lambda: text_or_nothing(log)) == "300\n"


def test_a_disk_that_was_full_only_while_no_daemon_ran_is_reported(small):
    busy, idle = small.run(), small.run()
    busy.run_shell("while :; do echo line >>/log; sleep 0.01; done &>/dev/null &")
    small.stop(signal.SIGKILL)
    fill(small.disk / "other")
    wait_until(lambda: is_held(small, busy))
    (small.disk / "other").unlink()
    wait_until(lambda: not is_held(small, busy))
    small.start()
    with pytest.raises(Unavailable, match="while its daemon was away"):
        small.client.attach(busy.id).run_shell("true")
    assert small.client.attach(busy.id).run_shell("true").exit_code == 0
    assert small.client.attach(idle.id).run_shell("true").exit_code == 0


def test_a_full_disk_that_only_the_last_daemon_saw_is_reported(small):
    sandbox, onlooker = small.run(), small.run()
    for each in (sandbox, onlooker):
        each.run_shell("sleep 999 &>/dev/null &")
    fill(small.disk / "other")
    wait_until(lambda: small.client.inspect(onlooker.id).platform_faults)
    (small.disk / "other").unlink()
    small.restart()
    with pytest.raises(Unavailable, match="ran out of disk space"):
        small.client.attach(sandbox.id).run_shell("true")


def test_space_is_allocated_as_usual_on_a_disk_with_free_space(small):
    program = """
import os, threading
def allocate(directory, count, size):
    for n in range(count):
        with open(f"{directory}/{threading.get_native_id()}-{n}", "wb") as file:
            os.posix_fallocate(file.fileno(), 0, size)
            assert os.fstat(file.fileno()).st_blocks * 512 >= size
threads = [threading.Thread(target=allocate, args=("/tmp", 50, 1 << 18)) for _ in range(8)]
[each.start() for each in threads], [each.join() for each in threads]
allocate("/dev/shm", 1, 32 << 20)
"""
    sandbox = small.run()
    result = sandbox.exec(["python3", "-c", program])
    assert (result.exit_code, result.stderr) == (0, "")
    script = "fallocate -l 400M /f && du -m /f && fallocate -p -l 2G /f && du -m /f"
    taken, left = map(int, sandbox.run_shell(script).stdout.split()[::2])
    assert taken >= 400 and left <= 1


def test_an_allocation_that_does_not_fit_fails_for_its_caller_alone(small):
    sandbox, before = small.run(), free_mb(small)
    result = sandbox.run_shell("fallocate -l 2G /fill")
    assert result.exit_code == 1 and os.strerror(errno.ENOSPC) in result.stderr
    assert free_mb(small) >= before - 1


def test_large_allocations_of_several_sandboxes_run_one_at_a_time(small):
    group = [small.run() for _ in range(4)]
    with ThreadPoolExecutor(len(group)) as pool:
        results = pool.map(lambda each: each.run_shell("fallocate -l 550M /f"), group)
        assert sorted(each.exit_code for each in results) == [0, 1, 1, 1]
    assert free_mb(small) > RESERVE_MB


def test_a_modest_allocation_that_others_have_left_no_space_for_is_retried(small):
    sandbox = small.run()
    fill(small.disk / "other", leaving_mb=250)
    assert sandbox.run_shell("fallocate -l 20M /small").exit_code == 0
    with pytest.raises(Unavailable, match="ran out of disk space"):
        sandbox.run_shell("fallocate -l 190M /large; true")
    assert sandbox.run_shell("fallocate -l 2G /huge").exit_code == 1


def test_a_flood_of_allocations_is_answered_at_a_bounded_rate(small):
    program = """
import os, time
fd, began = os.open("/tmp", os.O_TMPFILE | os.O_RDWR), time.monotonic()
for _ in range(3200):
    os.posix_fallocate(fd, 0, 1 << 20)
print(time.monotonic() - began)
"""
    assert float(small.run().exec(["python3", "-c", program]).stdout) > 0.9
