"""Starts the gateway. Its settings are its input, and `shared` names its descriptors."""

import codecs
import importlib
import json
import os
import sys
from pathlib import Path

import trio

from dsec.dsecd import _native
from dsec.dsecd.common.helper_process import leave_the_daemons_mounts
from dsec.dsecd.gateway.server import Server

_NO_NEW_PRIVILEGES = 38
# Its user may not be able to read Python's files, so what others import late is imported now.
_LATE_IMPORTS = ("httpcore._backends.trio", "httpx._transports.default", "trio._ssl", "_strptime")


def main() -> None:
    job = json.load(sys.stdin)
    os.chdir("/")
    leave_the_daemons_mounts(Path(job["mounts"]))
    server = Server(Path(job["folder"]), is_tied=job["is_tied"])
    for name in _LATE_IMPORTS:
        importlib.import_module(name)
    for name in ("idna", "utf-8-sig", "latin-1", "ascii"):
        codecs.lookup(name)
    _native.lib.control_process(_NO_NEW_PRIVILEGES, 1, 0, 0)
    os.setgroups([])
    os.setgid(job["user"])
    os.setuid(job["user"])
    trio.run(server.run)


if __name__ == "__main__":
    main()
