"""Tests faults of the gateway, upstreams and the resolver, and agents that try to fake them.

Every daemon here runs in a `PrivateNetwork`, so no packet can leave the tests' own namespaces.
"""

import contextlib
import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsec.tools.harness.private_network import OTHER, WEB, PrivateNetwork
from libdsec import DSecContainerRunArgs, Unavailable
from support.execution_modes import IN_A_SANDBOX, ExecutionModes, assert_true_or_retryable
from support.faulty_servers import CONTENT, LARGE_BYTES, SERVICES, FaultyServer
from support.nodes import BIN, wait_until
from support.signals import stopped

pytestmark = pytest.mark.slow

PACKAGES = dict.fromkeys(SERVICES, True)
EVERYTHING = {"*": True}
TRUE_OUTPUT = CONTENT.decode()
BLACK_HOLE = "203.0.113.99"
"""Nothing on the private network's own link has this address."""
FETCH_AGAIN = "curl -fs open.web.test && curl -fs pypi.dsec.internal/simple/again/"
_numbers = itertools.count()


def new_name(prefix="name"):
    """Return a name that no cache has."""
    return f"{prefix}{next(_numbers)}"


def fetch_package(name=None, options="-m 2"):
    name = name or new_name()
    return f"curl -fs {options} pypi.dsec.internal/files/{name}/{name}"


def fetch_by_name(options="-m 2"):
    return f"curl -fs {options} -H 'Host: open.web.test' {new_name()}.test"


@pytest.fixture(scope="module")
def private_network(scratch):
    with contextlib.ExitStack() as stack:
        private_network = PrivateNetwork(directory := scratch(), stack)
        private_network.resolv_conf = directory / "resolv.conf"
        private_network.resolv_conf.write_text(f"nameserver {OTHER}\n")
        private_network.put("open.web.test/index", CONTENT)
        yield private_network


@pytest.fixture(scope="module")
def upstream(private_network, scratch):
    with contextlib.closing(FaultyServer(private_network, scratch(), "upstream")) as server:
        yield server


@pytest.fixture(scope="module")
def resolver(private_network, scratch):
    with contextlib.closing(FaultyServer(private_network, scratch(), "resolver")) as server:
        yield server


@pytest.fixture(scope="module")
def start_networked_node(start_node, private_network, upstream, resolver):
    command = [*private_network.on_the_host, BIN / "dsecd"]
    return lambda **settings: start_node(command=command, services=SERVICES, **settings)


@pytest.fixture(scope="module")
def node(start_networked_node, upstream, resolver):
    """Return a node whose gateway has seen both servers work, and has cached `FETCH_AGAIN`."""
    with start_networked_node(stop_sandboxes_on_exit=False) as node:
        with node.run(network_rules=PACKAGES | EVERYTHING) as sandbox:
            assert sandbox.run_shell(FETCH_AGAIN).exit_code == 0
        node.fetched_at = time.monotonic()
        wait_until(lambda: {"/files/pip", "/files/semver.tgz"} <= {*upstream.requests()})
        wait_until(lambda: "example.com" in resolver.requests())
        yield node


def causes(sandbox):
    return [each.cause for each in sandbox.info().platform_faults]


def run_side_by_side(create, rules, scripts, timeout=60):
    """Run each script in a sandbox of its own. Return the results or errors, and the sandboxes."""
    sandboxes = [create(network_rules=rules) for _ in scripts]

    def run(sandbox, script):
        try:
            return sandbox.run_shell(script, timeout=timeout)
        except Unavailable as error:
            return error

    with ThreadPoolExecutor(len(scripts)) as pool:
        results = [*pool.map(run, sandboxes, scripts)]
    return results, sandboxes


def assert_no_retry(create, rules, scripts, timeout=60):
    results, sandboxes = run_side_by_side(create, rules, scripts, timeout)
    assert [each for each in results if isinstance(each, Unavailable)] == []
    assert [causes(each) for each in sandboxes] == [[]] * len(scripts)
    return results


