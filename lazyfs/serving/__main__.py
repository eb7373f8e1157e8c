"""The entry point of the layer server's process."""

import os
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd import _native
from dsec.dsecd.common.privileges import keep_only_capabilities
from dsec.dsecd.common.service_main import begin_service
from dsec.lazyfs.serving.server import Server


async def _serve(startup: dict[str, Any]) -> None:
    async with trio.open_nursery() as nursery:
        server = Server(startup["settings"], nursery)
        if startup["fuse"]:
            import pyfuse3

            from dsec.lazyfs.serving import filesystem

            files = filesystem.LayerFiles(server.layers, server.note_failure)
            filesystem.mount(files, Path(startup["fuse"]))
            # It keeps its access to files, for stores that another user owns.
            keep_only_capabilities("dac_override", "dac_read_search")
        nursery.start_soon(server.serve)
        if startup["fuse"]:
            await pyfuse3.main(4, filesystem.MAX_READS)
            os._exit(1)  # the connection has been aborted


def main() -> None:
    startup = begin_service()
    _native.reuse_large_buffers()
    trio.run(_serve, startup)


if __name__ == "__main__":
    main()
