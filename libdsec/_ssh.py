"""Reaches a node on another machine through the user's own `ssh`, which forwards its socket.

One `ssh` process carries all of a client's connections. It is started again when it has ended.
"""

import contextlib
import copy
import os
import re
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import weakref
from typing import IO, NamedTuple

from libdsec import sockets, wire
from libdsec._endpoints import GREETING_TIMEOUT_S, ConnectionLost, Endpoint, Line
from libdsec._transport import is_readable
from libdsec.errors import DSecError, InvalidArgument, Unauthorized, Unsupported

_ADDRESS = re.compile(
    r"ssh://(?:(?P<user>\w[\w.@-]*)@)?(?:\[(?P<ip>[0-9A-Fa-f:.]+)\]|(?P<name>\w[\w.-]*))"
    r"(?::(?P<port>[0-9]{1,5}))?(?P<socket>/[\w./@+-]*)?",
    re.ASCII,
)
_OPTIONS = (
    *("-T", "-a", "-x"),  # No terminal, and neither the agent nor X11 is forwarded.
    *("-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=10", "-o", "ServerAliveCountMax=3"),
    # The user's own values of these would break the tunnel. A shared connection has its own
    # keepalives, if any, and would keep the forwarding for ever.
    *("-o", "ControlPath=none", "-o", "RemoteCommand=none"),
    *("-o", "ClearAllForwardings=no", "-o", "ExitOnForwardFailure=no"),
)
# This runs `ssh`, and then removes the directory $0, even if the client has been killed. Ctrl-C is
# for the client, which still needs the tunnel to cancel its calls. `ssh` stays in the terminal's
# process group, so that it can ask for a passphrase.
_SCRIPT = """
trap '' INT HUP
trap 'kill $!' TERM
exec 3<&0
"$@" <&3 3<&- &
wait $! || wait
rm -rf "$0"
"""
_ECHO = b"dsec-tunnel\n"
_REFUSAL = re.compile(r"Permission denied \(|Host key verification failed|Too many authentication")
_LOGIN_TIMEOUT_S = 120
_LEAST_S_BETWEEN_LOGINS = 1.0
_GOODBYE_TIMEOUT_S = 2.0
_SHOWN_BYTES = 500


class _Destination(NamedTuple):
    """The parts of an address. What it leaves out, `ssh` takes from the user's configuration."""

    host: str
    user: str | None
    port: str | None
    socket: str

    @classmethod
    def parse(cls, address: str) -> "_Destination":
        found = _ADDRESS.fullmatch(address)
        if not found or not 0 < int(found["port"] or 22) < 65536:
            raise InvalidArgument(
                f"{address[:300]!r} is not ssh://[USER@]HOST[:PORT][/SOCKET]. The socket's path "
                "may have only letters, digits and ./@+-_"
            )
        path = wire.DEFAULT_SOCKET if found["socket"] in (None, "/") else found["socket"]
        return cls(found["ip"] or found["name"], found["user"], found["port"], path)


def _end(process: "subprocess.Popen[bytes]", log: IO[bytes], directory: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's tunnel alone.
        with log, process:
            process.terminate()
        shutil.rmtree(directory, ignore_errors=True)


class _Tunnel:
    """One `ssh` process, which forwards `socket_path` to the node's socket.

    Its remote command is `cat`. The echo shows that the login is done. And if the client is killed,
    the end of that input ends the tunnel.
    """

    def __init__(self, destination: _Destination) -> None:
        program = shutil.which("ssh")
        if program is None:
            raise Unsupported("an ssh:// address needs OpenSSH's `ssh` on the PATH")
        self._host = destination.host
        directory = tempfile.mkdtemp(prefix="dsec-ssh-")  # Only its owner can enter it.
        self.socket_path = f"{directory}/socket"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = ["/bin/sh", "-c", _SCRIPT, directory, program, *_OPTIONS]
        command += ["-L", f"[{self.socket_path}]:{destination.socket}"]
        command += ["-l", destination.user] if destination.user else []
        command += ["-p", destination.port] if destination.port else []
        command += ["--", destination.host, "cat"]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, bufsize=0
        )
        self.interrupt = self._process.terminate
        """Make `ssh` end. Unlike `close`, this may be called while another thread waits for it."""
        self.close = weakref.finalize(self, _end, self._process, self._log, directory, os.getpid())

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def last_words(self) -> str:
        """Return the end of what `ssh` has printed, on one line."""
        with contextlib.suppress(OSError, ValueError):  # Another thread may have closed it.
            fd = self._log.fileno()
            start = max(0, os.fstat(fd).st_size - _SHOWN_BYTES)
            return " ".join(os.pread(fd, _SHOWN_BYTES, start).decode(errors="replace").split())
        return ""

    def wait_until_ready(self, *, is_first: bool) -> None:
        """Wait for the login, and raise ConnectionLost if it fails.

        A first login that is refused raises Unauthorized. A later one may meet a passing fault of
        the host's, and has calls in flight that can be retried.
        """
        if self._has_echoed() and os.path.exists(self.socket_path):
            return
        said = self.last_words() or "the remote `cat` did not answer; check StdinNull and the shell"
        kind = Unauthorized if is_first and _REFUSAL.search(said) else ConnectionLost
        raise kind(f"cannot log in to {self._host} with ssh: {said}")

    def _has_echoed(self) -> bool:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(_ECHO)
        output = self._process.stdout.fileno()
        deadline = time.monotonic() + _LOGIN_TIMEOUT_S
        printed = b""  # The user's shell may print a greeting first.
        while _ECHO not in printed:
            if not is_readable(output, max(0, deadline - time.monotonic())):
                return False
            if not (more := os.read(output, 1 << 16)):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_GOODBYE_TIMEOUT_S)  # so that it has said why
                return False
            printed = printed[-len(_ECHO) :] + more
        return True


