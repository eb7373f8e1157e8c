"""Loads a coordinator's settings from its directory and its command line."""

import ipaddress
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from libdsec import sockets
from libdsec.errors import InvalidArgument
from libdsec.versions import check_version

FORMAT = 1
"""The format of the JSON files that `dsecctl cluster init` makes."""


@dataclass(frozen=True)
class Settings:
    """What a coordinator's parent and its workers run with."""

    directory: Path
    """The host's directory, which has `coordinator.json` and the certificates."""
    listen: tuple[str, int]
    etcd: list[str]
    """The addresses of etcd's members."""
    first_records: dict[str, Any]
    """What to put in an empty etcd: the first admin token and the root project."""
    overflow_at: float
    """The mean load of the regular nodes from which creates go to overflow pools."""
    metrics: tuple[str, int] | None

    @classmethod
    def load(
        cls, directory: str, listen: str | None, overflow_at: float, metrics: str | None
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
            first_records=first_records,
            overflow_at=overflow_at,
            metrics=metrics_at,
        )


def is_loopback(host: str) -> bool:
    """Return whether the host is a loopback address or "localhost". No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
