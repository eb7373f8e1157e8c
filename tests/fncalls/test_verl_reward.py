"""Tests the reward function for verl, as far as that needs no verl.

`tests/integrations` compares it with verl's own.
"""

import functools
import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from libdsec import InvalidArgument, NoCapacity, Unavailable
from libdsec.adapters.verl import compute_score
from support.nodes import wait_until

DOUBLES = {"inputs": ["1", "2"], "outputs": ["2", "4"]}
RIGHT, HALF_RIGHT = "```python\nprint(int(input()) * 2)\n```", "```\nprint(2)\n```"


def scorer(node, **options):
    return functools.partial(
        compute_score, "taco", container_image="debian", address=node.address, **options
    )


def test_only_ten_cases_count_by_default(node):
    cases = {"inputs": [""] * 20, "outputs": ["2"] * 5 + ["3"] * 15}
    assert scorer(node)(HALF_RIGHT, cases) == 0.5
    assert scorer(node, continuous=False)(HALF_RIGHT, cases) == 0.25


def test_an_answer_of_any_length_is_compared_whole(node):
    cases = {"inputs": [""], "outputs": ["x" * (20 << 20)]}
    assert scorer(node)("```python\nprint('x' * (20 << 20))```", cases) == 1


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_in_a_process_pool(node, method):
    score = scorer(node)
    assert score(RIGHT, DOUBLES) == 1
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        assert list(pool.map(score, [RIGHT, HALF_RIGHT] * 4, [DOUBLES] * 8)) == [1, 0.5] * 4
        away = pool.submit(score, RIGHT, DOUBLES, address=f"{node.address}.none", max_wait_s=0.1)
        assert isinstance(away.exception(), Unavailable)


def test_it_waits_for_a_node_that_is_away_or_draining_and_at_last_raises(new_node, caplog):
    node = new_node()
    node.client.drain()
    with pytest.raises(NoCapacity, match="draining"):
        scorer(node, max_wait_s=0.2)(RIGHT, DOUBLES)
    node.stop(signal.SIGKILL)
    with pytest.raises(Unavailable, match="cannot reach"):
        scorer(node, max_wait_s=0.2)(RIGHT, DOUBLES)

    caplog.clear()
    with ThreadPoolExecutor() as pool:
        score = pool.submit(scorer(node, max_wait_s=100), RIGHT, DOUBLES)
        wait_until(lambda: "tried again" in caplog.text)
        node.start()
        node.client.drain(False)
    assert score.result() == 1


@pytest.mark.parametrize(
    ("ground_truth", "options", "message"),
    [
        ("{", {}, "not valid JSON"),
        ("[]", {}, "must be a map"),
        ({"inputs": ["1"]}, {}, "must have inputs and outputs"),
        ({"inputs": ["1"], "outputs": []}, {}, "1 inputs and 0 outputs"),
        ({"inputs": "1", "outputs": "2"}, {}, "inputs must be a list"),
        ({"assert_case": [1]}, {}, "list of texts"),
        (DOUBLES, {"timeout": 0}, "timeout must be"),
        (DOUBLES, {"preload": "numpy"}, "preload must be a list"),
        (DOUBLES, {"preload": ["no_such_module"]}, "no_such_module"),
    ],
)
def test_a_broken_task_or_setting_raises_and_is_not_scored(node, ground_truth, options, message):
    with pytest.raises(InvalidArgument, match=message):
        scorer(node, **options)(RIGHT, ground_truth)
