"""Starts real daemons, and looks at their processes and at what they leave on the host."""

import contextlib
import glob
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from dsec.dsecd.common.helper_process import children_of
from dsec.isolation.cgroup_host import cgroup_mounts
from dsec.isolation.container import CGROUP_LINK
from dsec.tools.harness import nodes as bench_nodes
from dsec.tools.harness.bounded_run import node_memory_mb
from dsec.tools.harness.ports import reserve_ports
from libdsec import DSecContainerRunArgs, DSecMicroVMRunArgs, DSecVMRunArgs
from libdsec.protocol.shards import bucket_of
from libdsec.sync import DSecClient

BIN = Path(sys.executable).parent
SLOWNESS = int(os.environ.get("DSEC_TEST_SLOWNESS", 1))
"""Time limits are multiplied by this factor, which is above 1 under emulation."""
NODE_MEMORY_MB = min(6144, node_memory_mb())
"""This covers a sandbox's default limit, and still lets four groups of tests run at once."""


COMMON_SETTINGS = {}
"""The settings that the options of the test run give to every daemon."""


def wait_until(condition, timeout=30):
    """Poll `condition` until it returns a true value, and return that. Fail at the timeout."""
    deadline = time.monotonic() + timeout * SLOWNESS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def settings_for_tests(**settings):
    """Return the tests' usual settings for a daemon, overridden by those given.

    Only loopback registries are allowed, so that no test can reach a public one.
    """
    usual = {"registries": ["127.0.0.1"], "stop_sandboxes_on_exit": True, "unmount_after_s": 9999}
    usual["memory_mb"] = NODE_MEMORY_MB
    return usual | COMMON_SETTINGS | settings


def write_config(directory, **settings):
    """Write a daemon's configuration file, and return its path. A setting of None is left out."""
    settings = settings_for_tests(state_dir=directory / "state") | settings
    return bench_nodes.write_config(directory, {k: v for k, v in settings.items() if v is not None})


def free_address():
    """Return a loopback address, as HOST:PORT, on which nothing listens and no other test will."""
    return f"127.0.0.1:{reserve_ports()}"


def text_or_nothing(path):
    """Return a file's text, or "" if it cannot be read, as when its process has just ended."""
    try:
        return Path(path).read_text(errors="replace")  # A process can have any name.
    except OSError:
        return ""


def matching(directory, pattern):
    """Return the paths below a directory that match a pattern, less any that vanish meanwhile.

    `Path.glob` raises if a directory goes while it looks, as those of processes and cgroups do.
    """
    return [Path(directory, x) for x in glob.glob(pattern, root_dir=directory, recursive=True)]


def file_sizes(directory):
    """Return the size of each file in a directory by its path, less any that vanish meanwhile."""
    sizes = {}
    for path in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):
            sizes[path] = path.stat().st_size
    return sizes


def cgroup_name(node, sandbox):
    """Return the name of a sandbox's cgroups, which is not its id if it was made ahead of time."""
    link = node.visible_state / "containers/sandboxes" / sandbox.id / CGROUP_LINK
    return os.readlink(link) if link.is_symlink() else sandbox.id


def cgroups_of(node, sandbox):
    """Return the paths of a sandbox's cgroups, in every hierarchy."""
    name = cgroup_name(node, sandbox)
    return [path for path in node_cgroups(node.id) if name in path]


def pids_in(cgroups):
    """Return the pids, as text, of the processes in these cgroups."""
    return {pid for path in cgroups for pid in text_or_nothing(f"{path}/cgroup.procs").split()}


def named(node, name):
    """Return the pids, as text, of the node's processes that have this name."""
    pids = pids_in(node_cgroups(node.id))
    return [pid for pid in pids if text_or_nothing(f"/proc/{pid}/comm") == f"{name}\n"]


def qemu_of(node, sandbox):
    """Return the pid of a sandbox's QEMU, or None if it has none."""
    pids = map(int, pids_in(cgroups_of(node, sandbox)))
    return next((pid for pid in pids if "qemu" in text_or_nothing(f"/proc/{pid}/comm")), None)


def aether_of(node, sandbox):
    """Return the pid that a sandbox's aether has on the host."""
    pids = pids_in(cgroups_of(node, sandbox))
    [pid] = [pid for pid in pids if "\t1\nNSpgid" in text_or_nothing(f"/proc/{pid}/status")]
    return int(pid)


def children(pid):
    """Return the pids of a process's children. A process that has ended has none."""
    return sorted(children_of(pid))


