"""Which part of a node's work a process of the daemon does."""

import math
import os
from dataclasses import dataclass

from libdsec.protocol import shards


@dataclass(frozen=True)
class Role:
    """Says whether a process is the supervisor, one of the shards, or both at once.

    The supervisor looks after what exists once on the host, and the shards own the sandboxes. With
    one shard, a single process does both.
    """

    shard: int | None = 0
    """The number of the shard that it is, or None if it is only the supervisor."""
    shard_count: int = 1

    @property
    def is_alone(self) -> bool:
        return self.shard_count == 1

    @property
    def is_supervisor(self) -> bool:
        return self.is_alone or self.shard is None

    @property
    def cores(self) -> int:
        """One shard's share of the node's CPUs, by which it sizes its pools."""
        return math.ceil(len(os.sched_getaffinity(0)) / self.shard_count)

    @property
    def file_prefix(self) -> str:
        """What starts the names of its own files, in the directories that all processes share."""
        return "" if self.is_supervisor else f"shard-{self.shard}-"

    def shard_of(self, name: str) -> int:
        return shards.shard_of_id(name, self.shard_count)

    def owns(self, name: str) -> bool:
        return self.is_alone or self.shard_of(name) == self.shard

    def new_name(self, kind: str) -> str:
        """Return a random name that this shard owns, for a container that is not a sandbox."""
        start = f"{kind}-{os.urandom(8).hex()}"[: shards.HASH_DIGITS]
        return f"{start}{self.shard or 0:02x}"
