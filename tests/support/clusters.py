"""A cluster for tests, of a real etcd, real coordinators and real nodes.

Each node has a network namespace of its own, and a veth pair to the hub that a test can cut. The
hub is one more namespace, in which etcd and the coordinators run.
"""

import base64
import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess

from dsec.cluster import bootstrap
from dsec.isolation.network import namespaces
from dsec.tools.harness import local_cluster
from libdsec import DSecError
from libdsec.sync import DSecClient
from support.nodes import BIN, Node, wait_until

HUB = "10.77.0.1"


def _inside(fd):
    """Return the prefix that runs a command in the network namespace of a descriptor."""
    return ["nsenter", f"--net=/proc/{os.getpid()}/fd/{fd}"]


def _ip(fd, *lines):
    text = "\n".join([*lines, ""])
    subprocess.run([*_inside(fd), "ip", "-batch", "-"], input=text.encode(), check=True)


class Service:
    """The process of etcd or of a coordinator, which a test can kill and start again."""

    def __init__(self, command, directory, log):
        self._command = command
        self._directory = directory
        self.log = log
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, cwd=self._directory, stdout=log, stderr=log, start_new_session=True
            )

    def kill(self):
        """Kill the process. A coordinator's workers end with it."""
        self.process.kill()
        self.process.wait()


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _base64(text):
    return base64.b64encode(text.encode()).decode()


