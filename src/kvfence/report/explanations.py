"""Every rule, probe, claim and advisory in one index, for `explain`, reports and documents."""

from collections.abc import Mapping
from functools import cache

import msgspec

from kvfence.audit.probes import PROBES
from kvfence.catalog import read_data
from kvfence.catalog.advisories import Advisory, advisories
from kvfence.catalog.explanations import Explanation
from kvfence.check.rules import RULES
from kvfence.report.markup import escape
from kvfence.text import printable


@cache
def by_kind() -> Mapping[str, Mapping[str, Explanation]]:
    """The explanations by id, under "rule", "probe", "claim" and "advisory"."""
    kinds = {
        "rule": {id: rule.explanation for id, rule in RULES.items()},
        "probe": {id: probe.explanation for id, probe in PROBES.items()},
        "claim": msgspec.convert(read_data("claims.toml"), dict[str, Explanation]),
        "advisory": {advisory.id: explained(advisory) for advisory in advisories()},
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


def explained(advisory: Advisory) -> Explanation:
    """An advisory's explanation. Its words may be a user's, so they are never markup."""
    parts = (advisory.text, advisory.releases, advisory.source)
    fault, releases, source = (escape(" ".join(part.split())) for part in parts)
    text = f"{fault}\n\n**Affects** {releases}.\n\n**Source.** {source}."
    return Explanation(title=printable(advisory.title), text=text)
