"""Tests the properties of the decision whether a platform fault has harmed some work.

The decision is a pure function of the outages and of how the work went.
"""

import dataclasses
import json
import math
import typing

from hypothesis import assume, given
from hypothesis import strategies as st

from dsec.dsecd._native import lib
from dsec.dsecd.faults import evidence
from dsec.dsecd.faults.decision import LEAST_STALL_S, Wait, Work, decide
from dsec.dsecd.faults.outages import Effect, Outage, Part
from dsec.dsecd.faults.record import MAX_FAULTS, with_outages
from dsec.dsecd.sandboxes.fault_record import FaultRecord, to_epoch
from dsec.isolation.aether_frames import Done, Output, Waits

# Whole quarters of a second, so that intervals often touch, and sums are exact.
moments = st.integers(0, 160).map(lambda quarters: quarters / 4)
parts = st.sampled_from(typing.get_args(Part))
shares = st.sampled_from([0.1, 0.5, 0.9])
process_times = moments | st.just(math.inf)


@st.composite
def outages(draw, effects=tuple(Effect), of=parts):
    start, end = sorted(draw(st.tuples(moments, moments)))
    return Outage(draw(of), "a cause", start, end, draw(st.sampled_from(effects)))


@st.composite
def works(draw, has_failed=None):
    start, end = sorted(draw(st.tuples(moments, moments)))
    has_failed = draw(st.booleans()) if has_failed is None else has_failed
    waits = draw(st.dictionaries(parts, st.builds(Wait, moments, st.none() | moments)))
    return Work(start, end, has_failed, has_failed and draw(st.booleans()), waits)


@st.composite
def agents_commands(draw):
    """Draw all that an agent can bring about in aether's report: any ending, use and waits.

    An agent cannot stall aether, as the tests of that source of faults show.
    """
    asked, finished = (int(each * 1e9) for each in sorted(draw(st.tuples(moments, moments))))
    amounts = st.integers(0, 2**40)
    done = Done(
        failure=0,
        errno=0,
        ending=draw(st.sampled_from([lib.ENDED_BY_ITSELF, lib.ENDED_BY_TIMEOUT])),
        wait_status=draw(st.integers(0, 0xFFFF)),
        oom_kills=draw(st.integers(0, 9)),
        duration_ns=finished - asked,
        cpu_ns=draw(amounts),
        stalled_ns=draw(amounts),
        memory_stalled_ns=draw(amounts),
        asked_ns=asked,
        finished_ns=finished,
        outputs=(Output(0, 0, b""),) * 2,
        waits=Waits(
            *draw(st.tuples(*[amounts] * 4)), aether_stalled_ns=0, was_starved=draw(st.booleans())
        ),
    )
    timed_out = done.ending == lib.ENDED_BY_TIMEOUT
    return evidence.of_command(
        done, has_failed=timed_out or draw(st.booleans()), timed_out=timed_out
    )


def harmful(found, work, processes_until=math.inf, share=0.5):
    return decide(found, work, processes_until=processes_until, most_stalled_share=share)


@given(agents_commands(), process_times, shares)
def test_with_no_outage_nothing_that_an_agent_does_earns_a_retry(command, until, share):
    assert harmful(command.outages, command.work, until, share) == []


@given(st.lists(outages(), min_size=1), works(has_failed=True), st.data())
def test_an_outage_at_another_time_earns_no_retry_whatever_the_work_does(earlier, work, data):
    """These outages came while the sandbox had no process, and ended before the work began."""
    # The work is moved, since Hypothesis fails a test that rejects too many of its examples.
    delay = max(0, max(each.end for each in earlier) + 0.25 - work.start)
    work = dataclasses.replace(work, start=work.start + delay, end=work.end + delay)
    until = min(each.start for each in earlier) - 1
    other = dataclasses.replace(data.draw(works(has_failed=True)), start=work.start, end=work.end)
    assert harmful(earlier, work, until) == harmful(earlier, other, until) == []


