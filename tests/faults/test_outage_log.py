"""Tests that the network's record of outages loses none that a sandbox has yet to be judged by."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from dsec.dsecd.gateway.outage_log import OutageLog

SLOT = 5
_OUTAGES = st.tuples(
    st.sampled_from(["gateway", "daemon"]),
    st.sampled_from(["gateway", "upstream"]),
    st.sampled_from([0.1, 0.9, 1.5, 60]),
    st.sampled_from([0, 0.5, 3, 200]),
)


def test_every_failure_since_a_moment_is_covered_by_an_entry(tmp_path, monkeypatch):
    logs = {writer: OutageLog(tmp_path, writer) for writer in ("gateway", "daemon")}
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("dsec.dsecd.gateway.outage_log.time", clock)

    @given(st.lists(_OUTAGES, min_size=1, max_size=8))
    def check(outages):
        logs["daemon"].clear(SLOT)
        noted = []
        for writer, part, gap_s, length_s in outages:
            clock.now += gap_s
            start = clock.now - length_s
            logs[writer].note(SLOT, part, "it failed", start)
            noted.append((part, start, clock.now))
        for part, start, end in noted:
            entries = logs["daemon"].since(SLOT, end)
            assert any(x.part == part and x.start <= start and x.end >= end for x in entries)
        assert logs["daemon"].since(SLOT, clock.now + 0.01) == []
        assert logs["daemon"].since(SLOT + 1, 0) == []

    check()
