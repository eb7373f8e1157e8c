"""The entry point of the layer server's process."""

from pathlib import Path
from typing import Any

import trio

from dsec.dsecd import _native
from dsec.dsecd.common.privileges import keep_only_capabilities
from dsec.dsecd.common.service_main import begin_service
from dsec.lazyfs.serving.reads import Reads
from dsec.lazyfs.serving.server import Server


async def _serve(startup: dict[str, Any]) -> None:
    async with trio.open_nursery() as nursery:
        server = Server(startup["settings"], nursery)
        if startup["fuse"]:
            import pyfuse3

            from dsec.lazyfs.serving import filesystem

            filesystem.mount(filesystem.LayerFiles(server.layers), Path(startup["fuse"]))
            # It keeps its access to files, for stores that another user owns.
            keep_only_capabilities("dac_override", "dac_read_search")
            nursery.start_soon(Reads(server.layers, server.note_failure).serve)
            nursery.start_soon(pyfuse3.main)
        nursery.start_soon(server.serve)


def main() -> None:
    startup = begin_service()
    _native.reuse_large_buffers()
    trio.run(_serve, startup)


if __name__ == "__main__":
    main()
