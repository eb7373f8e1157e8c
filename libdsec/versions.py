"""Refuses stored data and running processes that come from a newer release of DSec."""

from libdsec.errors import Unsupported


def check_version(
    subject: object, *, found: int, supported: int, remedy: str = "upgrade DSec"
) -> None:
    """Raise Unsupported if the version of a format or protocol is later than this release knows.

    `subject` names the file or process in the message.
    """
    if found > supported:
        raise Unsupported(f"{subject} comes from a newer release; {remedy}")