def in_every_mode(node, rules):
    return ExecutionModes(
        node.client, DSecContainerRunArgs("debian", network_rules=rules), IN_A_SANDBOX
    )


@pytest.mark.parametrize(
    ("of_upstream", "of_resolver"),
    [("killed", "killed"), ("stopped", "stopped"), ("trickling", "slow"), ("503", "SERVFAIL")],
)
def test_a_failing_upstream_or_resolver_spoils_no_result_anywhere(
    node, upstream, resolver, of_upstream, of_resolver
):
    """The two fail side by side, and each sandbox needs only one of them."""
    with (
        in_every_mode(node, PACKAGES) as installing,
        in_every_mode(node, EVERYTHING) as browsing,
        upstream.failing(of_upstream),
        resolver.failing(of_resolver),
    ):
        installing.start(f"{fetch_package()} || true", timeout=30)
        browsing.start(f"{fetch_by_name()} || true", timeout=30)
        found = {"upstream of pypi": installing.outcomes(), "resolver": browsing.outcomes()}
    for part, outcomes in found.items():
        assert_true_or_retryable(outcomes, stdout=TRUE_OUTPUT)
        assert all(f"{part} failed" in str(each) for each in outcomes.values())


def test_a_resolver_that_denies_every_name_is_a_fault(create, resolver):
    with resolver.failing("NXDOMAIN"), pytest.raises(Unavailable, match="no longer finds"):
        create(network_rules=EVERYTHING).run_shell(fetch_by_name())


@pytest.mark.parametrize("how", ["429", "truncated", "corrupt", "404", "hung under /files"])
def test_wrong_answers_of_every_kind_of_upstream_are_faults(create, upstream, how):
    name = new_name()
    urls = [f"pypi.dsec.internal/files/{name}/{name}", f"npm.dsec.internal/{name}/-/{name}.tgz"]
    if how in ("429", "truncated"):
        urls += [f"apt.dsec.internal/debian/pool/{name}", f"notes.dsec.internal/{name}"]
    scripts = [f"curl -fs -m 1 {each} || true" for each in urls]
    with upstream.failing(how):
        results, _ = run_side_by_side(create, PACKAGES, scripts)
    assert [type(each) for each in results] == [Unavailable] * len(scripts)


def test_an_archive_that_no_longer_takes_the_nodes_credentials_is_a_fault(create, upstream):
    sandbox = create(network_rules=PACKAGES)
    fetch = "curl -fs apt.dsec.internal/debian/pool/{}"
    for _ in range(5):  # the probe's file is the first that comes quickly
        assert sandbox.run_shell(fetch.format(new_name())).stdout == TRUE_OUTPUT
    with upstream.failing("401 under /debian/pool/closed"):
        assert sandbox.run_shell(fetch.format("closed")).exit_code == 22
    with upstream.failing("401"), pytest.raises(Unavailable, match=r"credentials|401"):
        sandbox.run_shell(fetch.format(new_name()))


def test_a_file_that_does_not_match_its_index_never_arrives_whole(create, upstream):
    sandbox = create(network_rules=PACKAGES)
    with (
        upstream.failing("corrupt under /files"),
        pytest.raises(Unavailable, match="does not match its sha256") as caught,
    ):
        sandbox.run_shell(fetch_package())
    assert caught.value.result.exit_code != 0


def test_a_timeout_on_a_hung_upstream_is_raised_once(create, upstream):
    sandbox = create(network_rules=PACKAGES)
    with upstream.failing("stopped"), pytest.raises(Unavailable, match="did not answer") as caught:
        sandbox.run_shell(fetch_package(options=""), timeout=2)
    assert caught.value.result.outcome == "timed_out"
    assert sandbox.run_shell(fetch_package(options="")).stdout == TRUE_OUTPUT


