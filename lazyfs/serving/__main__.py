"""Starts the layer server. Its listening socket is descriptor 3, and its settings are its input."""

import json
import os
import socket
import sys
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd import _native
from dsec.dsecd.common.helper_process import leave_the_daemons_mounts
from dsec.lazyfs.serving.server import Server


def _drop_privileges() -> None:
    """It keeps only its access to files, for stores that another user owns."""
    import prctl

    prctl.set_no_new_privs(1)
    for capabilities in (prctl.capbset, prctl.cap_effective, prctl.cap_permitted):
        capabilities.limit("dac_override", "dac_read_search")


async def _serve(job: dict[str, Any]) -> None:
    async with trio.open_nursery() as nursery:
        server = Server(job["settings"], nursery)
        if job["fuse"]:
            import pyfuse3

            from dsec.lazyfs.serving import filesystem

            files = filesystem.LayerFiles(server.layers, server.note_failure)
            filesystem.mount(files, Path(job["fuse"]))
            _drop_privileges()  # before there is another thread
        nursery.start_soon(server.accept, socket.socket(fileno=3))
        if job["fuse"]:
            await pyfuse3.main(4, filesystem.MOST_READS)
            os._exit(1)  # the connection has been aborted


def main() -> None:
    job = json.load(sys.stdin)
    os.chdir("/")
    leave_the_daemons_mounts(Path(job["mounts"]))
    _native.reuse_large_buffers()
    trio.run(_serve, job)


if __name__ == "__main__":
    main()
