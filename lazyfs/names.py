"""Image names, which are spelled as Docker's references are."""

import re

from libdsec.errors import InvalidArgument
from libdsec.image_directory import DOCKER_HUB

_HOST = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(?::[0-9]{1,5})?"
_PART = r"[A-Za-z0-9][A-Za-z0-9._-]*"
_REFERENCE = re.compile(
    rf"(?:{_HOST}/)?{_PART}(?:/{_PART})*(?::\w[\w.-]{{0,127}})?(?:@sha256:[0-9a-f]{{64}})?",
    re.ASCII,
)
_DIGEST = re.compile("sha256:[0-9a-f]{64}")
_MAX_LENGTH = 512


def is_digest(name: str) -> bool:
    return bool(_DIGEST.fullmatch(name))


def canonical_name(name: str) -> str:
    """Return the shortest spelling of a name: `docker.io/library/debian:latest` is `debian`.

    A digest is returned as it is.
    """
    short = name.removeprefix("docker://")
    if len(short) > _MAX_LENGTH or not _REFERENCE.fullmatch(short):
        raise InvalidArgument(
            f"{name[:200]!r} is not an image name; write NAME, NAME:TAG or REGISTRY/NAME:TAG"
        )
    if short.startswith("sha256:") and not is_digest(short):
        raise InvalidArgument(f"{name!r} is not a digest; write sha256: and all 64 digits")
    for prefix in (f"index.{DOCKER_HUB}/", f"{DOCKER_HUB}/"):
        rest = short.removeprefix(prefix)
        if rest != short and not _begins_with_host(rest):
            short = rest
            break
    if short.count("/") == 1:
        short = short.removeprefix("library/")
    # A digest says all, so a tag beside it is only a comment.
    return re.sub(r":[\w.-]+(?=@)", "", short).removesuffix(":latest")


def _begins_with_host(name: str) -> bool:
    first, slash, _ = name.partition("/")
    return bool(slash) and ("." in first or ":" in first or first == "localhost")


def registry_of(name: str) -> str:
    """Return the host of the registry that a name refers to, with its port if it has one."""
    return name.partition("/")[0] if _begins_with_host(name) else DOCKER_HUB
