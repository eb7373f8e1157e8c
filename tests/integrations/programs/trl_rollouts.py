"""Takes one step of TRL's GRPO on sandboxes, and prints each rollout's rewards and advantage."""

import json
import os
import sys
from pathlib import Path

import torch
import trl
from datasets import Dataset
from scripted_model import SOLVE, TASK, next_turn, prompt
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from libdsec.adapters.trl import SandboxEnvironment, sandbox_rewards

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja").read_text()
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))


def generate(input_ids, **unused):
    turns = [next_turn(each) for each in tokenizer.batch_decode(input_ids)]
    said = tokenizer(turns, padding=True, padding_side="right", return_tensors="pt").input_ids
    return torch.cat([input_ids, said], dim=1)


def politeness(completions, **unused):
    return [0.5] * len(completions)


model.generate = generate
scripts = {
    "solves": SOLVE,
    "fails": ["echo 41 > answer; exit 3", "sleep 60"],
    "meets a fault": [os.environ["USE_THE_BROKEN_UPSTREAM"], "echo 42 > answer"],
}
rows = [{"prompt": prompt(each), "task": TASK.to_json()} for each in scripts.values()]
trainer = trl.GRPOTrainer(
    model=model,
    processing_class=tokenizer,
    environment_factory=lambda: SandboxEnvironment(timeout=5, run_args={"job": "trl"}),
    reward_funcs=sandbox_rewards(politeness),
    train_dataset=Dataset.from_list(rows),
    args=trl.GRPOConfig(
        use_cpu=True,
        bf16=False,
        max_steps=1,
        per_device_train_batch_size=6,
        num_generations=2,
        max_completion_length=512,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    ),
)
trainer.train()
logs = trainer._logs
results = {"rewards": {name: [*each] for name, each in logs["rewards"].items()}}
results |= {"advantages": [*logs["advantages"]], "completions": [*map(str, logs["completion"])]}
Path("results.json").write_text(json.dumps(results))
