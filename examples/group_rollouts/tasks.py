"""The tasks: small bugs to fix, with the checks that give the reward."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    """A function that returns `buggy` and should return `right`. `check` tells them apart."""

    name: str
    buggy: str
    right: str
    check: str

    @property
    def source(self) -> str:
        return f"def f(x):\n    return {self.buggy}\n"


TASKS = [
    Task("double", "x + 2", "x * 2", "f(5) == 10"),
    Task("square", "x * 2", "x * x", "f(5) == 25"),
    Task("negate", "x", "-x", "f(5) == -5"),
    Task("halve", "x // 3", "x // 2", "f(12) == 6"),
    Task("first", "x[1]", "x[0]", "f([4, 5]) == 4"),
    Task("last", "x[0]", "x[-1]", "f([4, 5]) == 5"),
    Task("total", "max(x)", "sum(x)", "f([4, 5]) == 9"),
    Task("shout", "x.lower()", "x.upper()", "f('a') == 'A'"),
]
