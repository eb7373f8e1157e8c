"""Reads the sizes and the options of a tmpfs, as Docker and Compose write them."""

import math
import re

from libdsec.args import Mount
from libdsec.errors import InvalidArgument, Unsupported

_BYTES = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_OPTIONS_IN_FORCE = {"", "rw", "nosuid", "nodev", "relatime", "rprivate", "private", "defaults"}


def megabytes(size: object) -> int:
    """Convert a size such as 512m to MiB, rounded up. A bare number is in bytes."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([kmgt]?)i?b?", str(size).lower())
    if not found:
        raise InvalidArgument(f"{size!r} is not a size, such as 512m")
    return math.ceil(float(found[1]) * _BYTES[found[2]] / (1 << 20))


def tmpfs(target: str, options: str) -> Mount:
    """Return the mount for a tmpfs with options such as `size=100m,mode=755`."""
    mount = Mount(type="tmpfs", target=target, noexec=True)
    for option in options.split(","):
        match option.split("=", 1):
            case ["size", size]:
                if limit_mb := megabytes(size):
                    mount["size_mb"] = limit_mb
            case ["mode", mode] if re.fullmatch("[0-7]{1,5}", mode):
                mount["mode"] = int(mode, 8)
            case ["uid", uid] if uid.isdecimal():
                mount["uid"] = int(uid)
            case ["gid", gid] if gid.isdecimal():
                mount["gid"] = int(gid)
            case ["exec" | "noexec"]:
                mount["noexec"] = option == "noexec"
            case ["ro"]:
                mount["read_only"] = True
            case _ if option not in _OPTIONS_IN_FORCE:
                raise Unsupported(f"DSec cannot honour {option!r} on a tmpfs")
    return mount
