"""Tests the properties of the rule that chooses which sandbox to end when the disk is short."""

from hypothesis import given
from hypothesis import strategies as st

from dsec.dsecd.disk.blame import Footprint, choose

RESERVE = 100
FREE = st.integers(0, RESERVE - 1)
HOLDERS = st.lists(
    st.builds(
        Footprint,
        held=st.integers(0, 10_000),
        most_free=st.integers(2 * RESERVE, 100_000),
        has_limit=st.booleans(),
        growth=st.none() | st.integers(0, RESERVE),
    )
)


@given(FREE, st.integers(2 * RESERVE, 100_000), st.none() | st.integers(0, RESERVE), st.data())
def test_a_sandbox_that_fills_the_disk_alone_is_to_blame(free, most_free, growth, data):
    hog = Footprint(most_free - free, most_free, False, growth)
    idle = st.builds(
        Footprint, st.integers(0, RESERVE), st.just(most_free), st.booleans(), st.just(0)
    )
    holders = {"hog": hog, **dict(enumerate(data.draw(st.lists(idle))))}
    assert choose(holders, free, RESERVE) == ("hog", "agent")


@given(FREE, HOLDERS)
def test_a_sandbox_within_its_limit_or_with_a_small_share_is_never_to_blame(free, holders):
    chosen = choose(dict(enumerate(holders)), free, RESERVE)
    if chosen and chosen[1] == "agent":
        blamed = holders[chosen[0]]
        assert not blamed.has_limit and blamed.held >= RESERVE / 2
        assert blamed.growth or blamed.held >= (blamed.most_free - free) / 2