def test_an_outage_between_calls_is_raised_by_the_next_even_after_a_restart(node, upstream):
    sandbox, bystander = (node.run(network_rules=PACKAGES) for _ in range(2))
    done = new_name("done")
    bystander.run_shell("sleep 999 >/dev/null 2>&1 &")
    job = f"""while {fetch_package("each$i", "")}; do i=$((i + 1)); sleep 0.1; done
        curl -s notes.dsec.internal/{done}"""
    sandbox.run_shell(f"({job}) >/log 2>&1 &")
    node.stop(signal.SIGKILL)
    with upstream.failing("503"):
        wait_until(lambda: f"/notes/{done}" in upstream.requests())
    node.start()
    with node.client.attach(sandbox.id) as sandbox, node.client.attach(bystander.id) as bystander:
        with pytest.raises(Unavailable, match=r"upstream of \w+ failed.*503"):
            sandbox.run_shell("cat /log")
        assert sandbox.run_shell("cat /log").exit_code == 0
        assert causes(sandbox) and not causes(bystander)


def test_faults_that_the_gateway_or_the_program_outlasts_are_none(create, upstream):
    sandbox = create(network_rules=PACKAGES)
    with upstream.failing("flaky under /files/once"):
        assert sandbox.run_shell(fetch_package(new_name("once"), "")).stdout == TRUE_OUTPUT
    with ThreadPoolExecutor(1) as pool:
        with upstream.failing("stopped"):
            result = pool.submit(sandbox.run_shell, fetch_package(options=""))
            time.sleep(4)
        assert result.result().stdout == TRUE_OUTPUT
    assert causes(sandbox) == []


def test_a_timeout_that_a_stall_explains_is_a_fault_though_all_was_answered(create, upstream):
    sandbox = create(network_rules=PACKAGES)
    with ThreadPoolExecutor(1) as pool:
        with upstream.failing("stopped"):
            script = f"{fetch_package(options='')}; sleep 900"
            result = pool.submit(sandbox.run_shell, script, timeout=6)
            time.sleep(5)
        with pytest.raises(Unavailable, match="upstream of pypi"):
            result.result()


def test_a_second_name_server_takes_over_in_time(private_network, resolver, create):
    sandbox = create(network_rules=EVERYTHING)
    private_network.resolv_conf.write_text(f"nameserver {OTHER}\nnameserver {WEB}\n")
    private_network.names["example.com"] = [WEB]
    try:
        with resolver.failing("stopped"):
            assert sandbox.run_shell(fetch_by_name("-m 4")).stdout == TRUE_OUTPUT
    finally:
        private_network.resolv_conf.write_text(f"nameserver {OTHER}\n")


def test_no_name_or_address_earns_a_retry(create):
    scripts = [
        "getent hosts broken.test",
        "getent hosts no.such.name",
        "timeout 3 getent hosts slow.test",
        "for n in $(seq 40); do timeout 2 getent hosts slow$n.test & done; wait; false",
        f"curl -sm 3 {BLACK_HOLE}",
    ]
    assert all(each.exit_code for each in assert_no_retry(create, EVERYTHING, scripts))


def test_a_closed_networks_resolver_earns_no_retry(start_networked_node, resolver):
    with resolver.failing("closed"), start_networked_node() as node:
        sandbox = node.run(network_rules=EVERYTHING)
        assert sandbox.run_shell(fetch_by_name("")).stdout == TRUE_OUTPUT
        assert sandbox.run_shell("getent hosts outside.invalid").exit_code == 2
        with resolver.failing("SERVFAIL"), pytest.raises(Unavailable, match="resolver failed"):
            sandbox.run_shell(fetch_by_name(""))


def test_no_request_to_an_upstream_earns_a_retry(create):
    urls = ["pypi.dsec.internal/simple/{}/", "npm.dsec.internal/{}", "notes.dsec.internal/{}"]
    scripts = [
        " & ".join(f"curl -fsm 4 {each.format(name)} >/dev/null && echo served" for each in urls)
        + " & wait"
        for name in ("broken", "busy", "cut", "slow", "missing")
    ]
    scripts.append(fetch_package("heavy"))  # it is offered, and its first byte takes a minute
    scripts.append("for n in $(seq 30); do curl -sm 0.005 npm.dsec.internal/hasty$n; done >&2")
    assert [each.stdout for each in assert_no_retry(create, PACKAGES, scripts)] == [""] * 7


