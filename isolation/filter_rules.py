"""The terms in which the rules of a seccomp filter are written, which are libseccomp's."""

from collections.abc import Iterator

from dsec.dsecd._native import lib

# The actions of a rule. ERRNO is combined with the errno to return.
ALLOW = 0x7FFF0000
ERRNO = 0x00050000
NOTIFY = 0x7FC00000
KILL_PROCESS = 0x80000000

# The comparisons of a condition.
NE, EQ, GT, MASKED_EQ = 1, 4, 6, 7

NAMESPACES = [
    getattr(lib, f"CLONE_NEW{name}")
    for name in ("USER", "NS", "PID", "NET", "IPC", "UTS", "CGROUP")
]

Condition = tuple[int, int, int, int]
"""The number of an argument, a comparison, and a value; or for MASKED_EQ a mask and a value."""
Rule = tuple[str, int, list[Condition]]
"""The name of a call, an action, and the conditions that must all hold for it to be taken."""


def outside(prefixes: list[tuple[int, int]], bit: int, value: int = 0) -> Iterator[tuple[int, int]]:
    """Yield masks and values that match each number of `bit` bits that none of `prefixes` matches.

    A rule cannot say "all but", so this walks the binary tree of numbers from the top bit down.
    `value` gives the higher bits, of 16 in all.
    """
    mask = 0xFFFF >> bit << bit
    below = [(m, v) for m, v in prefixes if v & mask == value]
    if not below:
        yield mask, value
    elif all(m != mask for m, _ in below):
        yield from outside(below, bit - 1, value)
        yield from outside(below, bit - 1, value | 1 << (bit - 1))


def only(
    name: str, when: list[Condition], argument: int, passed: list[tuple[int, int]], error: int
) -> Iterator[Rule]:
    """Yield rules that allow a call only if an argument's low 16 bits match one of `passed`.

    Each of those is a mask and a value. Otherwise the call fails with `error`. The rules apply only
    where the conditions `when` hold.
    """
    for mask, value in passed:
        yield name, ALLOW, [*when, (argument, MASKED_EQ, mask, value)]
    for mask, value in outside(passed, 16):
        yield name, ERRNO | error, [*when, (argument, MASKED_EQ, mask, value)]
