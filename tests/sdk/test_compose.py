"""Compose files, as the adapters read and start them."""

import json
import os
import signal

import pytest

from libdsec import InvalidArgument, NotFound, SandboxEnded, SandboxLost, Unsupported
from libdsec.adapters._compose import services_of
from libdsec.adapters._compose_files import interpolate, merged, read_document
from libdsec.adapters._group import Group
from support.nodes import aether_of, wait_until
from support.trees import write_files

VARIABLES = {"A": "a", "EMPTY": ""}
IDLE = {"image": "debian", "command": "sleep infinity"}


@pytest.fixture
def read(tmp_path):
    def read(text, **files):
        text = text if isinstance(text, str) else json.dumps({"services": text})
        path = write_files(tmp_path, files | {"compose.yaml": text}) / "compose.yaml"
        return services_of(read_document(path, VARIABLES), tmp_path, VARIABLES)

    return read


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$A-${A}b $$A $NONE. $ 5$", "a-ab $A . $ 5$"),
        ("${EMPTY:-x}${EMPTY-y}${NONE-z}", "xz"),
        ("${EMPTY:+x}${EMPTY+y}${NONE+z}${A:?no}", "ya"),
        ("${NONE:-${NONE:-$A}}!", "a!"),
    ],
)
def test_variables(text, expected):
    assert interpolate(text, VARIABLES) == expected


def test_a_service(read, tmp_path):
    text = """
        x-base: &base {image: debian, user: "7", mem_limit: 1.5g}
        networks: {default: {internal: true}}
        services:
          a:
            <<: *base
            user: 1000
            build: {context: sub, args: [A, NONE, B=1]}
            entrypoint: ""
            command: echo "a b" $$A
            env_file: [one.env, {path: none, required: false}]
            environment: {FLAG: no, MODE: 022, A: , OVER: mine, TEXT: ""}
            deploy: {resources: {limits: {cpus: "0.5"}}}
            healthcheck: {test: check, interval: 1m30s}
            links: ["b:other"]
            volumes: [/data, "own:/more"]
            privileged: False
          b: {image: debian, network_mode: none}
          c: {image: debian, profiles: [debug]}
    """
    env = "# no\nexport OVER=1\nONE='$A #'\nTWO=\"$A\\n\\$A\" # no\r\nTHREE=$ONE # no\n"
    a, b = read(text, **{"one.env": env}).values()
    assert {name: value for name, value in a.run_args.items() if value is not None} == {
        "env": {"FLAG": "no", "MODE": "022", "A": "a", "OVER": "mine", "TEXT": ""}
        | {"ONE": "$A #", "TWO": "a\n$A", "THREE": "$A #"},
        "init_user": "1000",
        "memory_limit_mb": 1536,
        "cpu_cores_limit": 0.5,
    }
    assert (a.entrypoint, a.command, [each.target for each in a.volumes]) == (
        [],
        ["echo", "a b", "$A"],
        ["/data", "/more"],
    )
    assert a.build["dockerfile"] == tmp_path / "sub/Dockerfile"
    assert a.build["build_args"] == {"A": "a", "B": "1"}
    assert a.healthcheck == {"Test": ["CMD-SHELL", "check"], "Interval": 90e9}
    assert (a.has_network, a.reaches_out, b.has_network, b.aliases) == (
        True,
        False,
        False,
        ["b", "other"],
    )


def test_a_later_file_is_laid_over():
    lower = {"command": ["a"], "build": "x", "environment": ["A=1", "B=1"], "ports": ["1"]}
    upper = {"command": ["b"], "build": {"target": "t"}, "environment": {"B": "2"}, "ports": ["2"]}
    assert merged(lower, upper) == {
        "command": ["b"],
        "build": {"context": "x", "target": "t"},
        "environment": {"A": "1", "B": "2"},
        "ports": ["1", "2"],
    }
    lower = {"env_file": "a", "dns": ["::1"], "extra_hosts": ["h:::1", "i=::1"]}
    assert merged(lower, {"env_file": "b", "dns": "::1", "extra_hosts": {"h": "::2"}}) == {
        "env_file": ["a", "b"],
        "dns": ["::1"],
        "extra_hosts": {"h": ["::2"], "i": ["::1"]},
    }


