"""A model's turns for the trainers' tests: it runs the commands in its prompt, and then stops."""

import json
import re

from libdsec import Task

TASK = Task(
    image="debian",
    command='test "$(cat /task/answer)" = 42',
    paths=["/task"],
    files={"/task/half": "21"},
    run_args={"workdir": "/task", "network_rules": {"broken": True}},
)
SOLVE = ["cp half copy", "echo $((2 * $(cat copy))) > answer; cat answer"]


def prompt(commands):
    return [{"role": "user", "content": f"COMMANDS {json.dumps(commands)} END"}]


def next_turn(conversation):
    """Return what the model says next, given the text of the conversation so far."""
    commands = json.loads(re.search("COMMANDS (.*) END", conversation)[1])
    done = conversation.count("</tool_response>")
    if done == len(commands):
        return "Done.<|im_end|>"
    call = json.dumps({"name": "bash", "arguments": {"command": commands[done]}})
    return f"<tool_call>\n{call}\n</tool_call><|im_end|>"
