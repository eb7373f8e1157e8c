"""How the layer server tells a store that has stalled from one that is merely busy."""

import os
from types import SimpleNamespace

import pytest

from dsec.lazyfs.serving.counters import Counters
from dsec.lazyfs.serving.outage_log import OutageLog

BUSY, IDLE, BACKLOG = [20e6] * 10, [0] * 10, [500e6]


@pytest.mark.parametrize(
    ("bytes_in_each_beat", "has_stalled"),
    [(BUSY, False), (IDLE, True), (IDLE + BACKLOG, True), (BUSY + IDLE + BUSY, True)],
    ids=["busy", "stalled", "stalled, then a backlog", "stalled between busy times"],
)
def test_what_comes_before_or_after_a_stall_does_not_hide_it(
    monkeypatch, request, bytes_in_each_beat, has_stalled
):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("dsec.lazyfs.serving.outage_log.time", clock)
    log = OutageLog(counters := Counters())
    request.addfinalizer(lambda: os.close(counters.fd))
    with log.waiting("layer"), log.store_request():
        for size in bytes_in_each_beat:
            clock.now += 0.21
            counters.note_fetch(size, 0.1)
            log.beat()
    effects = [effect for _, effect, *_ in log.outages(["layer"], since=0)]
    assert ("stalled" in effects) == has_stalled