def test_include_and_extends_keep_each_files_own_paths(read, tmp_path):
    files = {
        "db/compose.yaml": "services: {db: {build: ., volumes: ['./init:/init:ro']}}\n"
        "networks: {default: {internal: true}}",
        "db/.env": "TAG=own\nA=outer wins",
        "db/more.yaml": "services: {db: {image: 'db:${TAG}-$A', environment: [TAG]}}",
        "base/base.yaml": "services: {low: {image: low, env_file: env}, high: {extends: low}}",
        "base/env": "ONE=1\nTWO=1",
    }
    text = """
        include: [{path: [db/compose.yaml, db/more.yaml]}]
        networks: {default: }
        services:
          app:
            extends: {file: base/base.yaml, service: high}
            environment: {TWO: $$2}
            depends_on: [db]
            deploy: {resources: {reservations: {devices: [{count: 2, capabilities: [gpu]}]}}}
    """
    app, db = read(text, **files).values()
    assert (app.image, app.run_args["env"]) == ("low", {"ONE": "1", "TWO": "$2"})
    assert (app.run_args["gpus"], app.reaches_out, db.run_args["env"]) == (2, False, {"TAG": "own"})
    assert (db.image, db.build["context"]) == ("db:own-a", tmp_path / "db")
    assert [(x.path, x.is_read_only) for x in db.volumes] == [(tmp_path / "db/init", True)]


def test_a_bind_with_no_type_starts_from_its_own_file(read, tmp_path):
    included = "services: {a: {image: debian, volumes: [{source: ./data, target: /data}]}}"
    files = {"sub/compose.yaml": included, "sub/data": "its own", "data": "another"}
    [service] = read("include: [sub/compose.yaml]", **files).values()
    assert [each.path for each in service.volumes] == [tmp_path / "sub/data"]


