"""A scripted model for mini-swe-agent, under which a fault falls where the task's text says."""

from minisweagent.models.test_models import DeterministicModel
from other_client import cause_a_fault


class Model(DeterministicModel):
    def query(self, messages, **kwargs):
        if "before it submits" in messages[1]["content"]:
            cause_a_fault(framework="mini-swe-agent")
        reply = super().query(messages, **kwargs)
        if "until its limit" in messages[1]["content"]:
            return reply | {"extra": {"actions": [{"command": "true"}]}}
        return reply

    def format_observation_messages(self, message, outputs, template_vars=None):
        if "after its last command" in template_vars["task"]:
            cause_a_fault(framework="mini-swe-agent")
        return super().format_observation_messages(message, outputs, template_vars)
