"""A cluster of the chart's own pods, run from the Containerfile's image under runc."""

import contextlib
import time

import pytest

from dsec.isolation.network import namespaces
from libdsec import DSecError
from libdsec.sync import DSecClient
from support import chart, pod_image
from support.kubelet import Kubelet
from support.nodes import SLOWNESS, wait_until


class PodCluster:
    """One member of etcd, one coordinator, and a node's two pods. Use clients in `entered`."""

    def __init__(self, directory, cleanups, store):
        secrets, variables = chart.make_secrets(directory / "authority", etcd_members=1)
        self.variables = variables | {"DSEC_ADDRESS": "tls://localhost:7440"}
        values = {
            "image": "dsec",
            "etcd": {"members": 1},
            "coordinator": {"workers": 1, "waitForNodeSeconds": 60 * SLOWNESS},
            "node": {
                "store": "file:///store",
                "config": 'registries = ["127.0.0.1"]\nshards = 1',
                "volumes": [
                    {"name": "store", "hostPath": {"path": str(store), "type": "Directory"}}
                ],
                "volumeMounts": [{"name": "store", "mountPath": "/store"}],
            },
        }
        self.kubelet = Kubelet(
            directory,
            cleanups,
            image=pod_image.image(),
            objects=chart.render(values),
            secrets=secrets,
            names=[chart.COORDINATOR, *chart.etcd_hosts(1)],
        )
        self.state = self.kubelet.host_path("/var/lib/dsec")
        self.socket = self.kubelet.host_path("/run/dsec") / "dsecd.sock"
        self.etcd = self.kubelet.start("StatefulSet", "dsec-etcd")
        self.coordinator = self.kubelet.start("Deployment", "dsec-coordinator")
        self.start_sandboxes_pod()
        self.coordinator.await_ready()
        self.start_daemon_pod()

    def start_sandboxes_pod(self):
        self.sandboxes_pod = self.kubelet.start("DaemonSet", "dsec-sandboxes")

    def start_daemon_pod(self):
        """Start the daemon's pod, and wait until the coordinator sees its node as up."""
        self.daemon_pod = self.kubelet.start("DaemonSet", "dsec-node")
        self.daemon_pod.await_ready()
        self.await_states(["up"])

    def entered(self):
        """Enter the host's network for a block. Threads that start in it are there too."""
        return namespaces.inside(self.kubelet.network)

    def client(self):
        return DSecClient(
            self.variables["DSEC_ADDRESS"],
            token=self.variables["DSEC_TOKEN"],
            ca_file=self.variables["DSEC_CA_FILE"],
            reconnect_timeout=60 * SLOWNESS,
        )

    def states(self):
        """Return the nodes' states, or None if the coordinator does not answer."""
        with contextlib.suppress(DSecError), self.entered(), self.client() as client:
            return [each.state for each in client.list_nodes()]
        return None

    def await_states(self, wanted):
        """Wait until the nodes have those states. It asks seldom, to leave the pods the CPU."""

        def has_them():
            time.sleep(0.2 * SLOWNESS)
            return self.states() == wanted

        wait_until(has_them, 60)

    def check_logs(self):
        for log in self.kubelet.directory.glob("*.log"):
            assert "Traceback" not in log.read_text(), log.read_text()


_SHARED = pytest.StashKey[PodCluster]()


def shared(request):
    """Return the cluster that a run's tests share, and start it at the first call.

    A test leaves its node up. If the cluster fails to start, the pods' logs are printed.
    """
    config = request.config
    if _SHARED not in config.stash:
        store = request.getfixturevalue("store")
        if not store.exists():  # The lab's has the image, and another daemon takes minutes there.
            request.getfixturevalue("importer")
        directory = request.getfixturevalue("scratch")()
        with contextlib.ExitStack() as on_failure:
            cleanups = on_failure.enter_context(contextlib.ExitStack())
            on_failure.callback(print_logs, directory)
            config.stash[_SHARED] = PodCluster(directory, cleanups, store)
            on_failure.pop_all()
        config.add_cleanup(cleanups.close)
    return config.stash[_SHARED]


def print_logs(directory):
    for log in sorted(directory.glob("*.log")):
        print(f"{log.name}:\n{log.read_text()[-4000:]}")
