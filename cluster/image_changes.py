"""A call that changes an image's name. Any node can do it, and only that node knows that it has."""

from collections.abc import Callable

from dsec.cluster.claims import Standing, digest_of
from dsec.cluster.route import Request, Route, RouteClient
from dsec.cluster.watcher import Member
from libdsec.errors import DSecError, Unavailable

OPERATIONS = frozenset(("pull_image", "upload_image", "upload_layer", "remove_image"))


class ImageChange(Route):
    """It makes a claim, as a create does, so that a repeat goes to the same node or to none."""

    def __init__(
        self, client: RouteClient, number: int, request: Request, choose: Callable[[Route], Member]
    ) -> None:
        super().__init__(client, number, request)
        self._choose = choose
        self._digest = digest_of(request.holder.project, request.id)

    def start(self) -> None:
        if self.request.resumed:
            self.view.claims.find(self._digest, self._found, is_lasting=False)
        else:
            self._found(None, None)

    def _found(self, stands: Standing | None, doubt: DSecError | None) -> None:
        if doubt and not stands:
            self.fail(doubt)
            return
        try:
            node_id = stands[0] if stands else self._choose(self).id
        except DSecError as error:
            self.fail(error)
        else:
            self.view.claims.put((self._digest, node_id, 0, False), self._go, self.fail)

    def _go(self, stands: Standing) -> None:
        if member := self.view.watcher.members.get(stands[0]):
            claim = (self._digest, *stands, False)
            self.forward(member, (self.request.holder.project, None, False, claim))
        else:
            self.fail(Unavailable("the node that had this request has left the cluster"))
