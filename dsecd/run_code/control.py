"""What a daemon and a `/run_code` process say to each other on that process's Unix socket.

The process speaks first, with one GREETING. While it accepts callers, its listening TCP socket
comes with that. The daemon may then send RETIRE, and the process sends it back once it has closed
the TCP socket. A daemon stays connected for as long as it runs.

This is not the protocol of the other services, since theirs cannot carry a descriptor.
Processes outlive upgrades, so later releases must go on understanding version 1.
"""

import struct

VERSION = 1
GREETING = struct.Struct("<II")
"""The version, and the process's id."""
RETIRE = b"R"
"""Accept no more callers, and exit once the accepted ones have their answers."""

LISTENER_FD = 4
"""The process's descriptor of the listening TCP socket."""
