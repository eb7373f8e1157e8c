"""A real etcd, coordinators and nodes. Each node has a network namespace, and a link to cut."""

import base64
import contextlib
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
    return ["nsenter", f"--net=/proc/{os.getpid()}/fd/{fd}"]


def _ip(fd, *lines):
    text = "\n".join([*lines, ""])
    subprocess.run([*_inside(fd), "ip", "-batch", "-"], input=text.encode(), check=True)


class Service:
    def __init__(self, command, folder, log):
        self._command, self._folder, self.log = command, folder, log
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, cwd=self._folder, stdout=log, stderr=log, start_new_session=True
            )

    def kill(self):
        """A coordinator's workers go with it."""
        self.process.kill()
        self.process.wait()


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _base64(text):
    return base64.b64encode(text.encode()).decode()


class Cluster:
    """etcd and the coordinators are in one more namespace, which clients have to enter.

    Each host runs from a copy of its folder, in `installed`. With `saved`, the cluster starts from
    the files and the records that an earlier release wrote.
    """

    def __init__(self, folder, stack, settings, coordinators=2, saved=None):
        self.hub = namespaces.new()
        stack.callback(os.close, self.hub)
        _ip(self.hub, "link set lo up", f"address add {HUB}/32 dev lo")
        hosts = [f"10.77.0.{10 + number}" for number in range(len(settings))]
        self.addresses = [f"10.77.0.{1 + number}:7440" for number in range(coordinators)]
        _ip(self.hub, *(f"address add {x.split(':')[0]}/32 dev lo" for x in self.addresses[1:]))
        self.authority = folder / "authority"
        if saved:
            self.variables = self._restore_files(folder, saved)
        else:
            self.variables = bootstrap.found(self.authority, self.addresses, hosts, [HUB])[1]
        self.installed = shutil.copytree(self.authority / "hosts", folder / "installed")
        names = [HUB, *(address.split(":")[0] for address in self.addresses), *hosts]
        etcd, *rest = (self.installed / name for name in names)
        command = [*_inside(self.hub), *local_cluster.etcd_command(etcd, folder / "etcd")]
        self.etcd, self.coordinators = Service(command, etcd, folder / "etcd.log"), []
        stack.callback(self.etcd.kill)
        for key, value in saved["etcd"].items() if saved else ():
            self.ask_etcd("put", {"key": _base64(key), "value": _base64(value)})
        for number, own in enumerate(rest[:coordinators]):
            options = ["--workers=1", f"--metrics=127.0.0.1:{9000 + number}"]
            command = [*_inside(self.hub), BIN / "dsecctl", "cluster", "serve", *options, own]
            self.coordinators.append(each := Service(command, own, folder / f"{number}.log"))
            stack.callback(self._finish, each)
        self.nodes = []
        for number, (host, own) in enumerate(zip(hosts, rest[coordinators:], strict=True)):
            stack.callback(os.close, fd := namespaces.new())
            peer = f"peer name out netns /proc/{os.getpid()}/fd/{fd}"
            _ip(self.hub, f"link add n{number} type veth {peer}", f"link set n{number} up")
            _ip(fd, "link set lo up", f"address add {host}/24 dev out", "link set out up")
            _ip(self.hub, f"route add {host} dev n{number}")
            options = {"command": [*_inside(fd), BIN / "dsecd"], "cluster": own}
            node = Node(folder / f"node-{number}", **options, **settings[number])
            self.nodes.append(stack.enter_context(contextlib.closing(node)))
        self.await_nodes()

    def _restore_files(self, folder, saved):
        for name, text in saved["files"].items():
            _write(self.authority / name, text)
        for number, text in enumerate(saved["node_states"]):
            _write(folder / f"node-{number}/state/node.json", text)
        variables = dict(line.split("=", 1) for line in saved["files"]["client.env"].splitlines())
        return variables | {"DSEC_CA_FILE": f"{self.authority}/ca.pem"}

    def _finish(self, coordinator):
        coordinator.process.send_signal(signal.SIGTERM)
        coordinator.process.wait()
        assert "Traceback" not in (log := coordinator.log.read_text()), log

    def entered(self):
        """Threads and processes that start in the block are in the hub too."""
        return namespaces.inside(self.hub)

    def client(self, token=None, through=None, kind=DSecClient, **options):
        address, first, ca_file = self.variables.values()
        address = address if through is None else f"tls://{self.addresses[through]}"
        return kind(address, token=first if token is None else token, ca_file=ca_file, **options)

    def states(self, through=0):
        with contextlib.suppress(DSecError), self.client(through=through) as client:
            return {each.id: each.state for each in client.list_nodes()}
        return {}

    def await_nodes(self):
        wanted = {node.id: "up" for node in self.nodes}
        with self.entered():
            for number in range(len(self.coordinators)):
                wait_until(lambda number=number: self.states(number).items() >= wanted.items(), 60)

    def set_link(self, node, *, is_up):
        """A cut drops packets, and tells no one."""
        number = self.nodes.index(node)
        rules = f"""table inet cut{number} {{
            chain a {{ type filter hook input priority 0; iifname n{number} drop; }}
        }}"""
        text = f"delete table inet cut{number}" if is_up else rules
        subprocess.run([*_inside(self.hub), "nft", "-f-"], input=text.encode(), check=True)

    def node_of(self, sandbox):
        return next(node for node in self.nodes if node.id == sandbox.info().node)

    def ask_etcd(self, route, body):
        """It waits for an etcd that is starting."""
        folder = self.installed / HUB
        command = ["curl", "-fsS", "--noproxy", "*", "--retry", "6", "--retry-connrefused"]
        command += ["--cacert", folder / "etcd-ca.pem", "--cert", folder / "etcd-client.pem"]
        command += ["-d", json.dumps(body), f"https://{HUB}:2379/v3/kv/{route}"]
        return json.loads(subprocess.check_output([*_inside(self.hub), *command]))

    def sole_holders(self):
        """The sets of nodes that, by etcd's records, have the only copies of some claims."""
        keys = (base64.b64decode(each["key"]).decode() for each in self.etcd_records()["kvs"])
        return [{*key.split("/")[-1].split(",")} for key in keys if "/sole_holders/" in key]

    def etcd_records(self):
        return self.ask_etcd("range", {"key": "AA==", "range_end": "AA=="})
