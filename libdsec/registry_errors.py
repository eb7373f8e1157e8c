"""Decides whose fault a failed pull is, from the text that skopeo gives.

Both use one library, which has no error codes. The image's name is at fault only if the registry,
and each of its mirrors, has answered the request for the manifest with a refusal. Any other
failure is the platform's, also one that is not known here: a needless retry costs little, while a
task that is dropped or scored 0 goes unnoticed.
"""

import re

from libdsec.errors import DSecError, NotFound, Unauthorized, Unavailable

_BUSY = re.compile(
    r"too ?many ?requests|rate limit|(status|code|registry)\W+(408|429|5\d\d)\b|unexpected EOF"
    r"|: EOF\b|connection reset|broken pipe|handshake timeout|sent nothing|stream error"
    r"|GOAWAY|connection (lost|broken)|closed (idle|network) connection|bad record MAC",
    re.IGNORECASE,
)
_AWAY = re.compile(
    r"connection refused|no route to host|network is unreachable|no such host|timeout|timed out"
    r"|deadline exceeded|temporary failure|server misbehaving",
    re.IGNORECASE,
)
_CORRUPT = re.compile(r"(did|does) not match|size mismatch|unexpected end of JSON")
_MISSING = re.compile(r"manifest unknown|name unknown|not found", re.IGNORECASE)
_DENIED = re.compile(r"unauthorized|denied|forbidden|authentication required", re.IGNORECASE)
_MANIFEST_ANSWER = re.compile(r"reading manifest \S+ in \S+: (.*)", re.DOTALL)
_LOGIN_REFUSED = re.compile(r"invalid username/password|bearer token: .*\b40[13]\b", re.IGNORECASE)
# With mirrors the text is "(Mirrors also failed: [FIRST]\n[SECOND]): THE REGISTRY'S OWN".
_BETWEEN_SOURCES = re.compile(r"\](?:\\n|\n)\[|\]\): ")
_REFERENCE = re.compile(r"(?<=reading manifest )\S+|\S+/\S+")
_HELPER = re.compile(r"docker-credential-[\w.-]+")


def _without_references(complaint: str) -> str:
    """An image may be named `rate-limit` or `not-found`, so names and URLs must not be matched."""
    return _REFERENCE.sub("name:", complaint)


def is_busy(complaint: str) -> bool:
    """Whether the registry was overloaded or the connection broke, so that waiting may help."""
    return bool(_BUSY.search(_without_references(complaint)))


def is_away(complaint: str) -> bool:
    """Whether the registry could not be reached, or gave no answer."""
    return bool(_AWAY.search(_without_references(complaint)))


def is_corrupt(complaint: str) -> bool:
    """Whether something that was downloaded differs from what the registry had announced."""
    return bool(_CORRUPT.search(complaint))


def _kind_for_one_source(complaint: str) -> type[DSecError]:
    if is_busy(complaint):
        return Unavailable
    if answer := _MANIFEST_ANSWER.search(complaint):
        if _MISSING.search(answer[1]):
            return NotFound
        if _DENIED.search(answer[1]):
            return Unauthorized
    return Unauthorized if _LOGIN_REFUSED.search(complaint) else Unavailable


def pull_error(complaint: str) -> DSecError:
    """Return `NotFound`, `Unauthorized` or `Unavailable` for a pull that has failed."""
    if "error getting credentials" in complaint and (helper := _HELPER.search(complaint)):
        return Unavailable(
            f"the credential helper {helper[0]} is missing or has failed; install it, or take it "
            f"out of the registry settings ({complaint})"
        )
    kinds = [_kind_for_one_source(each) for each in _BETWEEN_SOURCES.split(complaint)]
    kind = Unavailable if Unavailable in kinds else kinds[-1]
    return kind(complaint)
