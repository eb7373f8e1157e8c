"""What an entry in the table of operations says."""

import enum
import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar, cast

from libdsec.protocol import replies
from libdsec.protocol.decoding import Request, decoder_of
from libdsec.results import Result

RequestT = TypeVar("RequestT", bound=Request)
ReplyT = TypeVar("ReplyT")


class Destination(enum.Enum):
    """Where a coordinator sends a request."""

    SANDBOX = enum.auto()
    """To the node that has the sandbox which the argument `id` names."""
    ROLLOUT = enum.auto()
    """To the node that has the rollout which the argument `rollout` names."""
    PLACEMENT = enum.auto()
    """To the node that placement chooses for a new sandbox. Its id follows from the request's."""
    ANY_NODE = enum.auto()
    """To any node that can serve it."""
    CLAIMED_NODE = enum.auto()
    """To any node, under a claim that brings a repeat to the same node or to none."""
    EVERY_NODE = enum.auto()
    """To all nodes. The coordinator combines their answers."""
    COORDINATOR = enum.auto()
    """Nowhere. The coordinator answers it, and a node does not know the operation."""
    NODE_ONLY = enum.auto()
    """Nowhere. The coordinator refuses it, as it makes sense only on a node's own socket."""


class Repeat(enum.Enum):
    """What keeps a request from being done twice when it is sent again under the same id.

    A reply that has been sent may still be lost, by a coordinator for one, and the repeat may
    reach a daemon that has been restarted since.
    """

    READ_ONLY = enum.auto()
    """Nothing has to, because it changes nothing that a client could notice."""
    REFUSED_BY_AETHER = enum.auto()
    """It changes something inside a sandbox. Once aether has let go of it, it refuses its id."""
    ANSWERED_FROM_DISK = enum.auto()
    """The node saves the reply before it sends it, and gives a repeat the same."""
    SAFE_TO_REPEAT = enum.auto()
    """It finds what it has made by the request's id, or ends something that cannot come back."""
    BY_COORDINATOR = enum.auto()
    """The coordinator's own handler sees to it."""


class Rerun(enum.Enum):
    """What `dsecctl` does with a logged step when it runs a trajectory again."""

    COMPARE = enum.auto()
    """It runs the step, and compares the outcome and the output."""
    COMPARE_ENTRIES = enum.auto()
    """As COMPARE, for output that describes files. Their times are not compared."""
    IGNORE_OUTPUT = enum.auto()
    """It compares only the outcome, since the output has ids or times in it."""
    SKIP = enum.auto()
    """It leaves the step out, since that does not change the sandbox."""


@dataclass(frozen=True, eq=False)
class Operation(Generic[RequestT, ReplyT]):
    """One thing that a client can ask for, with all that other code needs to know about it."""

    name: str
    request: type[RequestT]
    reply: type[ReplyT]
    _: KW_ONLY
    route: Destination
    permission: str | None
    """What a token needs, if anything. Whatever shows what ran in a sandbox needs "run"."""
    repeat: Repeat
    worker_allowed: bool = False
    """Whether a rollout's worker, which is not trusted, may ask for it on its own sandboxes."""
    logged: bool = False
    """Whether it is a step in its sandbox's trajectory, and so is part of a replay."""
    judged: bool = False
    """Whether it runs or reads something in the sandbox, and so is checked for platform faults."""
    restartable: bool = False
    """Whether its output may differ between tries, so that a repeat starts again from nothing."""
    undoable: bool = False
    """Whether a CANCEL ends what it has made, even after the reply."""
    timed_by_node: bool = False
    """Whether the daemon, and not aether, keeps its `timeout`. A repeat asks for what is left."""
    creates_sandboxes: bool = False
    asks_for_access: bool = False
    """Whether its arguments can ask for a network or GPUs, which need permissions of their own."""
    described_by: tuple[str, ...] = ()
    """The logged arguments that a short description of a step shows."""
    rerun: Rerun = Rerun.COMPARE

    @functools.cached_property
    def arguments(self) -> frozenset[str]:
        """The names of all the arguments that it takes."""
        return decoder_of(self.request).known

    @functools.cached_property
    def read_reply(self) -> Callable[[Any], ReplyT]:
        """The function that rebuilds its reply from the body of a REPLY frame."""
        return replies.reader_of(self.reply)

    @property
    def gives_result(self) -> bool:
        """Whether it replies with a command's Result."""
        return self.reply in (Result, or_nil(Result))


AnyOperation = Operation[Any, Any]


def or_nil(reply: type[ReplyT]) -> type[ReplyT | None]:
    """Return the type of a reply that may also be None."""
    return cast("type[ReplyT | None]", reply | None)