def test_reading_slowly_earns_no_retry(create, upstream):
    """The upstream hangs up on the slow reader of an uncached file, and the gateway asks again."""
    name = new_name("large")
    fetches = [fetch_package(name, ""), f"curl -fs apt.dsec.internal/debian/dists/{name}"]
    scripts = [f"{each} | {{ sleep 4; wc -c; }}" for each in fetches]
    results = assert_no_retry(create, PACKAGES, scripts)
    assert [int(each.stdout) for each in results] == [LARGE_BYTES] * 2
    assert upstream.requests().count(f"/debian/dists/{name}") > 1


_FLOOD = """
import contextlib, socket, time
query = bytes.fromhex("000001000001000000000000") + b"\\x08%08d\\x04test\\0\\0\\1\\0\\1"
request = b"GET /simple/%s%d/ HTTP/1.1\\r\\nHost: pypi.dsec.internal\\r\\n\\r\\n"
address = socket.gethostbyname("pypi.dsec.internal")
datagrams = socket.socket(type=socket.SOCK_DGRAM)
for number in range(20000):
    datagrams.sendto(query % number, ("198.18.0.1", 53))
    with contextlib.suppress(OSError), socket.create_connection((address, 80), 0.1) as connection:
        connection.send(request % (b"slow" if number == 9 else b"flood", number))
    time.sleep(0.001)
"""


@pytest.mark.slow
def test_flooding_the_gateway_earns_no_retry(create, upstream):
    """One of the agent's requests hangs, so the gateway probes in the midst of the flood."""
    sandbox, before = create(network_rules=PACKAGES | EVERYTHING), len(upstream.requests())
    sandbox.spawn(["python3", "-c", _FLOOD])
    wait_until(lambda: upstream.requests()[before:].count("/simple/pip/") >= 2, timeout=60)
    assert sandbox.run_shell("false").exit_code == 1
    assert causes(sandbox) == []


def test_running_into_an_upstreams_rate_limit_earns_no_retry(create, upstream):
    sandbox = create(network_rules=PACKAGES)
    flood = "curl -sZ --parallel-immediate -m 1 'pypi.dsec.internal/simple/rush[1-2000]/'"
    with upstream.failing("rate-limited"):
        process = sandbox.spawn(["sh", "-c", f"exec {flood} >/dev/null"])
        wait_until(lambda: "too many: /simple/pip/" in upstream.requests(), timeout=60)
        process.kill()
        assert sandbox.run_shell("false").exit_code == 1
    assert causes(sandbox) == []


@pytest.mark.slow
def test_what_has_been_fetched_before_bridges_an_outage(node, create, upstream, resolver):
    """The cached answers have to be stale first, which takes time.

    So this test comes late in the file, but before those that kill the gateway.
    """
    time.sleep(max(0, node.fetched_at + 61 - time.monotonic()))  # neither is fresh any longer
    with upstream.failing("503"), resolver.failing("SERVFAIL"):
        result = create(network_rules=PACKAGES | EVERYTHING).run_shell(FETCH_AGAIN)
    assert result.exit_code == 0
    assert result.stdout.startswith(TRUE_OUTPUT) and "/files/again/" in result.stdout
    assert upstream.requests().count("/simple/again/") == 2
    # The first lookup made two queries. The gateway does not wait long for a later one's answer.
    wait_until(lambda: resolver.requests().count("open.web.test") > 2)


@pytest.mark.parametrize("how", ["killed", "stopped", "slow"])
def test_a_failing_gateway_spoils_no_result_anywhere(node, how):
    with in_every_mode(node, PACKAGES) as modes:
        gateway, script = node.gateway(), f"{fetch_package(options='-m 2')} || true"
        if how == "killed":
            os.kill(gateway, signal.SIGKILL)
            modes.start(script, timeout=30)
        for stall in range({"killed": 0, "stopped": 1, "slow": 3}[how]):
            with stopped(gateway):
                if stall == 0:
                    modes.start(script, timeout=30)
                time.sleep(4 if how == "stopped" else 1.3)
            time.sleep(0.005)
        outcomes = modes.outcomes()
    assert_true_or_retryable(outcomes, stdout=TRUE_OUTPUT)


