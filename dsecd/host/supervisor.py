"""The parts that exist once on a node, as each of its processes reaches them."""

from dataclasses import dataclass

from dsec.dsecd.disk.watch import DiskWatch
from dsec.dsecd.host.gpus import GpuAccount
from dsec.dsecd.network.keeper import NetworkKeeper
from dsec.lazyfs.importer import Importer
from dsec.memory import ksm


@dataclass(frozen=True, kw_only=True)
class SupervisorParts:
    """Holds the objects themselves in the supervisor, and proxies of them in a shard."""

    disk_watch: DiskWatch
    gpus: GpuAccount
    network_keeper: NetworkKeeper
    importer: Importer
    ksm_scanner: ksm.Scanner | None
