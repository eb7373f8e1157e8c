"""A coordinator's settings: its folder, and its options."""

import ipaddress
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from libdsec import sockets
from libdsec.errors import InvalidArgument, Unsupported

FORMAT = 1


@dataclass(frozen=True)
class Settings:
    folder: Path
    listen: tuple[str, int]
    etcd: list[str]
    first_records: dict[str, Any]
    overflow_at: float
    metrics: tuple[str, int] | None

    @classmethod
    def load(cls, folder: str, listen: str | None, overflow_at: float, metrics: str | None) -> Self:
        try:
            stored = json.loads(Path(folder, "coordinator.json").read_text())
            if stored["format"] > FORMAT:
                raise Unsupported(f"{folder} was made by a newer release; upgrade DSec")
            parts = (sockets.place_of(listen or stored["listen"]), stored["etcd"], stored["first"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InvalidArgument(
                f"{folder} is not a coordinator's part of a cluster: {error}"
            ) from None
        place = sockets.place_of(metrics) if metrics else None
        if place and not is_loopback(place[0]):
            raise InvalidArgument(
                "metrics have no TLS and no password, so their address must be loopback"
            )
        return cls(Path(folder), *parts, overflow_at, place)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
