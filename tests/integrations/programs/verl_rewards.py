"""Scores samples in threads, and prints each one's number and score as it comes.

The argument is a JSON file with the trainer's `overrides`, the `samples`, the number of `callers`
and each case's `timeout`. verl's package needs PyTorch, so the two modules that are used here are
imported without it.
"""

import functools
import importlib.util
import json
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

job = json.loads(Path(sys.argv[1]).read_text())
overrides = job["overrides"]
utils = Path(importlib.util.find_spec("verl").origin).with_name("utils")
sys.path += [str(utils / "reward_score"), str(utils)]

if url := overrides.get("reward.sandbox_fusion.url"):
    import sandbox_fusion

    def score(completion, cases):
        """As verl's default_compute_score calls it."""
        options = {"continuous": True, "timeout": job["timeout"]}
        return sandbox_fusion.compute_score(url, None, 1024, completion, cases, **options)[0]
else:
    from import_utils import load_extern_object

    prefix = "reward.custom_reward_function."
    options = {
        name.rpartition(".")[2]: value
        for name, value in overrides.items()
        if name.startswith(f"+{prefix}reward_kwargs.")
    }
    function = load_extern_object(overrides[f"{prefix}path"], "compute_score")
    function = functools.partial(function, timeout=job["timeout"], **options)

    def score(completion, cases):
        """As verl's reward managers call it."""
        return function(
            data_source="taco", solution_str=completion, ground_truth=cases, extra_info={}
        )


with ThreadPoolExecutor(job["callers"]) as pool:
    numbers = {pool.submit(score, *sample): n for n, sample in enumerate(job["samples"])}
    for future in as_completed(numbers):
        print(numbers[future], future.result(), flush=True)
