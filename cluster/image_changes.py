"""The route of a call that stores or removes an image or a layer.

Any node can make such a change, and only the node that made it knows that it has.
"""

from collections.abc import Callable

from dsec.cluster.claims import Claim, digest_of
from dsec.cluster.route import Request, Route, RouteClient
from dsec.cluster.upstream import make_preface
from dsec.cluster.watcher import WatchedNode
from libdsec.errors import DSecError, Unavailable


class ImageChangeRoute(Route):
    """A change that claims its node as a create does, so that a repeat goes there or nowhere."""

    def __init__(
        self,
        client: RouteClient,
        number: int,
        request: Request,
        choose_node: Callable[[Route], WatchedNode],
    ) -> None:
        super().__init__(client, number, request)
        self._choose_node = choose_node
        self._digest = digest_of(request.principal.project, request.id)

    def start(self) -> None:
        """Claim a node and send the call there. A repeat first looks for the earlier claim."""
        if self.request.resumed:
            self.view.claims.find(self._digest, self._on_claim_search, is_lasting=False)
        else:
            self._claim_a_new_node()

    def _on_claim_search(self, claim: Claim | None, search_error: DSecError | None) -> None:
        if claim:
            self._claim(claim.node_id)
        elif search_error:
            self.fail(search_error)
        else:
            self._claim_a_new_node()

    def _claim_a_new_node(self) -> None:
        try:
            node = self._choose_node(self)
        except DSecError as error:
            self.fail(error)
        else:
            self._claim(node.id)

    def _claim(self, node_id: str) -> None:
        claim = Claim(self._digest, node_id, attempt=0, is_lasting=False)
        self.view.claims.put(claim, self._on_claim_won, self.fail)

    def _on_claim_won(self, winner: Claim) -> None:
        if node := self.view.watcher.nodes.get(winner.node_id):
            self.forward(node, make_preface(self.request.principal.project, claim=winner))
        else:
            self.fail(Unavailable("the node that had this request has left the cluster"))
