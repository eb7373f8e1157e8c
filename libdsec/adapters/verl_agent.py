"""An agent loop for verl, which keeps one sandbox for a whole rollout. Tested with verl 0.9.1.

verl creates and releases a tool around each of its calls, so only a loop can hold a sandbox.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.tools.function_tool import FunctionTool
from verl.tools.schemas import OpenAIFunctionToolSchema

from libdsec import checks
from libdsec.adapters._episode import Episode
from libdsec.adapters._faults import Retries
from libdsec.adapters.verl import default_job
from libdsec.errors import DSecError, InvalidArgument
from libdsec.tasks import Task

__all__ = ["SandboxAgentLoop"]

_BASH = {
    "type": "function",
    "function": {
        "name": "bash",
        "description": (
            "Run a shell command. Files last from one command to the next, and variables do not."
        ),
        "parameters": {
            "type": "object",
            "properties": {"command": {"type": "string", "description": "The command to run."}},
            "required": ["command"],
        },
    },
}
_MAX_OUTPUT_BYTES = 1 << 20  # verl cuts the text down to its own limit.


class SandboxAgentLoop(ToolAgentLoop):
    """verl's loop for tools, with the further tool `bash`, and the task's reward at its end.

    The dataset's column `task` has each row's `Task`. After a platform fault the whole rollout runs
    again, and if faults go on for `max_wait_s`, the last is raised.
    """

    _episode: Episode

    def __init__(
        self,
        *args: Any,
        column: str = "task",
        run_args: Mapping[str, Any] | None = None,
        timeout: float = 120,
        max_wait_s: float = 3600,
        address: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._column = column
        self._run_args = OmegaConf.to_container(OmegaConf.create(run_args or {}), resolve=True)
        self._timeout = checks.seconds("timeout", timeout)
        self._max_wait_s = checks.seconds("max_wait_s", max_wait_s)
        self._address = address
        if "bash" in self.tools:
            raise InvalidArgument("this loop has its own tool named bash; remove the other one")
        schema = OpenAIFunctionToolSchema.model_validate(_BASH)
        self.tools["bash"] = FunctionTool("bash", self._bash, schema, is_async=True)
        self.tool_schemas.append(_BASH)

    async def _bash(self, command: str) -> str:
        return await self._episode.run_shell(command, self._timeout, _MAX_OUTPUT_BYTES)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        if self._column not in row:
            raise InvalidArgument(f"the dataset has no column {self._column!r}")
        task = Task.parse(row[self._column])
        own = {"job": task.run_args.get("job", default_job()), "labels": {"framework": "verl"}}
        retries = Retries(self._max_wait_s)
        while True:
            try:
                async with Episode(task, self._address, own, self._run_args) as self._episode:
                    await self._episode.start()  # While DSec is away, nothing is generated.
                    output = await super().run(sampling_params, **row)
                    output.reward_score = await self._episode.grade()
                    output.extra_fields["reward_extra_info"] = {"acc": output.reward_score}
                    return output
            except DSecError as error:
                delay_s = retries.delay_after(error)
            await asyncio.sleep(delay_s)
