"""Makes the manual's agent loop as verl's worker does, and runs it with a scripted model."""

import asyncio
import json
import os
import sys
from pathlib import Path

import hydra
import verl
from omegaconf import OmegaConf
from scripted_model import SOLVE, TASK, next_turn, prompt
from transformers import AutoTokenizer
from verl.experimental.agent_loop.agent_loop import DictConfigWrap, ToolListWrap
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.workers.rollout.replica import TokenOutput

from libdsec import Unavailable

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
tokenizer.chat_template = """{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.role == "tool" %}<tool_response>{{ message.content }}</tool_response>
{%- else %}{{ message.content }}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
with hydra.initialize_config_dir(
    str(Path(verl.__file__).parent / "trainer/config"), version_base=None
):
    config = hydra.compose("ppo_trainer")
[loop_config] = OmegaConf.load("agent_loops.yaml")
USE_IT = os.environ["USE_THE_BROKEN_UPSTREAM"]


class Server:
    """Stands in for the inference server. In its first `faults` rollouts, it meets a fault."""

    def __init__(self, faults):
        self.faults = faults
        self.rollouts = set()

    async def generate(self, request_id, prompt_ids, **unused):
        self.rollouts.add(request_id)
        turn = next_turn(tokenizer.decode(prompt_ids))
        if len(self.rollouts) <= self.faults:
            turn = turn.replace("cp half copy", USE_IT)
        return TokenOutput(token_ids=tokenizer.encode(turn))


async def rollout(commands, faults=0, **settings):
    server = Server(faults)
    loop = hydra.utils.instantiate(
        config=loop_config,
        trainer_config=DictConfigWrap(config),
        server_manager=server,
        tokenizer=tokenizer,
        processor=None,
        dataset_cls=RLHFDataset,
        data_config=DictConfigWrap(config.data),
        tools=ToolListWrap([]),
        **settings,
    )
    try:
        output = await loop.run({}, raw_prompt=prompt(commands), task=TASK.to_json())
    except Unavailable:
        return "raises"
    text = tokenizer.decode(output.response_ids)
    return {"reward": output.reward_score, "tries": len(server.rollouts), "text": text}


async def main():
    return await asyncio.gather(
        rollout(SOLVE),
        rollout(["exit 3"]),
        rollout(SOLVE, faults=1),
        rollout(SOLVE, faults=1000, max_wait_s=0.5),
    )


Path("results.json").write_text(json.dumps(asyncio.run(main())))
