"""A rollout's loop, which calls the model through OpenAI's and Anthropic's own client packages."""

import json
import os

import anthropic
import openai

ASK = {"model": "policy", "messages": [{"role": "user", "content": "text"}]}
CALL = {"model": "policy", "messages": [{"role": "user", "content": "tool"}]}
seen = {}

client = openai.OpenAI(timeout=None)
seen["chat"] = client.chat.completions.create(**ASK).choices[0].message.content
with client.chat.completions.stream(**ASK) as stream:
    seen["chat stream"] = stream.get_final_completion().choices[0].message.content
with client.chat.completions.stream(**CALL) as stream:
    [call] = stream.get_final_completion().choices[0].message.tool_calls
    seen["chat tool"] = json.loads(call.function.arguments)

client = anthropic.Anthropic(timeout=None)
seen["message"] = client.messages.create(max_tokens=9, **ASK).content[0].text
with client.messages.stream(max_tokens=9, **ASK) as stream:
    seen["message stream"] = "".join(stream.text_stream)
with client.beta.messages.stream(max_tokens=9, betas=["one", "two"], **CALL) as stream:
    message = stream.get_final_message()
    thinking, call = message.content
    seen["message tool"] = call.input
    seen["thinking"] = [thinking.thinking, thinking.signature]
    seen["ending"] = [message.stop_reason, message.usage.input_tokens, message.usage.output_tokens]
seen["count"] = client.messages.count_tokens(**ASK).input_tokens
try:
    client.messages.batches.create(requests=[])
except anthropic.NotFoundError as error:
    seen["other route"] = error.status_code

with open(os.environ["DSEC_RESULT_FILE"], "w") as file:
    json.dump(seen, file)
