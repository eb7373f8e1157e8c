"""Trains a small open model with TRL's GRPO, on the CPU, with DSec computing every reward.

It needs a running dsecd with the starter image, and the extra `trl`. DIRECTORY gets the held-out
reward over time in `curve.json`, and every completion with its reward in `rewards.jsonl`.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from tasks import HELD_OUT_NUMBERS, TRAINING_NUMBERS, make_tasks, program
from trl import GRPOConfig, GRPOTrainer

from libdsec.adapters.trl import CodeReward


def configuration(options: argparse.Namespace) -> GRPOConfig:
    completions = options.prompts * options.generations
    return GRPOConfig(
        output_dir=str(options.directory),
        seed=options.seed,
        use_cpu=True,
        bf16=options.bf16,
        activation_checkpointing=False,
        max_steps=options.steps,
        learning_rate=2e-5,
        per_device_train_batch_size=completions,
        num_generations=options.generations,
        max_completion_length=16,
        eval_strategy="steps",
        eval_steps=options.eval_every,
        eval_on_start=True,
        per_device_eval_batch_size=2 * completions,
        num_generations_eval=2,
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )


def main(options: argparse.Namespace) -> None:
    options.directory.mkdir(parents=True, exist_ok=True)
    score = CodeReward("debian", program=program, job=options.directory.name)
    log = (options.directory / "rewards.jsonl").open("w")

    def reward(prompts: list[str], completions: list[str], **columns: Any) -> list[float]:
        rewards = score(prompts, completions, **columns)
        step = columns["trainer_state"].global_step
        for row in zip(prompts, completions, columns["tests"], rewards, strict=True):
            fields = dict(zip(("prompt", "completion", "tests", "reward"), row, strict=True))
            print(json.dumps({"step": step} | fields), file=log, flush=True)
        return rewards

    started = time.monotonic()
    trainer = GRPOTrainer(
        model=options.model,
        reward_funcs=reward,
        args=configuration(options),
        train_dataset=Dataset.from_list(make_tasks(TRAINING_NUMBERS)),
        eval_dataset=Dataset.from_list(make_tasks(HELD_OUT_NUMBERS)[: options.held_out]),
    )
    with log:
        trainer.train()

    history = trainer.state.log_history
    curve = {each["step"]: each["eval_reward"] for each in history if "eval_reward" in each}
    (options.directory / "curve.json").write_text(json.dumps(curve))
    for step, value in curve.items():
        print(f"step {step:3}  held-out reward {value:.2f}  {'#' * round(40 * value)}")
    print(f"It took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for its results; its name is the job's")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--prompts", type=int, default=4, help="in each step")
    parser.add_argument("--generations", type=int, default=8, help="for each prompt")
    parser.add_argument("--eval-every", type=int, default=5, metavar="STEPS")
    parser.add_argument("--held-out", type=int, default=64, metavar="TASKS")
    parser.add_argument("--bf16", action="store_true", help="faster, if the CPU has bfloat16")
    main(parser.parse_args())
