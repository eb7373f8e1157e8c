"""Encodes a container's plan once for all creates that differ only in their names and ids.

The plan is built for a stand-in container, whose id, host name and host ids are long random texts
and numbers. Each of those becomes a blank in the encoded plan, which a create then fills in.
"""

import dataclasses
import functools
import re
import secrets
from collections.abc import Callable
from typing import NamedTuple

from dsec.isolation import plan
from dsec.isolation.backend import Spec
from dsec.isolation.container_plan import Start
from dsec.isolation.id_ranges import IdRange
from dsec.isolation.plan import Action

_MAX_TEMPLATES = 256

_ID = secrets.token_hex(16)
_HOSTNAME = secrets.token_hex(16)
_CREATOR = 10**20 + secrets.randbelow(10**20)
_ROOT_DIGITS = 10**20 + secrets.randbelow(10**20)
"""The start of each id in the stand-in's range. Five more digits give the offset from its root."""
_IDS = IdRange(lock_fd=-1, root=_ROOT_DIGITS * 10**5, creator=_CREATOR)
_ID_IN_RANGE = re.compile(rb"%d(\d{5})" % _ROOT_DIGITS)


class _Template(NamedTuple):
    text: bytes
    """The encoded plan, as a format for the % operator with a name for each blank."""
    offsets: set[bytes]
    """The names of the blanks for ids in the range. Each is the id's offset from the root."""


class PlanCache:
    """Gives the encoded plan for each container. `make_plan` must depend only on its arguments."""

    def __init__(self, make_plan: Callable[[Spec, IdRange, Start], list[Action]]) -> None:
        self._make_plan = make_plan
        self._template = functools.lru_cache(_MAX_TEMPLATES)(self._make_template)

    def _make_template(self, stand_in: Spec, start: Start) -> _Template:
        text = plan.encode(self._make_plan(stand_in, _IDS, start)).replace(b"%", b"%%")
        text = text.replace(_ID.encode(), b"%(id)s")
        text = text.replace(_HOSTNAME.encode(), b"%(hostname)s")
        text = text.replace(b"%d" % _CREATOR, b"%(creator)d")
        return _Template(_ID_IN_RANGE.sub(rb"%(\1)d", text), set(_ID_IN_RANGE.findall(text)))

    def encoded(self, spec: Spec, ids: IdRange, start: Start) -> bytes:
        """Return what `plan.encode` would for the container's plan."""
        if "\0" in spec.id + spec.hostname:
            raise ValueError("a name holds a NUL")
        if spec.qemu:  # Each jail holds files of its own, so no two are alike.
            return plan.encode(self._make_plan(spec, ids, start))
        template = self._template(dataclasses.replace(spec, id=_ID, hostname=_HOSTNAME), start)
        values: dict[bytes, bytes | int] = {
            b"id": spec.id.encode(),
            b"hostname": spec.hostname.encode(),
            b"creator": ids.creator,
        }
        for offset in template.offsets:
            values[offset] = ids.root + int(offset)
        return template.text % values
