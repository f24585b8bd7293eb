"""`kvfence explain`: what a rule, probe or advisory means."""

from typing import Annotated

from typer import Argument

from kvfence.cli.output import show
from kvfence.errors import InputError

_LONGEST_ID = 80
_HEADINGS = {
    "rule": "Rules (check)",
    "probe": "Probes (audit)",
    "claim": "Claims (verify)",
    "advisory": "Advisories",
}


def explain(
    name: Annotated[
        str | None, Argument(metavar="[ID]", help="A rule, probe or advisory. None lists them all.")
    ] = None,
) -> None:
    """Say what a rule, probe or advisory means, and what to do about it."""
    from difflib import get_close_matches

    from rich.markdown import Markdown

    from kvfence.report.explanations import by_kind

    kinds = by_kind()
    known = {id.lower(): (id, kind) for kind, entries in kinds.items() for id in entries}
    if name is None:
        width, lines = max(map(len, known)), []
        for kind, entries in kinds.items():
            lines += [
                _HEADINGS[kind],
                *(f"  {i:<{width}}  {entries[i].title}" for i in entries),
                "",
            ]
        show("\n".join(lines))
    elif (wanted := name.strip().lower().replace("_", "-")[:_LONGEST_ID]) in known:
        id, kind = known[wanted]
        show(Markdown(f"**{id}** ({kind}): {kinds[kind][id].title}.\n\n{kinds[kind][id].markdown}"))
    else:
        near = [key for key in known if wanted and wanted in key] or get_close_matches(
            wanted, known
        )
        hint = f"Did you mean {' or '.join(known[key][0] for key in near[:3])}? " if near else ""
        raise InputError(
            f"no rule, probe or advisory is called {name[:_LONGEST_ID]!r}. "
            f"{hint}`kvfence explain` lists them."
        )
