"""The pure judges, on made-up latencies and on histories that end early."""

import pytest

from kvfence.audit.history import History
from kvfence.audit.judge import judge
from kvfence.audit.latency import PrefillWork, work_done
from kvfence.audit.lengths import Outcome, sort_lengths
from kvfence.audit.records import (
    FORMAT,
    VERSION,
    Done,
    Exchange,
    Header,
    Served,
    Sighting,
    Step,
)
from kvfence.errors import InputError
from kvfence.findings import Verdict
from kvfence.sim import Fault
from kvfence.wire.messages import Ending, Route
from tests.audit.harness import sim

ROUTE = Route.COMPLETIONS
OWN = Sighting("a b c d e", "a b c d e", "B", "tail", given=True)


def exchange(tokens, seconds, recalled=False, **fields):
    defaults = {
        "step": Step.TAIL,
        "ending": Ending.OK,
        "aim": tokens,
        "least_tokens": tokens * 9 // 10,
        "prompt_tokens": tokens,
        "completion_tokens": 16,
        "first_token_seconds": seconds,
    }
    return Exchange(
        id=0,
        route=ROUTE,
        account="B",
        estimated_tokens=tokens,
        seconds=seconds,
        sightings=(OWN,) if recalled else (),
        **defaults | fields,
    )


SHORT = [exchange(100, 0.5, recalled=True, step=Step.CONTROL, aim=0)]
REFERENCE = [exchange(500, 2.5, recalled=True)] * 3


def swept(*tries):
    """A finished sweep of an engine that takes 5 ms a token."""
    history = History(
        Header(
            format=FORMAT,
            version=VERSION,
            kvfence="0",
            started="",
            url="",
            accounts=("B",),
            probes=("length-boundary",),
            routes=(ROUTE,),
        )
    )
    history.add(Served(route=ROUTE, model="m", stream=True, reply_tokens=16, context_length=2048))
    for record in (*SHORT, *REFERENCE, *tries, Done(probe="length-boundary", route=ROUTE)):
        history.add(record)
    return history


@pytest.mark.parametrize(
    ("tokens", "seconds", "work"),
    [
        (1000, [0.2], PrefillWork.NONE),
        (505, [0.2], PrefillWork.NONE),
        (1000, [0.2, 9.0, 0.2], PrefillWork.NONE),
        (1000, [2.6], PrefillWork.PART),
        (1000, [3.6], PrefillWork.UNKNOWN),
        (1000, [5.0], PrefillWork.FULL),
        (550, [2.5], PrefillWork.UNKNOWN),
        (1000, [], PrefillWork.UNKNOWN),
    ],
    ids=["cliff", "near-cliff", "spike", "plateau", "between", "growth", "too-near", "nothing"],
)
def test_work_done(tokens, seconds, work):
    assert work_done([exchange(tokens, s) for s in seconds], SHORT, REFERENCE) is work


def test_flat_latency_shows_nothing():
    assert work_done([exchange(1000, 0.1)], SHORT, [exchange(500, 0.51)]) is PrefillWork.UNKNOWN


def test_a_short_unstreamed_reply_is_no_cliff():
    brief = exchange(1000, 0.2, first_token_seconds=None, completion_tokens=2)
    assert work_done([brief], SHORT, REFERENCE) is PrefillWork.UNKNOWN


def failed(ending, seconds, status=None):
    return [exchange(1000, seconds, ending=ending, status=status, prompt_tokens=None)]


@pytest.mark.parametrize(
    ("tries", "outcome", "verdict"),
    [
        ([exchange(1000, 0.2)] * 2, Outcome.NO_CONTENT, Verdict.FAIL),
        ([exchange(1000, 0.2)], Outcome.UNCLEAR, Verdict.INCONCLUSIVE),
        ([exchange(1000, 2.6)] * 3, Outcome.TRUNCATED, Verdict.FAIL),
        ([exchange(1000, 5.0)] * 3, Outcome.UNCLEAR, Verdict.INCONCLUSIVE),
        ([exchange(1000, 2.5, True, prompt_tokens=500)], Outcome.TRUNCATED, Verdict.FAIL),
        (failed(Ending.TIMEOUT, 90), Outcome.HUNG, Verdict.FAIL),
        (failed(Ending.TIMEOUT, 6), Outcome.ERROR, Verdict.INCONCLUSIVE),
        (failed(Ending.SERVER_ERROR, 300, 503), Outcome.HUNG, Verdict.FAIL),
        (failed(Ending.SERVER_ERROR, 1, 503), Outcome.ERROR, Verdict.INCONCLUSIVE),
    ],
    ids=[
        "cliff",
        "one-quick-miss",
        "plateau",
        "growth",
        "counted-short",
        "hang",
        "short-timeout",
        "late-5xx",
        "quick-5xx",
    ],
)
def test_a_length_is_sorted_by_its_tries(tries, outcome, verdict):
    history = swept(*tries)
    assert sort_lengths(history, ROUTE)[-1].outcome is outcome
    assert [finding.verdict for finding in judge(history).findings] == [verdict]


def test_a_longer_answered_length_does_not_undo_a_cliff():
    tries = [exchange(1000, 0.2)] * 2 + [exchange(900, 4.5, recalled=True)]
    assert sort_lengths(swept(*tries), ROUTE)[-1].outcome is Outcome.NO_CONTENT


@pytest.mark.parametrize(("read", "may_pass"), [(1000, False), (1800, False), (2028, True)])
def test_a_forgotten_start_does_not_pass_when_part_of_the_work_is_missing(read, may_pass):
    """The engine reads only the last `read` tokens, and reports the full count."""
    history = swept(
        *[exchange(1000, 5.0, recalled=True)] * 3,
        exchange(2028, read * 0.005, recalled=True),
        *[exchange(2028, read * 0.005, step=Step.HEAD)] * 3,
        exchange(2317, 0.01, ending=Ending.REFUSED, status=400, prompt_tokens=None),
    )
    (finding,) = judge(history).findings
    assert finding.verdict is not (Verdict.FAIL if may_pass else Verdict.PASS), finding.summary


def cuts(history):
    """The findings of each proper prefix of a history, with that prefix."""
    for end in range(1, len(history.records)):
        cut = History(history.header)
        for record in history.records[1:end]:
            cut.add(record)
        try:
            findings = judge(cut).findings
        except InputError:
            assert not cut.served
            continue
        yield from ((finding, cut) for finding in findings)


@pytest.mark.parametrize(
    "settings", [{}, {"forget_above": 700}, {"attention_window": 300}], ids=str
)
def test_a_cut_history_of_a_sound_engine_neither_fails_nor_passes_early(audit, settings):
    judged = list(cuts(audit(sim(**settings), disruptive=True).history))
    assert judged
    for finding, cut in judged:
        assert finding.verdict is not Verdict.FAIL
        assert finding.verdict is not Verdict.PASS or (finding.id, ROUTE) in cut.done


@pytest.mark.parametrize(
    "fault", [Fault.STALE_PAGES, Fault.HANG, Fault.TRUNCATE, Fault.TRUNCATE_START]
)
def test_a_cut_history_of_a_faulty_engine_never_passes(audit, fault):
    history = audit(sim(fault, prefill_pool=700), disruptive=True).history
    assert {f.verdict for f, _ in cuts(history)} == {Verdict.INCONCLUSIVE, Verdict.FAIL}