_TREES = defaultdict(set)
"""By node id, the top of each tree of cgroups that the node has been seen to have."""


def find_trees(node_id):
    """Search all hierarchies for a running node's cgroups, since systemd may have moved it."""
    found = set()
    for mount in cgroup_mounts():
        for directory, names, _ in os.walk(mount.point):
            if f"dsec-{node_id}" in names:
                found |= {f"{directory}/dsec-{node_id}{end}" for end in ("", "-helpers")}
            names[:] = [name for name in names if not re.match("dsec-[0-9a-f]{12}", name)]
    assert found, f"the node {node_id} has no cgroups that this process can see"
    _TREES[node_id] |= found


def node_cgroups(node_id):
    """Return the paths of all of a node's cgroups. Fail if it has never been seen to have any."""
    if not _TREES[node_id]:
        find_trees(node_id)
    return sorted(directory for top in _TREES[node_id] for directory, _, _ in os.walk(top))


class Node:
    """A real daemon, with its configuration, state and log in `directory`.

    It is ready once it has been constructed, and `client` is connected to it. A test can stop it
    and start it again, which replaces `pid` and `client`.
    """

    def __init__(self, directory, *, command=(BIN / "dsecd",), env=None, **settings):
        directory.mkdir(parents=True, exist_ok=True)
        self.state = Path(settings.get("state_dir") or directory / "state")
        self.visible_state = self.state
        """Where the test can see the state directory, which may be on a private mount."""
        self.socket = settings.setdefault("socket", directory / "dsecd.sock")
        self.address = f"unix://{self.socket}"
        self.config = write_config(directory, **settings)
        self._store = str(settings.get("store") or self.state / "store").removeprefix("file://")
        self.log = directory / "log"
        self._metrics_address = settings.get("metrics_address")
        self._command = [*command, "--config", self.config]
        self._env = os.environ | (env or {})
        self.start()

    def launch(self):
        """Start the daemon's process, and do not wait until it is ready."""
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self._command, stderr=log, env=self._env)

    def start(self):
        """Start the daemon, wait until it is ready, and connect to it."""
        earlier = self.log.stat().st_size if self.log.exists() else 0
        self.launch()
        wait_until(
            lambda: (
                b'"ready"' in self.log.read_bytes()[earlier:] or self.process.poll() is not None
            ),
            120,
        )
        assert self.process.poll() is None, self.log.read_text()
        self.pid = self.process.pid
        self.client = DSecClient(self.address).open()
        self.id = self.client.node_info().node_id
        find_trees(self.id)

    def stop(self, number=signal.SIGTERM):
        """Send the daemon a signal, wait until it exits, and return its exit code."""
        self.client.close()
        self.process.send_signal(number)
        return self.process.wait(60)

    def restart(self, number=signal.SIGKILL):
        self.stop(number)
        self.start()

    def close(self):
        """Stop the daemon and its sandboxes, and remove its state.

        Fail if it crashed, if a sanitiser reported an error, or if a cgroup is left.
        """
        if self.process.poll() is not None and node_cgroups(self.id):
            self.start()
        code = 0
        if self.process.poll() is None:
            self.client.drain(stop=True)
            code = self.stop()
        log = self.log.read_text()
        shutil.rmtree(self.state, ignore_errors=True)
        assert code == 0, log
        signs = ("Traceback", "Sanitizer", "runtime error")
        assert not any(sign in log for sign in signs), re.sub('.*"level": "info".*\n', "", log)
        assert node_cgroups(self.id) == []

    def pids(self):
        """Return the pids of the supervisor and of the shards."""
        return sorted({self.pid, *self.client.node_info().shard_pids})

    def children(self):
        """Return the pids of the children of all the daemon's processes."""
        return [child for pid in self.pids() for child in children(pid)]

    def kill_launchers(self):
        """Kill each launcher, and each child of one that has not yet run its own program."""
        for pid in self.children():
            if text_or_nothing(f"/proc/{pid}/comm") == "dsec-launcher\n":
                with contextlib.suppress(ProcessLookupError):  # It may have just been reaped.
                    os.kill(pid, signal.SIGKILL)

    def shard_pid(self, sandbox):
        """Return the pid of the process that owns a sandbox."""
        pids = self.client.node_info().shard_pids
        return pids[bucket_of(sandbox.id) % len(pids)]

    def events(self):
        """Return the daemon's log, less the lines on what other tests' killed daemons have left."""
        # What follows the last newline is a line that is still being written.
        lines = [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]
        return [line for line in lines if line["event"] != "cleared a leftover"]

    def metric_families(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self._metrics_address}") as page:
            return [*text_string_to_metric_families(page.read().decode())]

    def metric(self, name):
        """Return the value of a metric that has exactly one sample."""
        [value] = [s.value for f in self.metric_families() for s in f.samples if s.name == name]
        return value

    def run(self, image="debian", **args):
        return self.client.run_container(DSecContainerRunArgs(image, **args))

    def microvm(self, image="debian", **args):
        return self.client.run_microvm(DSecMicroVMRunArgs(image, **args))

    def vm(self, disk="system", **args):
        return self.client.run_vm(DSecVMRunArgs(disk, **args))

    def layer_server(self):
        """Return the pid of the layer server, or None if it is not running."""
        return self._helper("dsec.lazyfs.serving")

    def gateway(self):
        """Return the pid of the gateway, or None if it is not running."""
        return self._helper("dsec.dsecd.gateway")

    def docker_server(self):
        return self._helper("dsec.dsecd.docker_socket")

    def _helper(self, module):
        """Return the pid of the helper process that runs a module, or None."""
        directories = [path for path in node_cgroups(self.id) if path.endswith("helpers")]
        pids = pids_in(directories)
        return next(
            (int(pid) for pid in pids if module in text_or_nothing(f"/proc/{pid}/cmdline")), None
        )

    def wait_for_cleanup(self):
        """Wait until the daemon has cleaned up after every sandbox that has ended."""
        wait_until(lambda: not self.client.node_info().cleaning)

    def wait_until_settled(self):
        """Wait for that, and until it has made all that it makes ahead of time."""
        wait_until(lambda: not ((info := self.client.node_info()).cleaning or info.preparing))

    def descriptors(self):
        """Return the descriptors that the daemon keeps, less those that it has open for a moment.

        A thread renews an image's name in the store even after the create has been answered, so
        this waits until no file of the store is open. One that has leaked makes the wait fail.
        """

        pids = self.pids()

        def look():
            found = set()
            for link in (each for pid in pids for each in Path(f"/proc/{pid}/fd").iterdir()):
                with contextlib.suppress(FileNotFoundError):
                    found.add((str(link), os.readlink(link)))
            return found

        def lasting():
            first = look()
            self.client.node_info()  # whatever its event loop was in the middle of is then over
            both = first & look()
            return not any(Path(name).is_relative_to(self._store) for _, name in both) and both

        return wait_until(lasting)

    def footprint(self):
        """Return what the node holds on the host. Tests compare two of these to find leaks.

        The node drains meanwhile, which makes it give up all that it has made ahead of time.
        """
        self.wait_until_settled()
        was_draining = self.client.node_info().draining
        self.client.drain()
        try:
            return self._footprint()
        finally:
            self.client.drain(enabled=was_draining)

    def _footprint(self):
        return {
            "cgroups": node_cgroups(self.id),
            "mounts": Path(f"/proc/{self.pid}/mountinfo").read_text(),
            "host mounts": Path("/proc/self/mountinfo").read_text(),
            "links": sorted(os.listdir("/sys/class/net")),
            "descriptors": len(self.descriptors()),
            "children": self.children(),
            "files": sorted(
                [
                    *self.state.glob("containers/*/*"),
                    *self.state.glob("imports/*"),
                    *self.state.glob("trash/*"),
                ]
            ),
            "loop devices": [
                file
                for file in matching("/sys/block", "loop*/loop/backing_file")
                if str(self.state) in text_or_nothing(file)
            ],
        }


def sandbox_cgroup(node, sandbox):
    """Return a sandbox's directory in the cgroup v2 tree."""
    mounts = text_or_nothing("/proc/self/mounts").splitlines()
    [root] = [line.split()[1] for line in mounts if line.split()[2] == "cgroup2"]
    [*_, own] = text_or_nothing(f"/proc/{aether_of(node, sandbox)}/cgroup").split(":")
    return Path(root + own.strip().removesuffix("/init").replace("/aethers/", "/"))


def is_held(node, sandbox):
    """Return whether aether has frozen the cgroup of one of the sandbox's commands."""
    directories = os.walk(sandbox_cgroup(node, sandbox))
    return any(
        text_or_nothing(f"{directory}/cgroup.freeze") == "1\n" for directory, _, _ in directories
    )
