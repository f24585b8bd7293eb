"""`kvfence explain`: what a rule, probe or advisory means."""

from typing import Annotated

from typer import Argument

from kvfence.cli.output import show
from kvfence.errors import InputError

_LONGEST_ID = 80


def explain(
    name: Annotated[
        str | None, Argument(metavar="[ID]", help="A rule, probe or advisory. None lists them all.")
    ] = None,
) -> None:
    """Say what a rule, probe or advisory means, and what to do about it."""
    from difflib import get_close_matches

    from rich.markdown import Markdown

    from kvfence.report.explanations import by_kind

    known = {id.lower(): (id, kind) for kind, entries in by_kind().items() for id in entries}
    if name is None:
        show(_listing())
    elif (wanted := name.strip().lower().replace("_", "-")[:_LONGEST_ID]) in known:
        id, kind = known[wanted]
        entry = by_kind()[kind][id]
        show(Markdown(f"**{id}** ({kind}): {entry.title}.\n\n{entry.markdown}"))
    else:
        near = [key for key in known if wanted and wanted in key] or get_close_matches(
            wanted, known
        )
        hint = f"Did you mean {' or '.join(known[key][0] for key in near[:3])}? " if near else ""
        raise InputError(
            f"no rule, probe or advisory is called {name[:_LONGEST_ID]!r}. "
            f"{hint}`kvfence explain` lists them."
        )


def _listing() -> str:
    from kvfence.report.explanations import by_kind

    headings = {
        "rule": "Rules (check)",
        "probe": "Probes (audit)",
        "claim": "Claims (verify)",
        "advisory": "Advisories",
    }
    width = max(len(id) for entries in by_kind().values() for id in entries)
    return "\n".join(
        f"{heading}\n"
        + "".join(f"  {id:<{width}}  {e.title}\n" for id, e in by_kind()[kind].items())
        for kind, heading in headings.items()
    )