OWN = "services: {a: {image: debian, volumes: ['v:/v']}}\n"
BOMB = "x-0: &a0 [a]\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("given", "kind", "cause"),
    [
        ({"a": IDLE | {"cap_drop": ["ALL"]}}, Unsupported, "'a'.*`cap_drop`"),
        ({"a": IDLE | {"network_mode": "host"}}, Unsupported, "network_mode: host"),
        ({"a": IDLE | {"volumes": ["../x:/x:ro"]}}, Unsupported, "host's '../x'"),
        ({"a": IDLE | {"volumes": ["/etc:/x"]}}, Unsupported, "outside the task"),
        ({"a": IDLE | {"volumes": [".:/x", "./y:/y:ro"]}}, Unsupported, "unless it is read-only"),
        ({"a": IDLE | {"volumes": ["./x:/x:ro", "/x/y"]}}, Unsupported, "written within /x"),
        ({"a": IDLE | {"volumes": ["v:/x:nocopy"]}}, Unsupported, "`nocopy`"),
        (OWN + "volumes: {v: {external: true}}", Unsupported, "`external` in the volume"),
        (OWN + "volumes: {v: {driver_opts: {o: bind}}}", Unsupported, "`driver_opts`"),
        (OWN + "networks: {default: {external: true}}", Unsupported, "`external` in the network"),
        ({"a": IDLE | {"extra_hosts": ["h:host-gateway"]}}, Unsupported, "lead to the host"),
        ({"a": IDLE | {"dns": "192.0.2.1"}, "b": IDLE}, Unsupported, "its own `dns`"),
        ({"a": IDLE | {"volumes": [".:/x", "/x/y"]}}, Unsupported, "within a bind mount"),
        ({"a": IDLE | {"volumes": ["./h:/etc/hosts"]}}, Unsupported, "anything at /etc/hosts"),
        ({"a": IDLE | {"volumes": [{"source": "/etc", "target": "/x"}]}}, Unsupported, "outside"),
        ({"a": IDLE | {"volumes": ["v:/x:ro"], "privileged": True}}, Unsupported, "a microVM"),
        ({"a": IDLE | {"gpus": "all"}}, Unsupported, "set `count`"),
        ({"a": IDLE | {"runtime": "runsc"}}, Unsupported, "runtime: runsc"),
        ({"a": {"extends": "a"}}, InvalidArgument, "in a circle"),
        ("include: [compose.yaml]", InvalidArgument, "in a circle"),
        ("include: [{}]", InvalidArgument, "is malformed"),
        ({"a": IDLE | {"tmpfs": "/x:suid"}}, Unsupported, "'suid' on a tmpfs"),
        ({"a": IDLE | {"tmpfs": "/x", "privileged": True}}, Unsupported, "a microVM"),
        ({"a": IDLE | {"volumes": ["v:/x", "v:/y"], "network_mode": "none"}}, Unsupported, "share"),
        ({"a": IDLE | {"networks": ["n"]}, "b": IDLE}, Unsupported, "separate networks"),
        ({"a": IDLE | {"depends_on": ["a"]}}, InvalidArgument, "depend on each other"),
        ({"a": IDLE | {"depends_on": ["b"]}}, InvalidArgument, "'b', which is no service"),
        ({"a": IDLE | {"mem_limit": "much"}}, InvalidArgument, "'much' is not a size"),
        ({"a": IDLE | {"env_file": "none"}}, NotFound, "no file"),
        ({"a": {"image": "${NONE:?say which}"}}, InvalidArgument, "NONE is not set: say which"),
        ({"a": {"image": "${A"}}, InvalidArgument, "malformed variable"),
        ({"a": {}}, InvalidArgument, "needs `image` or `build`"),
        ({"a": "debian"}, InvalidArgument, "'a' is malformed"),
        ("", InvalidArgument, "not a compose file"),
        ("services: [", InvalidArgument, "line 1"),
        ("services: !reset {}", InvalidArgument, "!reset"),
        pytest.param("[" * 5000, InvalidArgument, "cannot read", id="deep"),
        pytest.param(BOMB, InvalidArgument, "100000 values", id="aliases"),
    ],
)
def test_what_is_refused(read, given, kind, cause):
    with pytest.raises(kind, match=cause):
        read(given)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("service", "cause"),
    [
        ({"command": "sh -c 'echo why; exit 3'"}, "it ended with exit code 3: why"),
        ({"healthcheck": {"test": "echo why; false", "interval": "50ms"}}, "last try.* 1: why"),
    ],
)
async def test_a_service_that_fails_takes_the_others_along(read, node, monkeypatch, service, cause):
    monkeypatch.setenv("DSEC_ADDRESS", node.address)
    services = read({"a": IDLE, "b": IDLE | service | {"depends_on": ["a"]}})
    with pytest.raises(SandboxEnded, match=f"'b': .*{cause}"):
        await Group(services).start({}, {"job": "failing"})
    assert node.client.list(job="failing") == []


@pytest.mark.anyio
async def test_restarts_volumes_and_a_lost_service(read, node, monkeypatch):
    monkeypatch.setenv("DSEC_ADDRESS", node.address)
    twice = ["sh", "-c", "test -e /data/ran && exec sleep 99; >/data/ran; false"]
    a = IDLE | {"healthcheck": {"test": "getent hosts b"}}  # so b cannot wait for its health
    b = {"image": "debian", "command": twice, "restart": "on-failure", "volumes": ["/data"]}
    b["healthcheck"] = {"test": "pgrep -x sleep"}  # A restart can take longer than SETTLING_S.
    group = Group(read({"a": a, "b": b | {"depends_on": ["a"]}}))
    await group.start({}, {})
    try:
        assert (await group.sandboxes["b"].exec(["pgrep", "-cx", "sleep"])).stdout == "1\n"
        await group.check()
        os.kill(aether_of(node, lost := group.sandboxes["b"]), signal.SIGKILL)
        wait_until(lambda: node.client.inspect(lost.id).fault)
        with pytest.raises(SandboxLost, match="'b' was lost"):
            await group.check()
    finally:
        await group.stop()


