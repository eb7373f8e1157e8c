"""The entry point of the gateway's process."""

import codecs
import importlib
import os
from pathlib import Path

import trio

from dsec.dsecd.common.privileges import become_user
from dsec.dsecd.common.service_main import begin_service
from dsec.dsecd.gateway.server import Server
from dsec.dsecd.gateway.upstream_proxy import Proxies

# The gateway's user may be unable to read Python's files, so the modules that libraries import
# lazily are imported while it is still root.
_LATE_IMPORTS = ("httpcore._backends.trio", "httpx._transports.default", "trio._ssl", "_strptime")


def main() -> None:
    settings = begin_service()
    os.environ.update(settings["proxy_variables"])
    server = Server(
        Path(settings["directory"]),
        is_tied=settings["is_tied"],
        cache_bytes=settings["cache_bytes"],
        proxies=Proxies(**settings["proxy_options"]),
    )
    for name in _LATE_IMPORTS:
        importlib.import_module(name)
    for name in ("idna", "utf-8-sig", "latin-1", "ascii"):
        codecs.lookup(name)
    become_user(settings["user"])
    trio.run(server.run)


if __name__ == "__main__":
    main()
