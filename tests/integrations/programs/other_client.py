"""Causes a real platform fault in a sandbox, without the adapter's own calls being told."""

import os

from libdsec import Unavailable
from libdsec.sync import DSecClient


def cause_a_fault(**labels):
    """Use a broken upstream from the sandbox that has these labels.

    The node raises a fault only once, and here it does so to this other client.
    """
    with DSecClient() as client:
        [info] = client.list(labels=labels)
        try:
            client.attach(info.id).run_shell(os.environ["USE_THE_BROKEN_UPSTREAM"])
        except Unavailable:
            return
    raise AssertionError("there was no fault")
