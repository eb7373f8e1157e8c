"""A SCRIPTED POLICY. It stands in for a model, so that the example needs no GPU."""

import asyncio
import json
import os
import random
from pathlib import Path

from tasks import TASKS

Messages = list[dict[str, str]]


class ScriptedPolicy:
    """Gives scripted replies, and saves each before giving it, as a trainer that replays must.

    Without that, a real model would say something else after a restart, and the replay would
    diverge.
    """

    def __init__(self, file: Path, think_s: float) -> None:
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        self._saved: dict[str, str] = dict(map(json.loads, lines))
        self._file = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        os.ftruncate(self._file, sum(len(line) + 1 for line in lines))  # drops a partial last line
        self._think_s = think_s

    async def reply(self, messages: Messages) -> str:
        """Return the next command of a conversation, or DONE."""
        name = messages[0]["content"]
        turn = len(messages) // 2
        key = f"{name}, turn {turn}"
        if key not in self._saved:
            await asyncio.sleep(self._think_s * random.uniform(0.5, 1.5))
            self._saved[key] = self._script(name)[turn]
            os.write(self._file, json.dumps([key, self._saved[key]]).encode() + b"\n")
        return self._saved[key]

    def _script(self, name: str) -> list[str]:
        """Return all the replies of the attempt `name`. About half of the attempts are right."""
        [task] = [each for each in TASKS if name.startswith(f"{each.name}/")]
        guess = random.Random(name).choice([task.right, task.right, "x", "None"])
        commands = [
            "cat solution.py",
            "sed -i '$d' solution.py",
            "sleep 0.5",
            f"echo '    return {guess}' >> solution.py",
            "wc -l solution.py",
        ]
        # A command that ran twice would show in the notes.
        return [*(f"echo turn {n} >> notes; {text}" for n, text in enumerate(commands)), "DONE"]
