"""`kvfence explain`: what a rule, probe or advisory means."""

from typing import Annotated

from typer import Argument

from kvfence.cli.output import AdvisoriesOption, show
from kvfence.errors import InputError

_LONGEST_ID = 80
_HEADINGS = {
    "rule": "Rules (check)",
    "probe": "Probes (audit)",
    "claim": "Claims (verify)",
}


def explain(
    name: Annotated[
        str | None, Argument(metavar="[ID]", help="A rule, probe or advisory. None lists them all.")
    ] = None,
    advisories: AdvisoriesOption = None,
) -> None:
    """Say what a rule, probe or advisory means, and what to do about it."""
    from difflib import get_close_matches

    from rich.markdown import Markdown

    from kvfence.check.catalogue import read_catalogue
    from kvfence.report.explanations import by_kind, explained
    from kvfence.report.markup import escape

    catalogue = read_catalogue(advisories)
    kinds = {**by_kind(), "advisory": {a.id: explained(a) for a in catalogue.advisories}}
    headings = {**_HEADINGS, "advisory": f"Advisories (as of {catalogue.date})"}
    known = {id.lower(): (id, kind) for kind in reversed(kinds) for id in kinds[kind]}
    if name is None:
        width, lines = max(map(len, known)), []
        for kind, entries in kinds.items():
            lines += [
                headings[kind],
                *(f"  {i:<{width}}  {entries[i].title}" for i in entries),
                "",
            ]
        show("\n".join(lines))
    elif (wanted := name.strip().lower().replace("_", "-")[:_LONGEST_ID]) in known:
        id, kind = known[wanted]
        entry = kinds[kind][id]
        title = escape(entry.title) if kind == "advisory" else entry.title
        show(Markdown(f"**{id}** ({kind}): {title}.\n\n{entry.markdown}"))
    else:
        near = [key for key in known if wanted and wanted in key] or get_close_matches(
            wanted, known
        )
        hint = f"Did you mean {' or '.join(known[key][0] for key in near[:3])}? " if near else ""
        raise InputError(
            f"no rule, probe or advisory is called {name[:_LONGEST_ID]!r}. "
            f"{hint}`kvfence explain` lists them."
        )
