"""The manual's two recipes, with verl's own reward code. The rest of verl needs GPUs."""

import contextlib
import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest

import libdsec
from support import starter
from support.nodes import free_address, wait_until

pytestmark = pytest.mark.framework("verl")

PROGRAM = Path(__file__).with_name("programs") / "verl_rewards.py"
RECIPES = ["compute_score", "run_code"]


def block(code):
    return f"Here it is:\n```python\n{code}\n```\n"


def calls(name, inputs, outputs):
    return json.dumps({"fn_name": name, "inputs": inputs, "outputs": outputs})


DOUBLES = {"inputs": ["1", "2"], "outputs": ["2", "4\n\n"]}
DOUBLE = "print(int(input()) * 2)"
SUMS = calls("plus", ["1\n2", "[1]\n[2]", '"a"\n"b"', "0.5\n1"], ["3", "[1, 2]", "ab", "1.5"])
PLUS = "def plus(a, b): return a + b"
SCORED_SAMPLES = [
    (block(DOUBLE), DOUBLES, 1),
    (block(DOUBLE), json.dumps(DOUBLES), 1),
    (block("print(2)"), DOUBLES, 0.5),
    (block("print(2, '')"), DOUBLES, 0),
    (block(f"{DOUBLE}; exit(1)"), DOUBLES, 0),
    (block("def ("), DOUBLES, 0),
    (block("x = b'x' * (1100 << 20); print(2)"), {"inputs": [""], "outputs": ["2"]}, 0),
    (block("print('é\ud800')"), DOUBLES, 0),
    (block("print(input())"), {"inputs": ["é", 7, None], "outputs": ["é", 7, ""]}, 2 / 3),
    (block("print(0)"), {"inputs": [""] * 12, "outputs": [None] * 9 + ["1"] * 3}, 0.9),
    (block(DOUBLE), {"inputs": [], "outputs": []}, 0),
    # Which part of a completion is the code.
    (DOUBLE, DOUBLES, 0),
    (block("print(0)") + block(DOUBLE), DOUBLES, 1),
    (f"```py\n{DOUBLE}\n```\n```\nprint(0)\n```", DOUBLES, 1),
    (f"```\n{DOUBLE}```", DOUBLES, 1),
    (f"```{DOUBLE}```", DOUBLES, 1),
    (f"```python\n{DOUBLE}", DOUBLES, 1),
    # Functions that are called by name.
    (block(PLUS), SUMS, 1),
    (block("class Solution:\n    def plus(self, a, b): return a + b"), SUMS, 1),
    (block("def plus(a, b): return a + b if a == 1 else 1 / 0"), SUMS, 0.25),
    (block("def other(a, b): return a + b"), SUMS, 0),
    (block(f"{PLUS}\nprint('noise')"), SUMS, 0),
    (block(f"from __future__ import annotations\n{PLUS}"), SUMS, 0),
    (block(PLUS), calls("plus", ["1\n2\n", [1, 2], "x"], ["3", "3", ""]), 1 / 3),
    (block("def f(x): return x"), calls("f", ["true", "null"], ["true", "null"]), 1),
    (block("def f(): return (1, {'a': 2})"), calls("f", [" \n"], ['[1, {"a": 2}]']), 1),
    (block("def f(): return {1}"), calls("f", [""], ["{1}"]), 1),
    (
        block("def f(x: List): return [pow(2, 3, 5), Counter(x)[1], gcd(4, 6), math.isqrt(9)]"),
        calls("f", ["[1, 1]"], ["[3, 2, 2, 3]"]),
        1,
    ),
    (block(""), calls("add", ["1\n2"], ["3"]), 1),  # verl finds `operator.add`
    # Assertions that are appended to the code.
    (block(PLUS), {"assert_case": ["assert plus(1, 1) == 2", "assert plus(1, 1) == 3"]}, 0.5),
]


