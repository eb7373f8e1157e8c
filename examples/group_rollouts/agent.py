"""The agent loop. The trainer imports it, or a rollout's worker runs it as a program."""

import asyncio
import json
import os
import sys
import urllib.request
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from libdsec import DSecClient, Sandbox, Unavailable

Messages = list[dict[str, str]]


async def check_for_faults(sandbox: Sandbox) -> None:
    """Raise a retryable error if a fault of the platform has touched the sandbox.

    Call this before a reward counts. A fault can fall between calls, or after the last one.
    """
    if faults := (await sandbox.info()).platform_faults:
        raise Unavailable(f"a fault of the platform has touched the sandbox: {faults[0].cause}")


async def attempt(
    sandbox: Sandbox, name: str, check: str, ask: Callable[[Messages], Awaitable[str]]
) -> dict[str, Any]:
    """Run the model's commands until it says DONE, and return the reward and the task's files.

    `name` is the prompt, `check` is the Python expression that must hold, and `ask` calls the
    model.
    """
    messages = [{"role": "user", "content": name}]
    async with await sandbox.session(cwd="/task") as shell:
        while (command := await ask(messages)) != "DONE":
            result = await shell.run_shell(command, timeout=60, merge_stderr=True)
            messages.append({"role": "assistant", "content": command})
            messages.append({"role": "user", "content": result.stdout})
    test = ["python3", "-Bc", f"from solution import f; assert {check}"]
    verdict = await sandbox.exec(test, cwd="/task", timeout=60)
    names = [entry.name for entry in await sandbox.list_dir("/task")]
    files = {name: (await sandbox.read_file(f"/task/{name}")).decode() for name in names}
    await check_for_faults(sandbox)
    return {"reward": float(verdict.exit_code == 0), "files": files}


async def ask_over_http(messages: Messages) -> str:
    """Call the model from a worker. Any client of OpenAI's API would do, if it has no timeout."""
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    body = json.dumps({"model": "policy", "messages": messages}).encode()
    with urllib.request.urlopen(url, body) as response:
        return str(json.load(response)["choices"][0]["message"]["content"])


async def work(name: str, check: str) -> None:
    """Make one attempt as a rollout's worker, and write its outcome where the node collects it."""
    async with DSecClient() as client:
        sandbox = await client.attach(os.environ["DSEC_SANDBOX_ID"])
        outcome = await attempt(sandbox, name, check, ask_over_http)
    Path(os.environ["DSEC_RESULT_FILE"]).write_text(json.dumps(outcome))


if __name__ == "__main__":
    asyncio.run(work(*sys.argv[1:]))
