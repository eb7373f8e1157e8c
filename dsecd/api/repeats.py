"""Keeps a request that is sent again from being done twice, also by the next daemon.

That a reply has been sent does not prove that it has arrived: a coordinator, or whatever else
stands between the node and the client, may lose it.
"""

from dsec.dsecd.call import Call

REFUSED_BY_AETHER = frozenset(
    {"run", "spawn", "open_session", "run_in_session", "interrupt"}
    | {"write", "signal", "resize", "hang_up", "connect", "http"}
    | {"write_file", "upload", "remove"}
)
"""These change something inside a sandbox. Once aether has let go of one, it refuses its id."""


def release_handles(call: Call, operation: str, *, was_sent: bool) -> None:
    """Let go of what a finished call holds in aether. `was_sent` says if its reply went out."""
    call.settle(delivered=was_sent, may_run_again=operation not in REFUSED_BY_AETHER)
