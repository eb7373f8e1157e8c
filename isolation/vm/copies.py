"""Copies from a running VM: its disks and memory for a fork, or its changed files for a layer."""

import errno
from pathlib import Path

from dsec.isolation.plan import Action
from dsec.isolation.vm.channel import ActionFailed, Sink
from dsec.isolation.vm.guest import Guest
from dsec.isolation.vm.monitor import QemuError
from libdsec.errors import DSecError, NoCapacity, Unavailable


def _failure(error: Exception) -> DSecError:
    kind = NoCapacity if getattr(error, "errno", 0) == errno.ENOSPC else Unavailable
    return kind(f"cannot copy the VM: {error}")


async def copy_to(guest: Guest, directory: Path, *, with_memory: bool) -> None:
    """Copy a VM's disks as they are at one moment, and perhaps its memory at that moment too."""
    before: list[Action] = []
    after: list[Action] = []
    if guest.hardware.has_aether and not with_memory:  # The copy will lack the guest's page cache.
        before = guest.planner.freeze_disks()
        after = guest.planner.thaw_disks()
    async with guest.running() as runner:
        try:
            await runner.complete_disks()
        except (OSError, QemuError) as error:
            raise _failure(error) from None
        await guest.stop(*before)
        try:
            if with_memory:
                await runner.save(directory, is_whole=True)
            await runner.copy_disks(runner.directory, directory)
        except (OSError, QemuError) as error:
            raise _failure(error) from None
        finally:
            await guest.resume(None, *after)
            guest.restore_pause_state()


async def send_changes(guest: Guest, sink: Sink) -> int:
    """Have a microVM's guest send its changed files to `sink`, as `guest/changes.h` describes.

    Return 0, or the errno that kept the guest from finishing.
    """
    channel = guest.runner.channel
    planner = guest.planner
    async with guest.running():
        await guest.freeze_commands()
        sending = channel.start([*planner.freeze_disks(), *planner.changes()], sink)
        channel.cork()  # The guest's relay would wait for a frozen aether to take what is sent.
        try:
            await guest.await_answer(sending.wait)
        except ActionFailed as error:
            return error.errno
        finally:
            thawing = channel.start(planner.thaw_disks())
            channel.uncork()
            await guest.await_answer(thawing.wait)
            guest.restore_pause_state()
    return 0
