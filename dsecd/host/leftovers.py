"""Undoes what killed daemons, test runs and benchmark runs have left on the host.

A daemon does this when it starts. So does `dsecctl doctor`, and the supervisor of a run that has
ended. Nothing is touched while a live process or a sandbox still needs it.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from dsec.dsecd._native import remove_tree
from dsec.isolation import host_records
from dsec.isolation.cgroup_host import kill_and_remove
from dsec.isolation.host_records import HostRecord
from dsec.memory import ksm, swap

RUNS = "runs"
"""The kind of record that a bounded run keeps. It lists each cgroup and `directory` of the run."""


class Leftover(NamedTuple):
    """Something that no live process owned. `error` says why it is still there, if it is."""

    description: str
    error: str | None = None


def remove_cgroups_of_run(record: HostRecord) -> None:
    """Kill every process of a run, those in sandboxes too, and remove the run's cgroups."""
    kill_and_remove(record.cgroups())


def remove_directories_of_run(record: HostRecord) -> None:
    """Remove a run's directories, and then its record.

    Its swap files must have been turned off first: the kernel refuses to delete one that is in use.
    """
    for directory in record.values("directory"):
        remove_tree(directory)
    record.delete()


def _for_each_abandoned(kind: str, undo: Callable[[HostRecord], str | None]) -> Iterator[Leftover]:
    """Call `undo` on each record of that kind whose owner has died, and yield what it undid."""
    for record in host_records.abandoned(kind):
        try:
            if description := undo(record):
                yield Leftover(description)
        except OSError as error:
            yield Leftover(f"what {record.path} lists", str(error))


def _finish_run(record: HostRecord) -> str:
    remove_cgroups_of_run(record)
    remove_directories_of_run(record)
    return f"the processes, cgroups and directories of {record.path.name}"


def undo_abandoned() -> list[Leftover]:
    """Undo all that no live process owns, and return what that was. This blocks."""
    with host_records.turn_to_undo():
        # The runs' processes go first, since they hold the rest. The last step repeats a failure.
        list(_for_each_abandoned(RUNS, remove_cgroups_of_run))
        found = list(_for_each_abandoned(swap.RECORDS, swap.turn_off_if_unused))
        if ksm.restore_if_unused():
            found.append(Leftover("changed settings of KSM"))
        return found + list(_for_each_abandoned(RUNS, _finish_run))
