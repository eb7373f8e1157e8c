"""Brings a real fault upon a sandbox, of which the adapter's own calls are never told."""

import os

from libdsec import Unavailable
from libdsec.sync import DSecClient


def cause_a_fault(**labels):
    """The node reports a fault only once, and here it goes to another client."""
    with DSecClient() as client:
        [info] = client.list(labels=labels)
        try:
            client.attach(info.id).run_shell(os.environ["USE_THE_BROKEN_UPSTREAM"])
        except Unavailable:
            return
    raise AssertionError("there was no fault")
