"""Harmless probes that show what the network lets a sandbox do."""

import json

ECHO, GREETER = 7000, 7022
AT_ONCE_S = 6.5
"""A failure is immediate if it takes less than this. apt, pip and npm all retry for longer."""

_REACH = """
import json, socket, sys
def reach(host, port, udp=False):
    try:
        kind = socket.SOCK_DGRAM if udp else socket.SOCK_STREAM
        family, _, _, _, address = socket.getaddrinfo(host, port, type=kind)[0]
        with socket.socket(family, kind) as connection:
            connection.settimeout(10)
            connection.connect(address)
            connection.send(b"\\0ping")
            return connection.recv(99) == b"\\0ping"
    except (ConnectionError, socket.gaierror):
        return False
print(json.dumps([reach(*each) for each in json.loads(sys.argv[1])]))
"""


def reached(sandbox, *targets):
    """Return those of the targets that echo what the sandbox sends them.

    Each target is (host, port) or (host, port, "udp"). A refusal has to come at once.
    """
    result = sandbox.exec(["python3", "-c", _REACH, json.dumps(targets)])
    assert result.exit_code == 0, result.stderr
    return [each for each, works in zip(targets, json.loads(result.stdout), strict=True) if works]


def output(sandbox, text):
    """Run shell text and return its output, or None if it fails. A failure has to come at once."""
    result = sandbox.run_shell(text, timeout=60)
    print(text, result.stdout[-2000:], result.stderr[-2000:], sep="\n")  # It shows if a test fails.
    assert result.outcome != "timed_out"
    waited_s = result.duration_s - result.stalled_s - result.cpu_time_s
    assert result.exit_code == 0 or waited_s < AT_ONCE_S, result.stderr
    return None if result.exit_code else result.stdout


def events(sandbox, kind):
    """Return the count of a sandbox's events of one kind, by subject."""
    return {each.subject: each.count for each in sandbox.events() if each.kind == kind}
