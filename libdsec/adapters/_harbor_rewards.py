"""Records each Harbor trial's reward with its agent's sandbox."""

from harbor.trial.trial import Trial

from libdsec.adapters._rewards import note_reward


async def record_reward(trial: Trial) -> None:
    """Record the reward once it is known. Before the stop, it still decides on `keep_disk`."""
    environment = trial.agent_environment
    sandbox_id = getattr(environment, "unrewarded_sandbox_id", None)
    rewards = getattr(trial.result.verifier_result, "rewards", None)
    if sandbox_id and rewards:
        environment.unrewarded_sandbox_id = None
        value = rewards.get("reward", next(iter(rewards.values())))
        await note_reward(sandbox_id, value, {"rewards": rewards})
