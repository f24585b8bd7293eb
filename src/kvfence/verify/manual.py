"""Redraws the generated parts of a page: `python -m kvfence.verify.manual PAGE`."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from kvfence.protocol import transitions
from kvfence.protocol.designs import FAULTY
from kvfence.verify.scenarios import EXPOSED_IN, SCENARIOS, Scenario

_PART = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def refresh(page: str) -> str:
    parts = {
        "transfer": _diagram(transitions.TRANSFER),
        "worker": _diagram(transitions.WORKER),
        "rank": _diagram(transitions.RANK),
        "pair": _diagram(transitions.PAIR),
        "designs": _designs(),
        "scenarios": _scenarios(),
    }
    texts = {name: "".join(f"{line}\n" for line in lines) for name, lines in parts.items()}
    return _PART.sub(lambda match: f"{match[1]}{texts[match[2]]}\n{match[3]}", page)


def _diagram(table: transitions.Table) -> Iterator[str]:
    arrows = defaultdict(list)
    for (state, event), after in table.items():
        arrows[state, after].append(event)
    yield from ("```mermaid", "stateDiagram-v2", f"    [*] --> {next(iter(table))[0]}")
    for (state, after), events in arrows.items():
        yield f"    {state} --> {after}: {' or '.join(events)}"
    yield "```"


def _designs() -> Iterator[str]:
    yield from ("| Design | Fault | Remedy | Scenario |", "|---|---|---|---|")
    for each in FAULTY:
        yield f"| `{each.name}` | {each.summary} | {each.remedy} | `{EXPOSED_IN[each.name].name}` |"


def _scenarios() -> Iterator[str]:
    yield "| Scenario | Requests (calm) | Decode pages | Ranks | Source pages | Also |"
    yield "|---|---|---|---|---|---|"
    for each in SCENARIOS:
        requests = f"{len(each.requests)} ({sum(request.calm for request in each.requests)})"
        sizes = f"{each.pages} | {each.ranks} | {each.sources}"
        yield f"| `{each.name}` | {requests} | {sizes} | {_extras(each)} |"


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


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refresh(path.read_text(encoding="utf-8")), encoding="utf-8")