class _Visit:
    """One process's use of the node: its tunnel, and the id by which the node knows it."""

    def __init__(self, destination: _Destination) -> None:
        self.pid = os.getpid()
        self._destination = destination
        self._client_id = os.urandom(16)
        self._lock = threading.Lock()
        self._tunnel: _Tunnel | None = None
        self._tunnel_number = 0
        self._logging_in: _Tunnel | None = None
        self._next_login_at = 0.0
        self._failure: tuple[float, DSecError] | None = None
        """When the last login failed, and how."""
        self._has_left = False
        self._shards: set[int | None] = set()
        """The node's processes that it has connected to."""

    def connect(self, shard: int | None) -> socket.socket:
        asked_at = time.monotonic()
        with self._lock:
            if self._tunnel is None or self._tunnel.has_ended:
                self._replace_tunnel(asked_at)
            assert self._tunnel
            tunnel = self._tunnel
            hello = self._hello(shard, is_leaving=False)
            self._shards.add(shard)
        try:
            return _greet(tunnel, hello, GREETING_TIMEOUT_S)
        except OSError:
            host, _, _, path = self._destination
            if tunnel.has_ended:
                raise ConnectionLost(f"the connection to {host} was lost") from None
            raise ConnectionLost(
                f"cannot reach dsecd at {path} on {host}. Check that it runs there, that the user "
                "is root or in the group that its configuration names, and that sshd has "
                f"AllowTcpForwarding and AllowStreamLocalForwarding on. {tunnel.last_words()}"
            ) from None

    def _replace_tunnel(self, asked_at: float) -> None:
        """Log in, unless a login has failed while this thread waited for its turn."""
        if self._failure and self._failure[0] >= asked_at:
            raise copy.copy(self._failure[1])
        if self._tunnel:
            self._tunnel.close()
            self._tunnel = None
        # A host may ban a client that tries to log in many times a second.
        time.sleep(max(0, self._next_login_at - time.monotonic()))
        self._next_login_at = time.monotonic() + _LEAST_S_BETWEEN_LOGINS
        self._check_not_left()
        tunnel = self._logging_in = _Tunnel(self._destination)
        try:
            self._check_not_left()
            tunnel.wait_until_ready(is_first=self._tunnel_number == 0)
            self._check_not_left()
        except BaseException as error:
            tunnel.close()
            if isinstance(error, DSecError):
                self._failure = (time.monotonic(), error)
            raise
        finally:
            self._logging_in = None
        self._tunnel = tunnel
        self._tunnel_number += 1

    def _check_not_left(self) -> None:
        if self._has_left:
            raise DSecError("the client was closed during the call")

    def _hello(self, shard: int | None, *, is_leaving: bool) -> bytes:
        remote = (self._client_id, self._tunnel_number, is_leaving)
        body = {"versions": [wire.VERSION], "shard": shard, "remote": remote}
        return wire.encode(wire.HELLO, 0, body)

    def leave(self) -> None:
        """Have the node end this client's calls, which it would else keep, and end the tunnel."""
        self._has_left = True
        if logging_in := self._logging_in:
            logging_in.interrupt()
        with self._lock:
            tunnel, self._tunnel = self._tunnel, None
            if tunnel is None:
                return
            with contextlib.suppress(OSError):
                for shard in self._shards:
                    _greet(tunnel, self._hello(shard, is_leaving=True), _GOODBYE_TIMEOUT_S).close()
            tunnel.close()


def _greet(tunnel: _Tunnel, hello: bytes, timeout_s: float) -> socket.socket:
    """Connect through the tunnel, and return once the node's answer to the HELLO can be read.

    `ssh` accepts every connection, and only afterwards closes one that it cannot forward.
    """
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        sockets.widen(connection)
        connection.settimeout(timeout_s)
        connection.connect(tunnel.socket_path)
        connection.sendall(hello)
        if not connection.recv(1, socket.MSG_PEEK):
            raise ConnectionResetError
        on_failure.pop_all()
    return connection


class SshEndpoint(Endpoint):
    """A node's socket on another machine. Each process that uses it logs in for itself."""

    is_remote = True

    def __init__(self, address: str) -> None:
        self._address = address
        self._destination = _Destination.parse(address)
        self._visit = _Visit(self._destination)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._address,)

    def connect(self, shard: int | None = None) -> Line:
        if self._visit.pid != os.getpid():
            self._visit = _Visit(self._destination)
        return Line(self._visit.connect(shard), sockets.Outbox(), sockets.Receiver())

    def close(self) -> None:
        if self._visit.pid == os.getpid():
            self._visit.leave()
