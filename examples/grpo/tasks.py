"""Makes one-line Python tasks, which a model of 135 million parameters can sometimes solve.

Each task is a kind of function with one number filled in. No held-out task has a number that a
training task has, so the model cannot pass one by repeating an answer that it has been paid for.
"""

import random
from collections.abc import Callable, Iterable
from typing import Any

TRAINING_NUMBERS = (2, 3, 5, 6, 8, 9, 11, 12)
HELD_OUT_NUMBERS = (4, 7, 10, 13)

KINDS: dict[str, Callable[[list[int], int], object]] = {
    "the sum of xs plus {n}": lambda xs, n: sum(xs) + n,
    "the sum of xs times {n}": lambda xs, n: sum(xs) * n,
    "the largest item of xs plus {n}": lambda xs, n: max(xs) + n,
    "the smallest item of xs minus {n}": lambda xs, n: min(xs) - n,
    "the length of xs times {n}": lambda xs, n: len(xs) * n,
    "the first item of xs plus {n}": lambda xs, n: xs[0] + n,
    "the last item of xs times {n}": lambda xs, n: xs[-1] * n,
    "the first {n} items of xs": lambda xs, n: xs[:n],
    "the last {n} items of xs": lambda xs, n: xs[-n:],
    "the sum of the first {n} items of xs": lambda xs, n: sum(xs[:n]),
    "the item of xs at index {n}": lambda xs, n: xs[n],
    "how many times {n} occurs in xs": lambda xs, n: xs.count(n),
    "a list of the items of xs that are greater than {n}": lambda xs, n: [x for x in xs if x > n],
    "a list of the items of xs that are less than {n}": lambda xs, n: [x for x in xs if x < n],
    "a list of each item of xs times {n}": lambda xs, n: [x * n for x in xs],
    "a list of each item of xs plus {n}": lambda xs, n: [x + n for x in xs],
}


def make_tasks(numbers: Iterable[int]) -> list[dict[str, Any]]:
    """Return a row for each kind and number, with the prompt and its test.

    The program prints its answers, and the trainer compares them. They are never in the sandbox.
    """
    rows = []
    for number in numbers:
        chance = random.Random(number)
        inputs = [chance.choices(range(-3, 18), k=15 + extra) for extra in range(4)]
        inputs.append([number, *inputs[0], number + 1, number, number - 1])
        for description, solve in KINDS.items():
            docstring = f"Return {description.format(n=number)}."
            test = {
                "code": f"print([f(xs) for xs in {inputs}])",
                "stdout": str([solve(xs, number) for xs in inputs]),
            }
            rows.append(
                {"prompt": f'def f(xs):\n    """{docstring}"""\n    return', "tests": [test]}
            )
    return rows


def program(prompt: str, completion: str) -> str:
    """Return the function, with the first line that the model has written as its last."""
    return prompt + completion.partition("\n")[0]
