"""Adds outages to the list of platform faults that have touched a sandbox."""

import dataclasses
from collections.abc import Sequence

from dsec.dsecd.faults.outages import Outage
from dsec.dsecd.sandboxes.fault_record import to_epoch
from libdsec.results import PlatformFault

MAX_FAULTS = 100
"""A sandbox's list is no longer than this. Further faults extend its last entry."""
_SAME_FAULT_WITHIN_S = 2


def with_outages(faults: Sequence[PlatformFault], outages: Sequence[Outage]) -> list[PlatformFault]:
    """Add outages to a sandbox's list. One that continues an entry of its part extends that."""
    merged = list(faults)
    for outage in sorted(outages, key=lambda each: each.start):
        first_at, last_at = to_epoch(outage.start), to_epoch(outage.end)
        index = _index_to_extend(merged, outage, first_at)
        if index is None:
            merged.append(PlatformFault(outage.cause, first_at, last_at, outage.part))
        elif last_at > merged[index].last_at:
            merged[index] = dataclasses.replace(merged[index], last_at=last_at)
    return merged


def _index_to_extend(faults: list[PlatformFault], outage: Outage, first_at: float) -> int | None:
    for index, fault in enumerate(faults):
        if fault.part == outage.part and first_at <= fault.last_at + _SAME_FAULT_WITHIN_S:
            return index
    return len(faults) - 1 if len(faults) >= MAX_FAULTS else None