@given(st.lists(outages([Effect.FAILED, Effect.EXHAUSTED])), works(has_failed=True), st.data())
def test_how_the_work_fails_has_no_bearing_on_what_did_not_make_it_wait(found, work, data):
    other = dataclasses.replace(data.draw(works(has_failed=True)), start=work.start, end=work.end)
    assert harmful(found, work) == harmful(found, other)


@given(st.lists(outages([Effect.SLOW])), works(), shares)
def test_waiting_earns_no_retry_unless_the_part_was_slow_for_most_of_the_time(found, work, share):
    """An agent can make itself wait as long as it likes, but not make the part slow."""
    for part in {each.part for each in harmful(found, work, share=share)}:
        quarters = {
            quarter
            for each in found
            if each.part == part
            for quarter in range(
                int(4 * max(each.start, work.start)), int(4 * min(each.end, work.end))
            )
        }
        assert work.has_failed and len(quarters) / 4 > share * (work.end - work.start)


@given(st.lists(outages()), works(), parts, moments, shares)
def test_waiting_for_a_part_that_was_sound_changes_nothing(found, work, part, seconds, share):
    others = [each for each in found if each.part != part]
    waited = dataclasses.replace(work, waits={**work.waits, part: Wait(seconds, work.start)})
    assert harmful(others, waited, share=share) == harmful(others, work, share=share)


@given(outages([Effect.FAILED]), works(), process_times)
def test_a_failure_during_the_work_always_counts(outage, work, until):
    assume(work.overlaps(outage))
    assert harmful([outage], work, until) == [outage]


@given(outages([Effect.FAILED, Effect.STALLED]), process_times)
def test_between_calls_an_outage_counts_exactly_if_it_found_a_process(outage, until):
    assert harmful([outage], None, until) == ([outage] if outage.start <= until else [])


@given(st.lists(outages()), st.lists(outages()), st.none() | works(), process_times, shares)
def test_further_outages_never_clear_one(found, more, work, until, share):
    assert {*harmful(found, work, until, share)} <= {*harmful(found + more, work, until, share)}


def test_a_stall_is_harmless_only_to_work_that_stood_still():
    stall = Outage("store", "it stalled", 10, 20, Effect.STALLED)

    def is_harmed(wait, **how):
        return bool(harmful([stall], Work(9, 25, waits={"store": wait} if wait else {}, **how)))

    assert not is_harmed(Wait(10))
    assert not is_harmed(Wait(10, moved_on_at=20.1), has_failed=True)
    assert is_harmed(Wait(3, moved_on_at=13))
    assert is_harmed(Wait(10), has_failed=True, timed_out=True)
    assert not is_harmed(Wait(LEAST_STALL_S / 2), has_failed=True, timed_out=True)
    assert is_harmed(None)
    assert harmful([stall], Work(12, 12.1, waits={"store": Wait(0)}))  # it ended amid the stall


def test_the_list_of_faults_is_bounded_and_reaches_the_last_outage():
    apart = [Outage("store", f"number {n}", 10 * n, 10 * n + 1) for n in range(2 * MAX_FAULTS)]
    faults = with_outages([], apart)
    assert [each.cause for each in faults] == [each.cause for each in apart[:MAX_FAULTS]]
    assert abs(faults[-1].last_at - to_epoch(apart[-1].end)) < 0.5


def test_an_outage_that_goes_on_is_one_fault():
    [first] = with_outages([], [Outage("store", "it stalled", 10, 20)])
    later = [Outage("store", "a read failed", 20, 30), Outage("disk", "it is full", 25, 26)]
    store, disk = with_outages([first], later)
    assert (store.cause, store.first_at, disk.part) == ("it stalled", first.first_at, "disk")
    assert abs(store.last_at - store.first_at - 20) < 0.5


def test_how_far_a_sandbox_has_been_checked_is_stored_exactly():
    """Were it a microsecond earlier after a restart, the last fault would be reported again."""
    for number in range(1000):
        record = FaultRecord(created_at=1, checked_until=1000 + number / 7)
        stored = json.loads(json.dumps(record.to_stored()))
        assert FaultRecord.from_stored(stored, created_at=1).checked_until == record.checked_until
