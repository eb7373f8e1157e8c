"""The client of QEMU's monitor, with a socket of the test's in QEMU's place."""

import socket

import pytest
import trio

from dsec.isolation.vm.monitor import Monitor, QemuError


def test_a_command_fails_cleanly_at_whichever_step_the_monitor_is_closed():
    async def call(monitor):
        with pytest.raises(QemuError, match="QEMU does not answer"):
            await monitor.call("query-status")

    async def main():
        for steps in [*range(20)] * 8:  # Trio runs the tasks that are ready in a random order.
            ours, qemu = socket.socketpair()
            monitor = Monitor(ours)
            with qemu:
                qemu.sendall(b'{"event": "STOP"}\n' * 3)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(call, monitor)
                    for _ in range(steps):
                        await trio.lowlevel.checkpoint()
                    monitor.close()

    trio.run(main)
