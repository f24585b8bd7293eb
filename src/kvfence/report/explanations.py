"""Every rule, probe, claim and advisory in one index, for `explain`, reports and documents."""

from collections.abc import Mapping
from functools import cache

import msgspec

from kvfence.audit.probes import PROBES
from kvfence.catalog import read_data
from kvfence.catalog.advisories import Advisory, advisories
from kvfence.catalog.explanations import Explanation
from kvfence.check.rules import RULES


@cache
def by_kind() -> Mapping[str, Mapping[str, Explanation]]:
    """The explanations by id, under "rule", "probe", "claim" and "advisory"."""
    kinds = {
        "rule": {id: rule.explanation for id, rule in RULES.items()},
        "probe": {id: probe.explanation for id, probe in PROBES.items()},
        "claim": msgspec.convert(read_data("claims.toml"), dict[str, Explanation]),
        "advisory": {advisory.id: _explained(advisory) for advisory in advisories()},
    }
    return {
        kind: dict(sorted(entries.items(), key=lambda entry: entry[1].order))
        for kind, entries in kinds.items()
    }


@cache
def explanations() -> Mapping[str, Explanation]:
    """All of them by id, with the probes first."""
    kinds = by_kind()
    return {**kinds["probe"], **kinds["rule"], **kinds["claim"], **kinds["advisory"]}


def checks_for(field: str, id: str) -> list[str]:
    """The probes, rules and claims that name an id among their `controls`, `threats` and so on."""
    return [check for check, entry in explanations().items() if id in getattr(entry, field)]


def _explained(advisory: Advisory) -> Explanation:
    text = f"{advisory.text}\n\n**Affects** {advisory.releases}.\n\n**Source.** {advisory.source}."
    return Explanation(title=advisory.title, text=text)
