"""Harmless tries from inside a sandbox."""

import json

ECHO, GREETER = 7000, 7022
AT_ONCE_S = 6.5
"""Under the least that apt, pip or npm would spend on trying again."""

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


def reached(sandbox, *places):
    """Those of (host, port) and (host, port, "udp") that echo. A refusal has to come at once."""
    result = sandbox.exec(["python3", "-c", _REACH, json.dumps(places)])
    assert result.exit_code == 0, result.stderr
    return [place for place, works in zip(places, json.loads(result.stdout), strict=True) if works]


def output(sandbox, text):
    """None if it fails, which it has to do at once."""
    result = sandbox.run_shell(text, timeout=60)
    assert result.outcome != "timed_out"
    assert result.exit_code == 0 or result.duration_s - result.stalled_s < AT_ONCE_S, result.stderr
    return None if result.exit_code else result.stdout


def events(sandbox, kind):
    return {each.subject: each.count for each in sandbox.events() if each.kind == kind}
