"""Finds the credentials in each request, and keeps them out of the errors that requests meet."""

from dsec.dsecd.core.call import Call, Failed
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.dsecd.trajectories.secrets import Secrets
from libdsec import credentials


def note_request(node: Node, call: Call, sandbox: Sandbox | None, arguments: object) -> None:
    """Remember a request's credentials before anything about the request is written down.

    A rollout's worker sees the output of its sandboxes and may print it, so it gets them too.
    """
    if sandbox is None and call.rollout is None:
        return
    found = credentials.find(arguments)
    if not found:
        return
    if sandbox:
        node.sandboxes.add_secrets(sandbox, found)
    journal = node.rollouts.by_id.get(call.rollout or "")
    if journal and (worker := node.sandboxes.by_id.get(journal.plan.worker_id)):
        node.sandboxes.add_secrets(worker, found)


def failure(error: Exception, operation: str, sandbox: Sandbox | None, arguments: object) -> Failed:
    """Return an error's wire form with its secrets hidden, as it will reach the caller's logs."""
    of_request = Secrets()
    of_request.learn(credentials.find(arguments))

    def conceal(text: str) -> str:
        return of_request.shown_text(sandbox.secrets.shown_text(text) if sandbox else text)

    return Failed.of(error, operation, conceal)
