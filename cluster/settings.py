"""Loads a coordinator's settings from its directory and its command line."""

import ipaddress
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from libdsec import sockets
from libdsec.errors import InvalidArgument
from libdsec.versions import check_version

FORMAT = 2
"""The latest format of the JSON files that `dsecctl cluster init` makes.

Format 2 adds `etcd_prefix`, which marks an etcd that DSec has not set up. Only the files that have
it get this format, so that the first release can still read the others.
"""
DEFAULT_ETCD_PREFIX = "/dsec/"


@dataclass(frozen=True)
class Settings:
    """What a coordinator's parent and its workers run with."""

    directory: Path
    """The host's directory, which has `coordinator.json` and the certificates."""
    listen: tuple[str, int]
    etcd: list[str]
    """The addresses of etcd's members."""
    etcd_prefix: str
    """What all the cluster's keys in etcd start with."""
    first_records: dict[str, Any]
    """What to put in an empty etcd: the first admin token and the root project."""
    overflow_at: float
    """The mean load of the regular nodes from which creates go to overflow pools."""
    wait_for_node: float
    """For how many seconds calls wait for a node that has gone down."""
    forget_after: float
    """For how many seconds a node that has enrolled itself may be gone before it is forgotten."""
    metrics: tuple[str, int] | None

    @classmethod
    def load(
        cls,
        directory: str,
        listen: str | None,
        overflow_at: float,
        wait_for_node: float,
        forget_after: float,
        metrics: str | None,
    ) -> Self:
        """Read the directory's `coordinator.json`. `listen` overrides the address in that file."""
        try:
            stored = json.loads(Path(directory, "coordinator.json").read_text())
            check_version(directory, found=stored["format"], supported=FORMAT)
            listen_at = sockets.place_of(listen or stored["listen"])
            etcd = stored["etcd"]
            first_records = stored["first"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InvalidArgument(
                f"{directory} is not a coordinator's part of a cluster: {error}"
            ) from None
        metrics_at = sockets.place_of(metrics) if metrics else None
        if metrics_at and not is_loopback(metrics_at[0]):
            raise InvalidArgument(
                "metrics have no TLS and no password, so their address must be loopback"
            )
        return cls(
            directory=Path(directory),
            listen=listen_at,
            etcd=etcd,
            etcd_prefix=stored.get("etcd_prefix", DEFAULT_ETCD_PREFIX),
            first_records=first_records,
            overflow_at=overflow_at,
            wait_for_node=wait_for_node,
            forget_after=forget_after,
            metrics=metrics_at,
        )


def is_loopback(host: str) -> bool:
    """Return whether the host is a loopback address or "localhost". No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
