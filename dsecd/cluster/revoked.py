"""The revocations that coordinators have passed on to this node."""

import logging
from collections.abc import Sequence
from pathlib import Path

from libdsec import revocations
from libdsec.revocations import Revocations

log = logging.getLogger("dsec.cluster")


class HeardRevocations:
    """Adds revocations to the known ones, and saves them in a file.

    Without the file, a restarted daemon would trust a revoked coordinator that reached it first.
    """

    def __init__(self, known: Revocations, file: Path) -> None:
        self._known = known
        self._file = file
        self._is_saved = True
        known.load(file)

    def add(self, heard: Sequence[object]) -> None:
        """Apply the revocations, and save the file if it lacks any."""
        for fields in heard:
            if self._known.add(fields):
                self._is_saved = False
        if self._is_saved:
            return
        try:
            revocations.write(self._file, self._known.by_host.values())
        except OSError as error:  # They hold all the same, and the next coordinator brings them.
            log.error("cannot save the revocations", extra={"cause": str(error)})
        else:
            self._is_saved = True