@pytest.mark.anyio
async def test_bound_files_and_names(read, node, monkeypatch, tmp_path):
    monkeypatch.setenv("DSEC_ADDRESS", node.address)
    volumes = ["./data:/etc/apt", "./tool:/bin/tool:ro,z", "./absent:/new", "v:/kept:ro"]
    service = IDLE | {"volumes": volumes, "extra_hosts": ["home.test:127.0.0.9"], "dns": "::1"}
    group = Group(read({"a": service}, **{"data/one": "1", "tool": "tool"}))
    await group.start({}, {})
    try:
        script = """
            ls /etc/apt /kept /new | xargs; cat /usr/bin/tool /etc/resolv.conf
            getent hosts home.test | xargs; echo 2 > /etc/apt/one
            (echo x > /bin/tool || touch /kept/x || echo read-only) 2>/dev/null
        """
        result = await group.sandboxes["a"].run_shell(script, check=True)
    finally:
        await group.stop()
    expected = "/etc/apt: one /kept: /new:\ntoolnameserver ::1\n127.0.0.9 home.test\nread-only\n"
    assert result.stdout == expected
    assert (tmp_path / "data/one").read_text() == "1"


@pytest.mark.anyio
async def test_shared_volumes_and_tmpfs(read, node, monkeypatch):
    monkeypatch.setenv("DSEC_ADDRESS", node.address)
    scratch = {"type": "tmpfs", "target": "/scratch", "tmpfs": {"size": "2m", "mode": "0750"}}
    server = {"volumes": ["./server.py:/app/server.py:ro", "v:/app", "/app/private", scratch]}
    server |= {"tmpfs": "/run", "volumes": [*server["volumes"], "./conf:/var/run/conf"]}
    client = {"volumes": ["v:/etc/apt", "v:/seen:ro"], "tmpfs": "/root:size=100M,mode=755"}
    services = {"server": IDLE | server, "client": IDLE | client | {"depends_on": ["server"]}}
    group = Group(read(services, **{"server.py": "the answer", "conf": ""}))
    await group.start({}, {})
    try:
        script = """
            cd /app; cat /run/conf server.py || exit; echo; echo result > out
            touch private/file; ls -d apt.conf.d
            (echo x > server.py) 2>/dev/null || stat -c %a /scratch
        """
        result = await group.sandboxes["server"].run_shell(script, check=True)
        assert result.stdout == "the answer\napt.conf.d\n750\n"
        script = """
            cd /seen; cat out server.py; ls private; touch new 2>/dev/null || echo read-only
            df --output=fstype,size -h /root | tail -1 | xargs; ls -A /root
        """
        result = await group.sandboxes["client"].run_shell(script, check=True)
        assert result.stdout == "result\nread-only\ntmpfs 100M\n"
    finally:
        await group.stop()


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.anyio
async def test_a_privileged_service_gets_a_kernel_of_its_own(read, node, guest_kernel, monkeypatch):
    monkeypatch.setenv("DSEC_ADDRESS", node.address)
    privileged = IDLE | {"privileged": True, "mem_limit": "256m"}
    group = Group(read({"a": IDLE, "b": privileged}))
    await group.start({}, {})
    try:
        for name, other, may_mount in (("a", "b", False), ("b", "a", True)):
            sandbox = group.sandboxes[name]
            await sandbox.exec(["getent", "hosts", other], check=True)
            assert ((await sandbox.run_shell("unshare -m true")).exit_code == 0) == may_mount
    finally:
        await group.stop()
