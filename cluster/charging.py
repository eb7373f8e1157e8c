"""The routes of calls that add sandboxes, and so count against quotas and a node's load."""

from collections.abc import Callable

import trio

from dsec.cluster.claims import Claim
from dsec.cluster.create_arguments import number_or
from dsec.cluster.identity import top_level_project
from dsec.cluster.quotas import Amounts
from dsec.cluster.route import Request, Route, RouteClient
from dsec.cluster.upstream import make_preface
from dsec.cluster.watcher import REPORT_DELAY_S, Charge, WatchedNode
from libdsec import wire

_ROUNDING_ERROR = 1e-6


class ChargedRoute(Route):
    """A call whose new sandboxes this worker counts, until their node's reports include them.

    The coordinator never refuses a call for its quota. It sends the project's headroom along, and
    the node decides, because only the node knows whether the call has been done already.
    """

    amounts: Amounts
    """What the call counts against the quotas. A subclass sets it."""
    _headroom: list[float] | None = None
    _charge: Charge | None = None
    _charged_node: WatchedNode | None = None

    def fits_quota(self) -> bool:
        """Return whether the call fits its project's quotas, and note the headroom for the node."""
        self._headroom = self.view.quotas.headroom(self.request.principal.project)
        if not self._headroom:
            return True
        pairs = zip(self._headroom, self.amounts, strict=True)
        return all(left + _ROUNDING_ERROR >= amount for left, amount in pairs)

    def charge(self, node: WatchedNode) -> None:
        """Move the call's charge to this node. A call that is over its quota is not charged."""
        self.uncharge()
        if self.fits_quota():
            self._charge = Charge(self.request.principal.project, self.amounts)
            self._charged_node = node
            self.view.watcher.charge(node, self._charge)

    def uncharge(self) -> None:
        """Take the call's charge back, if it has one."""
        if self._charge and self._charged_node:
            self.view.watcher.uncharge(self._charged_node, self._charge)
        self._charge = self._charged_node = None

    def start_unsized(self, start: Callable[[], None]) -> None:
        """Call `start` for a fork or a restore, whose CPUs and memory only its node knows.

        Such a call cannot be charged in advance. So under a quota, those of one top-level project
        run one at a time, each after fresh reports from the nodes.
        """
        project = self.request.principal.project

        async def start_under_the_lock() -> None:
            async with self.view.unsized_call_locks[top_level_project(project)]:
                await self.view.watcher.refresh()
                start()
                self.view.writes.flush()
                await trio.sleep_forever()  # The end of the call cancels this, and frees the lock.

        if self.view.quotas.headroom(project):
            self.start_task(start_under_the_lock)
        else:
            start()

    def charge_and_forward(
        self,
        node: WatchedNode,
        *,
        may_refuse: bool = False,
        claim: Claim | None = None,
        packed: bytes = b"",
    ) -> None:
        """Send the call to the node, with the project's headroom in its preface."""
        if node is not self._charged_node:
            self.charge(node)
        preface = make_preface(self.request.principal.project, self._headroom, may_refuse, claim)
        self.forward(node, preface, packed)
        if self._charge:
            self._charge.reported_from = trio.current_time() + REPORT_DELAY_S

    def from_node(self, kind: int, body: memoryview) -> None:
        if kind == wire.REPLY and self._charge:
            # The sandboxes exist, and the next report that is asked for replaces the charge. One
            # that is on its way may lack them, since a shard's reply can overtake it.
            self._charge.reported_from = trio.current_time()
            self._charge = None
        super().from_node(kind, body)

    def close(self) -> None:
        self.uncharge()
        super().close()


class ForkRoute(ChargedRoute):
    """A fork, which always goes to the node of the sandbox that it copies."""

    def __init__(self, client: RouteClient, number: int, request: Request) -> None:
        super().__init__(client, number, request)
        count = number_or(request.arguments.get("count"), 0)
        self.amounts = (count, 0, 0, count)

    def start(self, node: WatchedNode, packed: bytes) -> None:
        """Send the fork to its node. `packed` is as for `forward`."""
        self.start_unsized(lambda: self.charge_and_forward(node, packed=packed))