@pytest.fixture
def node_of_recipe(request, recipe, new_node, scratch):
    """Give a node that is set up as the recipes say.

    Their image is large, so only thorough tests build it. The others use the starter image.
    """
    table = tomllib.loads(recipe("verl", "toml")[0])["run_code"] | {"address": free_address()}
    image, packages = re.findall(r"--name (.*) --include (.*)", recipe("verl", "sh")[0])[0]
    assert (image, packages) == (table["container_image"], starter.MORE[image])
    if request.node.get_closest_marker("thorough"):
        storage = {"store": scratch() / "store", "cache_dir": scratch() / "cache"}
        node = new_node(run_code=table, **storage)
        node.client.import_image(starter.tarball(image), image)
        node.images = {}
    else:
        node = new_node(run_code=table | {"container_image": "debian"})
        node.images = {image: "debian"}
    node.web = table["address"]
    return node


@pytest.fixture
def start_scoring(recipe, environment, node_of_recipe, tmp_path):
    """Give a function that starts scoring by one recipe, and returns the process and its file."""
    site = tmp_path / "site"  # the SDK alone, as a trainer's environment has it
    site.mkdir()
    for name in ("libdsec", "msgpack", "anyio", "typing_extensions.py"):
        (site / name).symlink_to(Path(libdsec.__file__).parents[1] / name)
    env = os.environ | {"DSEC_ADDRESS": node_of_recipe.address, "no_proxy": "*"}
    env |= {"PYTHONPATH": str(site), "HOME": str(tmp_path)}

    with contextlib.ExitStack() as cleanup:

        def start(name, samples, callers, timeout):
            commands = [text for text in recipe("verl", "sh") if "main_ppo" in text]
            words = commands[RECIPES.index(name)].replace("127.0.0.1:8080", node_of_recipe.web)
            overrides = dict(word.split("=") for word in words.split() if "=" in word)
            overrides = {k: node_of_recipe.images.get(v, v) for k, v in overrides.items()}
            job = {"overrides": overrides, "samples": samples, "callers": callers}
            job_file = tmp_path / f"{name}.json"
            job_file.write_text(json.dumps(job | {"timeout": timeout}))
            output = tmp_path / f"{name}.scores"
            with output.open("w") as file:
                command = [environment / "bin/python", PROGRAM, job_file]
                process = cleanup.enter_context(subprocess.Popen(command, env=env, stdout=file))
            cleanup.callback(process.kill)
            return process, output

        yield start


def scores_in(output):
    """Return the scores in a file, in the order of the samples."""
    rows = (line.split() for line in output.read_text().splitlines())
    return [float(score) for _, score in sorted(rows, key=lambda row: int(row[0]))]


@pytest.mark.parametrize("name", RECIPES)
def test_both_recipes_give_the_same_scores(start_scoring, name):
    process, output = start_scoring(name, [each[:2] for each in SCORED_SAMPLES], 4, 10)
    assert process.wait() == 0
    assert scores_in(output) == [each[2] for each in SCORED_SAMPLES]


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_the_recipes_image_has_numpy_and_scipy(start_scoring):
    code = "import numpy, scipy.special\nprint(numpy.int64(scipy.special.exp2(int(input()))))"
    for name in RECIPES:
        process, output = start_scoring(name, [(block(code), DOUBLES)], 1, 10)
        assert process.wait() == 0
        assert scores_in(output) == [1]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", RECIPES)
def test_no_correct_sample_loses_reward_to_512_callers_and_three_kills(
    start_scoring, node_of_recipe, name
):
    """Each case has 0.25 s, so verl gives up on a request after 10.5 s of silence."""
    expected = [0 if number % 5 == 0 else 1 for number in range(512)]
    samples = [
        (block(DOUBLE if score else "while True: pass"), {"inputs": [n], "outputs": [2 * n]})
        for n, score in enumerate(expected)
    ]
    process, output = start_scoring(name, samples, 512, 0.25)

    def scored():
        return output.read_text().count("\n")

    for count in (20, 150, 300):
        wait_until(lambda count=count: scored() >= count or process.poll() is not None, 280)
        assert process.poll() is None, "the kill must come while samples are in flight"
        node_of_recipe.restart()
    assert process.wait() == 0
    assert scores_in(output) == expected
