"""The route of a create, a restore or a rollout's start: from the request to a node that takes it.

`CreateRoute` is a state machine that is driven by callbacks, because a task for each create would
cost more than all the rest of placing it. Only the rare states that have to wait run in a task.
"""

import math
import random
from typing import Any

import msgpack
import trio

from dsec.cluster import create_arguments, fan_out
from dsec.cluster.charging import ChargedRoute
from dsec.cluster.claims import Claim, digest_of
from dsec.cluster.create_arguments import MAX_NAME_LENGTH, may_overflow, number_or
from dsec.cluster.route import Request, RouteClient
from dsec.cluster.upstream import NO_REQUEST_ID
from dsec.cluster.view import FORGOTTEN
from dsec.cluster.watcher import WatchedNode
from libdsec import wire
from libdsec.errors import NODE_IS_FULL, DSecError, NoCapacity, Unsupported, again
from libdsec.memory_limits import SANDBOX_DEFAULT_MB

_MAX_REFUSALS = 4
_REFUSALS = ("NoCapacity", "Unsupported")
"""A node that answers with one of these errors has made nothing, and has no such key."""


class CreateRoute(ChargedRoute):
    """A call that makes sandboxes on a node that the coordinator has yet to choose.

    The call passes through the states below, and the methods are in the same order. A method that
    is named `_on_...` is a callback of `Claims`. A plain create, which has no key and no group and
    is not a repeat, skips all but the states 1, 4, 6 and 7.

    1. Check the quota (`start`). If the call seems not to fit, wait for fresh reports first.
    2. Look for an earlier attempt (`_find_claim`), if the call has a key or is a repeat. If a
       claim is found, put it again, and go to 7.
    3. Look for the group's node (`_find_group_claim`), if the call has a group. If a claim is
       found, go to 6.
    4. Choose a node (`_choose_node`). This may first have to ask the overflow pools for the images
       (`_ask_overflow_pools`), or wait until some node is eligible (`_wait_for_a_node`).
    5. Claim that node for the group (`_claim_for_group`), if the call has a group.
    6. Claim the node for the call (`_claim`).
    7. Send the call to the node that the winning claim names (`_on_claim_won`). If another attempt
       won a race in 5 or 6, that is not the node that was chosen in 4.
    8. Relay the node's answer (`from_node`). If the node refuses, and another may do better, go
       back to 4 as the next attempt. A group moves only if it has no sandbox on that node.

    The call can end in any state, as when its client cancels it. Callbacks still arrive after
    that, so the states that would start something check `is_over`.
    """

    def __init__(self, client: RouteClient, number: int, request: Request) -> None:
        super().__init__(client, number, request)
        project = request.principal.project
        self._sandboxes = sandboxes = create_arguments.run_args_of(request)
        self._requirements = create_arguments.requirements_of(project, sandboxes)
        self._image = create_arguments.container_image_of(sandboxes)
        self._default_memory_mb: int = SANDBOX_DEFAULT_MB
        self.amounts = create_arguments.amounts_of(sandboxes, self._default_memory_mb)

        args = request.arguments["args"] if sandboxes else {}
        job = args.get("job")
        self._job = job if isinstance(job, str) else None
        key = args.get("key")
        self._has_key = isinstance(key, str)
        if self._has_key:
            self._digest = digest_of(project, request.operation, self._job, key)
        else:
            self._digest = digest_of(project, request.id)
        self._attempt = 0

        self._group = create_arguments.group_of(sandboxes)
        self._group_digest: bytes | None = None
        if self._group is not None:
            self._group_digest = digest_of(project, "group", self._job, self._group)
        self._group_attempt = 0

        self._refused_by: set[WatchedNode] = set()
        self._unsuitable: set[WatchedNode] = set()
        """The nodes that have refused for another reason than being full."""
        self._may_refuse = False
        """Whether a full node is to refuse the call. Otherwise the call waits in its queue."""
        self._search_error: DSecError | None = None
        """Set if nodes that are down may have a later claim than the one that was found."""
        self._overflow_pools: list[str] | None = None
        """The pools whose stores have the call's images, or None until they have been asked."""
        self._is_placing = False
        self._is_cancelled = False
        self._started_at = trio.current_time()

    def charge(self, node: WatchedNode) -> None:
        """Charge what the sandboxes will take on this node. A small one has a lower default."""
        default_mb = node.abilities.get("default_memory_mb", SANDBOX_DEFAULT_MB)
        if default_mb != self._default_memory_mb:
            self._default_memory_mb = default_mb
            self.amounts = create_arguments.amounts_of(self._sandboxes, default_mb)
        super().charge(node)

    # 1. Check the quota.

    def start(self) -> None:
        self._is_placing = True
        self.view.creates_being_placed += 1
        if not self._sandboxes:
            self.start_unsized(self._find_claim)
        elif not self.fits_quota():
            self.start_task(self._refresh_usage)
        else:
            self._find_claim()

    async def _refresh_usage(self) -> None:
        """Get fresh reports, so that sandboxes which have just ended do not fail the call."""
        await self.view.watcher.refresh()
        self._find_claim()

    # 2. Look for an earlier attempt.

    def _find_claim(self) -> None:
        if self._has_key or self.request.resumed:
            self.view.claims.find(self._digest, self._on_claim_search, is_lasting=self._has_key)
        else:
            self._find_group_claim()

    def _on_claim_search(self, claim: Claim | None, search_error: DSecError | None) -> None:
        if claim and not self._names_a_forgotten_node(claim):
            self._may_refuse = not self._group_digest
            self._search_error = search_error
            # The earlier attempt may have ended before its claim had all its copies.
            self.view.claims.put(claim, self._on_claim_won, self.fail)
        elif search_error:
            self.fail(search_error)
        else:
            self._attempt = claim.attempt + 1 if claim else 0
            self._find_group_claim()

    def _names_a_forgotten_node(self, claim: Claim) -> bool:
        return FORGOTTEN + claim.node_id in self.view.etcd.records

    # 3. Look for the group's node.

    def _find_group_claim(self) -> None:
        if self._group_digest:
            self.view.claims.find(self._group_digest, self._on_group_search, is_lasting=True)
        else:
            self._choose_node()

    def _on_group_search(self, claim: Claim | None, search_error: DSecError | None) -> None:
        if claim and not self._names_a_forgotten_node(claim):
            self._on_group_claim_won(claim)
        elif search_error:
            self.fail(search_error)
        else:
            self._group_attempt = claim.attempt + 1 if claim else 0
            self._choose_node()

    # 4. Choose a node.

    def _choose_node(self) -> None:
        if self.is_over:
            return
        placer = self.view.placer
        node = None
        if len(self._refused_by) < _MAX_REFUSALS:
            if may_overflow(self._sandboxes) and placer.is_overflowing(self._requirements):
                if self._overflow_pools is None:
                    self.start_task(self._ask_overflow_pools)
                    return
                node = self._choose_overflow_node(self._overflow_pools)
            if not node:
                node = placer.choose(self._requirements, self._image, exclude=self._refused_by)
        self._may_refuse = node is not None and not self._group_digest
        if not node:
            # Every node has refused, or enough of them. The call will wait in a full one's queue.
            node = placer.choose(self._requirements, self._image, exclude=self._unsuitable)

        if not node:
            self.start_task(self._wait_for_a_node)
        elif self._group_digest:
            self._claim_for_group(self._group_digest, node)
        else:
            self._claim(node)

    def _choose_overflow_node(self, pools: list[str]) -> WatchedNode | None:
        for pool in random.sample(pools, len(pools)):
            node = self.view.placer.choose(
                self._requirements, self._image, pool=pool, exclude=self._refused_by
            )
            if node:
                return node
        return None

    async def _ask_overflow_pools(self) -> None:
        names = create_arguments.image_names_of(self._sandboxes, self._requirements)
        project = self._requirements.project
        self._overflow_pools = await self.view.overflow.pools_with(project, names)
        self._choose_node()

    async def _wait_for_a_node(self) -> None:
        """Wait for an eligible node, as while a daemon restarts. Raise if none can be expected."""
        self._stop_placing()
        placer = self.view.placer
        deadline = self._started_at + min(self._timeout(), self.view.watcher.return_timeout_s)
        while not self._has_a_suitable_node():
            placer.check_memory(self._requirements)
            wanted = self._requirements.describe()
            if placer.is_unsatisfiable(self._requirements):
                raise Unsupported(f"no node that the project can use has {wanted}")
            if trio.current_time() > deadline:
                raise NoCapacity(f"no node is up and takes sandboxes with {wanted}")
            await trio.sleep(0.1 + (trio.current_time() - self._started_at) / 8)
        self._choose_node()

    def _has_a_suitable_node(self) -> bool:
        eligible = self.view.placer.eligible(self._requirements)
        return any(node not in self._unsuitable for node in eligible)

    def _timeout(self) -> float:
        return number_or(self.request.arguments.get("timeout"), math.inf)

    # 5. Claim the node for the group.

    def _claim_for_group(self, group_digest: bytes, node: WatchedNode) -> None:
        self.charge(node)
        claim = Claim(group_digest, node.id, self._group_attempt, is_lasting=True)
        self.view.claims.put(claim, self._on_group_claim_won, self.fail)

    def _on_group_claim_won(self, winner: Claim) -> None:
        if node := self.view.watcher.nodes.get(winner.node_id):
            self._group_attempt = winner.attempt
            self._claim(node)
        else:
            self._ask_client_to_repeat()

    # 6. Claim the node for the call.

    def _claim(self, node: WatchedNode) -> None:
        if not self.is_over:
            self.charge(node)
            claim = Claim(self._digest, node.id, self._attempt, self._has_key)
            self.view.claims.put(claim, self._on_claim_won, self.fail)

    # 7. Send the call.

    def _on_claim_won(self, winner: Claim) -> None:
        self._stop_placing()
        node = self.view.watcher.nodes.get(winner.node_id)
        if not node:
            self._ask_client_to_repeat()
        elif not self.is_over:
            self._attempt = winner.attempt
            self.charge_and_forward(node, may_refuse=self._may_refuse, claim=winner)

    def _ask_client_to_repeat(self) -> None:
        self.end(wire.ERROR, again("a node was lost while the sandbox was being placed"))

    # 8. Relay the answer, or try another node.

    def from_node(self, kind: int, body: memoryview) -> None:
        if kind == wire.ERROR and not self._is_cancelled:
            error = msgpack.unpackb(body)
            if error["type"] in _REFUSALS:
                self._on_refusal(error, body)
                return
        super().from_node(kind, body)

    def _on_refusal(self, error: dict[str, Any], packed_error: memoryview) -> None:
        node = self.node
        assert node
        if self._search_error:
            # An earlier attempt may have gone on from this node, to one that is now down.
            self.fail(self._search_error)
            return
        self._refused_by.add(node)
        # Nodes send NoCapacity for other causes too, and only its message tells them apart.
        if error["message"] != NODE_IS_FULL:
            self._unsuitable.add(node)
        if not self._may_try_again():
            super().from_node(wire.ERROR, packed_error)
            return
        self._attempt += 1
        self.upstream = None
        self.uncharge()
        if self._group_digest:
            self.start_task(lambda: self._move_group(node, error))
        else:
            self._choose_node()

    def _may_try_again(self) -> bool:
        # A call that its node was free to refuse has not yet waited in any queue.
        has_time = self._may_refuse or trio.current_time() < self._started_at + self._timeout()
        return has_time and len(self._unsuitable) <= _MAX_REFUSALS and self._has_a_suitable_node()

    async def _move_group(self, node: WatchedNode, refusal: dict[str, Any]) -> None:
        """Choose another node for the group, unless it has sandboxes on the one that refused."""
        job = self._job and self._job[:MAX_NAME_LENGTH]
        group = self._group and self._group[:MAX_NAME_LENGTH]
        arguments = {"group": (self._requirements.project, job, group)}
        has_group, _ = await fan_out.call(node, ("has_group", NO_REQUEST_ID, arguments))
        if has_group:
            self.end(wire.ERROR, refusal)
        else:
            self._group_attempt += 1
            self._choose_node()

    # In any state.

    def from_client(self, kind: int, body: wire.Buffer) -> None:
        if kind == wire.CANCEL:
            self._is_cancelled = True
        super().from_client(kind, body)

    def close(self) -> None:
        self._stop_placing()
        super().close()

    def _stop_placing(self) -> None:
        """Stop counting the call among those by which the worker recognises a burst."""
        if self._is_placing:
            self._is_placing = False
            self.view.creates_being_placed -= 1
