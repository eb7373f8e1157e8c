"""Projects' names, and what a project can be given."""

import re

from libdsec.errors import InvalidArgument

ROOT = "default"
"""The root project, which is a lone node's only one. Others are named as "team/agent" is."""
MAX_DEPTH = 8
PERMISSIONS = ("run", "fncall", "network", "gpu", "images", "delegate", "admin")
QUOTAS = ("sandboxes", "cpu_cores", "memory_mb", "creates_per_minute")

_PART = re.compile(r"[a-z0-9][a-z0-9_-]{0,23}")


def checked_name(name: object) -> str:
    parts = name.split("/") if isinstance(name, str) else [""]
    is_sound = len(parts) <= MAX_DEPTH and all(map(_PART.fullmatch, parts))
    if not is_sound or (parts[0] == ROOT and parts[1:]):
        raise InvalidArgument(
            f"{str(name)[:200]!r} is not a project's name, such as team or team/agent: up to "
            f"{MAX_DEPTH} parts, each of up to 24 small letters, digits, dashes or underscores"
        )
    return str(name)


def lineage(name: str) -> list[str]:
    """Return the project, its parent, and so on up to the root."""
    names = []
    while name and name != ROOT:
        names.append(name)
        name = name.rpartition("/")[0]
    return [*names, ROOT]
