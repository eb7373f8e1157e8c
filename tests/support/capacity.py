"""Lets a test see why a full node turns a create away."""

from libdsec import Unavailable
from support.nodes import SLOWNESS


def create_briefly(client, args):
    """Make a create that gives up soon, but not before it has reached the node's queue.

    On a busy host, a short timeout can pass while the node is still looking up the image.
    """
    for timeout in (0.2, 1, 5):
        try:
            return client.run_container(args, timeout=timeout * SLOWNESS)
        except Unavailable as error:
            if "the timeout passed while" not in str(error):
                raise
    raise AssertionError("the create never reached the queue")