def test_a_stopped_gateway_touches_only_those_that_need_it(node, create):
    user, bystander = (create(network_rules=EVERYTHING) for _ in range(2))
    assert bystander.run_shell(f"{fetch_by_name('')}; sleep 0.5").stdout == TRUE_OUTPUT
    bystander.run_shell("sleep 999 >/dev/null 2>&1 &")
    with stopped(node.gateway()):
        with pytest.raises(Unavailable, match="gateway stalled") as caught:
            user.run_shell(f"{fetch_by_name('')}", timeout=1)
        assert caught.value.result.outcome == "timed_out"
        assert bystander.run_shell("false").exit_code == 1
    for each in (bystander, user):
        assert each.run_shell(fetch_by_name("")).stdout == TRUE_OUTPUT
    assert causes(bystander) == []


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_the_gateways_absence_touches_an_open_connection(node, create, number):
    sandbox, gateway = create(network_rules=EVERYTHING), node.gateway()
    bystander = create(network_rules=EVERYTHING)
    bystander.run_shell("sleep 999 >/dev/null 2>&1 &")
    shell = sandbox.session()
    shell.run_shell(f"exec 7<>/dev/tcp/{WEB}/80; sleep 0.5")
    os.kill(gateway, number)
    try:
        with pytest.raises(Unavailable, match=r"gateway (stalled|died)"):
            shell.run_shell("read -t 1 <&7; true")
        assert bystander.run_shell("true").exit_code == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(gateway, signal.SIGCONT)
    assert create(network_rules=EVERYTHING).run_shell(fetch_by_name("")).stdout == TRUE_OUTPUT
    assert causes(bystander) == []


def test_a_later_stall_does_not_hide_the_one_that_a_job_failed_in(node, create, upstream):
    """The job has ended by the second stall, but the gateway is still serving its request."""
    sandbox, gateway = create(network_rules=PACKAGES), node.gateway()
    with upstream.failing("stopped"):
        sandbox.run_shell(f"{fetch_package(options='-m 1.5')} &>/dev/null &")
        time.sleep(0.3)
        for _ in range(2):
            with stopped(gateway):
                time.sleep(1.5)
            time.sleep(1.2)
    with pytest.raises(Unavailable):
        sandbox.run_shell("true")
    assert "the network's gateway stalled" in causes(sandbox)


def test_a_stall_of_the_gateway_while_no_daemon_runs_is_found(node):
    sandbox, bystander = (node.run(network_rules=EVERYTHING) for _ in range(2))
    bystander.run_shell("sleep 999 >/dev/null 2>&1 &")
    sandbox.run_shell("while :; do echo >/dev/udp/198.18.0.1/53; sleep 0.3; done &>/dev/null &")
    gateway = node.gateway()
    node.stop(signal.SIGKILL)
    with stopped(gateway):
        time.sleep(1.5)
    node.start()
    with node.client.attach(sandbox.id) as sandbox, node.client.attach(bystander.id) as bystander:
        with pytest.raises(Unavailable, match="gateway stalled"):
            sandbox.run_shell("true")
        assert sandbox.run_shell("true").exit_code == bystander.run_shell("true").exit_code == 0


@pytest.mark.slow
@pytest.mark.parametrize("by_a_new_daemon", [False, True])
def test_a_gateway_that_stays_stopped_is_replaced(start_networked_node, by_a_new_daemon):
    with start_networked_node(stop_sandboxes_on_exit=False) as node:
        sandbox, first = node.run(network_rules=EVERYTHING), node.gateway()
        with stopped(first):
            if by_a_new_daemon:
                node.restart()
                sandbox = node.client.attach(sandbox.id)
            wait_until(lambda: node.gateway() not in (None, first), timeout=90)
        sandbox.set_network_rules(EVERYTHING)  # it waits until the new one is ready
        assert sandbox.run_shell(fetch_by_name("")).stdout == TRUE_OUTPUT
