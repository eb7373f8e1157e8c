"""A synthetic workload of coding agents, shaped like the production data in the DSec paper.

The agents' lifetimes and the sizes of their tasks' layers are both divided by 200. Every command
has one right result, so that whatever runs the workload also checks it.
"""

import hashlib
import math
import random
import shutil
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

SCALE = 200
MEDIAN_LIFE_S = 17 * 60 / SCALE
P99_LIFE_S = 3 * 3600 / SCALE
IMAGE_BYTES = (4e9 / SCALE, 12e9 / SCALE)
"""The least and the most that a task's layer holds."""
BURSTS = 3
BETWEEN_BURSTS_S = 5.0
BETWEEN_CALLS_S = 1.0
_PARTS = 12  # a layer's bulk is in this many files, of which a sandbox reads one
_PACKAGES = ("email", "json", "logging")
_TEST = """import json, unittest
from answer import answer
class Test(unittest.TestCase):
    def test(self):
        self.assertEqual(json.loads(json.dumps(answer())), 42)
"""


class Step(NamedTuple):
    """One shell command of an agent, with the result that it must give."""

    after_s: float
    """How long the model thinks before this command."""
    script: str
    exit_code: int
    output: str


@dataclass(frozen=True)
class Agent:
    """One simulated agent: its task's image, when it starts, and how long it lives.

    A busy agent keeps a core working, where the others mostly wait for their model. An agent that
    `succeeds` makes its task's test pass.
    """

    image: int
    start_s: float
    life_s: float
    is_busy: bool
    succeeds: bool

    def steps(self, checksum: str) -> Iterator[Step]:
        """Yield the agent's commands. `checksum` is what `write_image` returned for its image."""
        commit = "git -c user.name=a -c user.email=a@localhost commit -qm Start"
        yield Step(0, f"cd /testbed && git init -q && git add . && {commit}", 0, "")
        yield Step(0, "sha256sum </testbed-env/0", 0, f"{checksum}  -\n")
        calls = [
            ("grep -rl 'def answer' --include='*.py' .", "./answer.py\n"),
            ("git status --porcelain", ""),
            ("python3 -Bc 'import answer; print(answer.answer())'", "41\n"),
            ("sed -n 1p answer.py", "def answer():\n"),
        ]
        if self.is_busy:
            calls = [("python3 -Bc 'print(sum(range(20_000_000)))'", "199999990000000\n")]
        count = max(1, round(self.life_s / BETWEEN_CALLS_S))
        for number in range(count):
            script, output = calls[number % len(calls)]
            script = f"cd /testbed && {script} && echo >>/tmp/calls && wc -l </tmp/calls"
            thinking_s = self.life_s / count * (0.5 if self.is_busy else 1)
            yield Step(thinking_s, script, 0, f"{output}{number + 1}\n")
        yield Step(0, f"sed -i s/41/{42 if self.succeeds else 43}/ /testbed/answer.py", 0, "")
        exit_code = 0 if self.succeeds else 1
        yield Step(0, "cd /testbed && python3 -B -m unittest -q 2>/tmp/log", exit_code, "")


def agents(count: int, seed: int = 0) -> list[Agent]:
    """Return `count` agents, which start in bursts, with one to three on each image.

    Their lifetimes are the quantiles of a log-normal distribution, and a tenth of them are busy.
    """
    rng = random.Random(seed)
    normal = statistics.NormalDist()
    spread = math.log(P99_LIFE_S / MEDIAN_LIFE_S) / normal.inv_cdf(0.99)
    quantiles = (normal.inv_cdf((number + 0.5) / count) for number in range(count))
    lives = rng.sample([MEDIAN_LIFE_S * math.exp(spread * z) for z in quantiles], count)
    images = [image for image in range(count) for _ in range(rng.randint(1, 3))]
    starts = [number * BURSTS // count * BETWEEN_BURSTS_S for number in range(count)]
    return [
        Agent(
            image=images[n],
            start_s=starts[n],
            life_s=lives[n],
            is_busy=n % 10 == 9,
            succeeds=rng.random() < 0.5,
        )
        for n in range(count)
    ]


def write_image(directory: Path, root: Path, number: int) -> str:
    """Write the files of task `number` into `directory`, as a layer over the base image at `root`.

    Return the checksum of the part that an agent reads. The layer's bulk is the base's programs,
    with their byte values permuted. So it compresses as they do, and shares no chunk with them.
    """
    rng = random.Random(number)
    library = next(root.glob("usr/lib/python3.*"))
    for name in _PACKAGES:
        unwanted = shutil.ignore_patterns("__pycache__")
        shutil.copytree(library / name, directory / f"testbed/vendor/{name}", ignore=unwanted)
    (directory / "testbed/answer.py").write_text("def answer():\n    return 41\n")
    (directory / "testbed/test_answer.py").write_text(_TEST)
    size = int(rng.uniform(*IMAGE_BYTES)) // _PARTS
    bulk = bytearray()
    for path in sorted(root.glob("usr/bin/*")) + sorted(root.glob("usr/lib/*/*.so*")):
        if len(bulk) < size * _PARTS and not path.is_symlink() and path.is_file():
            bulk += path.read_bytes()
    bulk = bulk.translate(bytes(rng.sample(range(256), 256)))
    (directory / "testbed-env").mkdir()
    for part in range(_PARTS):
        (directory / f"testbed-env/{part}").write_bytes(bulk[part * size : (part + 1) * size])
    return hashlib.sha256(bulk[:size]).hexdigest()
