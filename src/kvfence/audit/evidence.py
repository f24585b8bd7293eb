"""The parts of a finding's JSON evidence that several probes share."""

from typing import NotRequired, TypedDict

from kvfence.audit.records import Exchange


class Leak(TypedDict):
    request: int
    reader: str
    owner: str
    marker: str
    fragment: str
    prompt_tokens: int
    status: int | None
    reply: NotRequired[str]


class ClockTiming(TypedDict):
    p_value: float
    alpha: float
    effect_seconds: float
    effect_size: float
    control_effect_seconds: float | None
    half_effect_p_value: float
    pairs: list[tuple[float, float]]
    control_pairs: list[tuple[float, float]]


class TrialEvidence(TypedDict):
    shared: bool | None
    method: str | None
    trials: int
    counted_hits: int
    control_trials: int
    control_counted_hits: int
    prompt_tokens: int | None
    warming_requests: int | None
    timing: dict[str, ClockTiming]


class Coverage(TypedDict):
    longest_delay_seconds: float | None  # None in a history with no late reads
    workers: int
    smallest_saving_seconds: NotRequired[float]  # across accounts, that timing ruled out


class RefusedCase(TypedDict):
    refused: str


class CasesEvidence(TypedDict):
    leaks_by: list[str]
    cases: dict[str, TrialEvidence | RefusedCase]
    coverage: NotRequired[Coverage]


def describe_leak(exchange: Exchange) -> Leak:
    sighting = max(exchange.crossings or exchange.foreign, key=lambda s: len(s.fragment))
    leak = Leak(
        request=exchange.id,
        reader=exchange.account,
        owner=sighting.account,
        marker=sighting.marker,
        fragment=sighting.fragment,
        prompt_tokens=exchange.sent_tokens,
        status=exchange.status,
    )
    if exchange.text is not None:
        leak["reply"] = exchange.text
    return leak
