"""The protocol's state diagrams, and its tables of faulty designs and of scenarios."""

from collections import defaultdict
from collections.abc import Iterator

from docgen.markdown import table
from kvfence.protocol import transitions
from kvfence.protocol.designs import FAULTY
from kvfence.verify.guard import scenarios as guard
from kvfence.verify.scenarios import EXPOSED_IN, SCENARIOS, Scenario


def diagram(moves: transitions.Table) -> Iterator[str]:
    arrows = defaultdict(list)
    for (state, event), after in moves.items():
        arrows[state, after].append(event)
    yield from ("```mermaid", "stateDiagram-v2", f"    [*] --> {next(iter(moves))[0]}")
    for (state, after), events in arrows.items():
        yield f"    {state} --> {after}: {' or '.join(events)}"
    yield "```"


def designs() -> list[str]:
    rows = ((f"`{d.name}`", d.summary, d.remedy, f"`{EXPOSED_IN[d.name].name}`") for d in FAULTY)
    return table(("Design", "Fault", "Remedy", "Scenario"), rows)


def scenarios() -> list[str]:
    heads = ("Scenario", "Requests (calm)", "Decode pages", "Ranks", "Source pages", "Also")
    rows = (
        (f"`{s.name}`", _requests(s), s.pages, s.ranks, s.sources, _extras(s)) for s in SCENARIOS
    )
    return table(heads, rows)


def guard_scenarios() -> list[str]:
    heads = ("Scenario", "Requests (calm)", "Prefill ranks", "Decode ranks", "Chunks", "Left out")
    rows = (
        (
            f"`{s.name}`",
            f"{len(s.rooms)} ({len(s.calm)})",
            s.prefill_ranks,
            s.decode_ranks,
            s.chunks,
            _left_out(s),
        )
        for s in guard.SCENARIOS
    )
    return table(heads, rows)


def _left_out(scenario: guard.Scenario) -> str:
    present = {
        "`Open`": scenario.opens,
        "`Failed` and `Refused`": scenario.warns,
        "prefill giving up by itself": scenario.gives_up,
        "restarts": scenario.budget < scenario.pages,
    }
    return ", ".join(name for name, on in present.items() if not on) or "-"


def _requests(scenario: Scenario) -> str:
    return f"{len(scenario.requests)} ({sum(request.calm for request in scenario.requests)})"


def _extras(scenario: Scenario) -> str:
    extras = {
        "retries": scenario.retries,
        "the router": scenario.routed,
        "generated pages": scenario.grows,
        "shared prefixes": scenario.shares,
        "offload": scenario.offloads,
        "calm requests arrive first": scenario.calm_arrive_first,
    }
    return ", ".join(name for name, on in extras.items() if on) or "-"
