from libdsec.adapters._code_reward import CodeReward

__all__ = ["CodeReward"]