class Cluster:
    """A running cluster, with one node for each of the `settings`. Use clients in `entered`.

    Each host runs from a copy of its directory, in `installed`. With `saved`, the cluster starts
    from the files and the records that an earlier release wrote.
    """

    def __init__(self, directory, stack, settings, coordinators=2, saved=None, serve_options=()):
        self._serve_options = serve_options
        self._link_numbers = itertools.count()
        self.hub = namespaces.new()
        stack.callback(os.close, self.hub)
        _ip(self.hub, "link set lo up", f"address add {HUB}/32 dev lo")
        hosts = [f"10.77.0.{10 + number}" for number in range(len(settings))]
        coordinator_hosts = [f"10.77.0.{1 + number}" for number in range(coordinators)]
        self.addresses = [f"{host}:7440" for host in coordinator_hosts]
        _ip(self.hub, *(f"address add {host}/32 dev lo" for host in coordinator_hosts[1:]))
        self.authority = directory / "authority"
        if saved:
            self.variables = self._restore_files(directory, saved)
        else:
            _, self.variables = bootstrap.create_cluster(
                self.authority, self.addresses, hosts, [HUB]
            )
        self.installed = shutil.copytree(self.authority / "hosts", directory / "installed")
        self.etcd = self._start_etcd(directory, stack)
        if saved:
            for key, value in saved["etcd"].items():
                self.ask_etcd("put", {"key": _base64(key), "value": _base64(value)})
        self.coordinators = [
            self._start_coordinator(directory, stack, number, host)
            for number, host in enumerate(coordinator_hosts)
        ]
        self.nodes = [
            self._start_node(directory, stack, number, host, settings[number])
            for number, host in enumerate(hosts)
        ]
        self.await_nodes()

    def _start_etcd(self, directory, stack):
        own = self.installed / HUB
        command = [*_inside(self.hub), *local_cluster.etcd_command(own, directory / "etcd")]
        etcd = Service(command, own, directory / "etcd.log")
        stack.callback(etcd.kill)
        return etcd

    def _start_coordinator(self, directory, stack, number, host):
        own = self.installed / host
        options = ["--workers=1", f"--metrics=127.0.0.1:{9000 + number}", *self._serve_options]
        command = [*_inside(self.hub), BIN / "dsecctl", "cluster", "serve", *options, own]
        coordinator = Service(command, own, directory / f"{number}.log")
        stack.callback(self._stop_coordinator, coordinator)
        return coordinator

    def add_host(self, stack, host):
        """Link a new host to the hub. Return the prefix that runs a command on that host."""
        number = next(self._link_numbers)
        fd = namespaces.new()
        stack.callback(os.close, fd)
        peer = f"peer name out netns /proc/{os.getpid()}/fd/{fd}"
        _ip(self.hub, f"link add n{number} type veth {peer}", f"link set n{number} up")
        _ip(fd, "link set lo up", f"address add {host}/24 dev out", "link set out up")
        _ip(self.hub, f"route add {host} dev n{number}")
        return _inside(fd)

    def _start_node(self, directory, stack, number, host, settings):
        node = Node(
            directory / f"node-{number}",
            command=[*self.add_host(stack, host), BIN / "dsecd"],
            cluster=self.installed / host,
            **settings,
        )
        return stack.enter_context(contextlib.closing(node))

    def _restore_files(self, directory, saved):
        for name, text in saved["files"].items():
            _write(self.authority / name, text)
        for number, text in enumerate(saved["node_states"]):
            _write(directory / f"node-{number}/state/node.json", text)
        variables = dict(line.split("=", 1) for line in saved["files"]["client.env"].splitlines())
        return variables | {"DSEC_CA_FILE": f"{self.authority}/ca.pem"}

    def _stop_coordinator(self, coordinator):
        coordinator.process.send_signal(signal.SIGTERM)
        coordinator.process.wait()
        log = coordinator.log.read_text()
        assert "Traceback" not in log, log

    def entered(self):
        """Enter the hub for a block. Threads and processes that start in it are there too."""
        return namespaces.inside(self.hub)

    def client(self, token=None, through=None, kind=DSecClient, **options):
        """Return a client, by default an admin. `through` is the number of its only coordinator."""
        address = self.variables["DSEC_ADDRESS"]
        if through is not None:
            address = f"tls://{self.addresses[through]}"
        if token is None:
            token = self.variables["DSEC_TOKEN"]
        return kind(address, token=token, ca_file=self.variables["DSEC_CA_FILE"], **options)

    def states(self, through=0):
        """Return each node's state as one coordinator sees it, or {} if that does not answer."""
        with contextlib.suppress(DSecError), self.client(through=through) as client:
            return {each.id: each.state for each in client.list_nodes()}
        return {}

    def await_nodes(self):
        """Wait until every coordinator sees every node as up."""
        wanted = {node.id: "up" for node in self.nodes}
        with self.entered():
            for number in range(len(self.coordinators)):
                wait_until(lambda number=number: self.states(number).items() >= wanted.items(), 60)

    def set_link(self, node, *, is_up):
        """Cut or restore a node's link. A cut link drops packets, and tells neither end."""
        number = self.nodes.index(node)
        rules = f"""table inet cut{number} {{
            chain a {{ type filter hook input priority 0; iifname n{number} drop; }}
        }}"""
        text = f"delete table inet cut{number}" if is_up else rules
        subprocess.run([*_inside(self.hub), "nft", "-f-"], input=text.encode(), check=True)

    def node_of(self, sandbox):
        """Return the node that runs a sandbox."""
        return next(node for node in self.nodes if node.id == sandbox.info().node)

    def ask_etcd(self, route, body):
        """Post to etcd's key-value API, and return the answer. Retry while etcd is starting."""
        directory = self.installed / HUB
        command = ["curl", "-fsS", "--noproxy", "*", "--retry", "6", "--retry-connrefused"]
        command += ["--cacert", directory / "etcd-ca.pem", "--cert", directory / "etcd-client.pem"]
        command += ["-d", json.dumps(body), f"https://{HUB}:2379/v3/kv/{route}"]
        return json.loads(subprocess.check_output([*_inside(self.hub), *command]))

    def end_lease(self, node):
        """Remove the record of a stopped node's lease, which would take 30 s to run out."""
        self.ask_etcd("deleterange", {"key": _base64(f"/dsec/leases/{node.id}")})

    def sole_holders(self):
        """Return the sets of nodes that, by etcd's records, have the only copies of some claims."""
        keys = (base64.b64decode(each["key"]).decode() for each in self.etcd_records()["kvs"])
        return [{*key.split("/")[-1].split(",")} for key in keys if "/sole_holders/" in key]

    def etcd_records(self):
        """Return etcd's answer to a request for all keys."""
        return self.ask_etcd("range", {"key": "AA==", "range_end": "AA=="})
