"""Works out the owners and modes that `--chown`, `--chmod` and USER ask for."""

import re

from libdsec.building import trees
from libdsec.building.steps import Steps
from libdsec.errors import InvalidArgument
from libdsec.protocol.fields import MAX_OWNER_ID

Owner = tuple[int, int]

_MAX_TABLE_BYTES = 16 << 20
_CLAUSE = re.compile(r"([ugoa]*)((?:[-+=][rwxXst]*)+)")
_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_BITS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}


def number(text: str) -> int | None:
    """Return the id that some text spells, or None if it is a name."""
    if not re.fullmatch(r"[0-9]{1,10}", text):
        return None
    if int(text) > MAX_OWNER_ID:
        raise InvalidArgument(f"an id can be at most {MAX_OWNER_ID}")
    return int(text)


async def _ids(steps: Steps, image: str, table: str, name: str) -> list[int | None]:
    """Return the two fields after the password, in a name's line of /etc/passwd or /etc/group."""
    if name == "root":  # even in an image that has no such file
        return [0, 0]
    async with steps.read(image, table) as found:
        text = b"".join(trees.content_of(each.entries[0], _MAX_TABLE_BYTES) for each in found)
    for line in text.decode(errors="surrogateescape").splitlines():
        if (fields := line.split(":"))[0] == name:
            return [*map(number, [*fields, "", "", ""][2:4])]
    return [None, None]


async def owner_of(steps: Steps, image: str, text: str) -> Owner:
    """Return the ids of `USER` or `USER:GROUP`, whose names are those of the image."""
    user, _, group = text.partition(":")
    uid = gid = number(user or "0")
    if uid is None:
        uid, gid = await _ids(steps, image, "/etc/passwd", user)
    if group and (gid := number(group)) is None:
        gid, _ = await _ids(steps, image, "/etc/group", group)
    if uid is None or gid is None:
        raise InvalidArgument(f"the image has no user or group {text[:100]!r}")
    return uid, gid


def changed_mode(text: str, mode: int, *, is_directory: bool) -> int:
    """Return a mode as `chmod` would change it, for a number or for text such as `u+x,go-w`."""
    if re.fullmatch(r"0?[0-7]{1,4}", text):
        return int(text, 8)
    for clause in text.split(","):
        if not (found := _CLAUSE.fullmatch(clause)):
            raise InvalidArgument(f"{text[:100]!r} is not a mode, such as 755 or u+x")
        who = 0
        for letter in found[1] or "a":
            who |= _WHO[letter]
        for sign, letters in re.findall(r"([-+=])(\w*)", found[2]):
            letters = letters.replace("X", "x" if is_directory or mode & 0o111 else "")
            bits = who & sum(_BITS[letter] for letter in {*letters})
            mode = {"+": mode | bits, "-": mode & ~bits, "=": mode & ~who | bits}[sign]
    return mode
