"""Notes a framework's reward on the node, so that `dsecctl job show` has it."""

import logging
from typing import Any

from libdsec.client import DSecClient
from libdsec.errors import DSecError

log = logging.getLogger("libdsec.adapters")


async def note_reward(sandbox_id: str, value: float, details: dict[str, Any]) -> None:
    """Record a reward. The framework has it in any case, so a failure costs only a warning."""
    try:
        async with DSecClient(reconnect_timeout=0) as client:
            await (await client.attach(sandbox_id)).record_reward(value, **details)
    except DSecError as error:
        log.warning("DSec has not recorded the reward of %s: %s", sandbox_id[:12], error)
