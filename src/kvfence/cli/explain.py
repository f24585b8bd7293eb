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

    from kvfence.catalog.explanations import explanations

    known = {key.lower(): entry for key, entry in explanations().items()}
    if name is None:
        show(_listing())
    elif entry := known.get(wanted := name.strip().lower().replace("_", "-")[:_LONGEST_ID]):
        show(Markdown(f"**{entry.id}** ({entry.kind}): {entry.title}.\n\n{entry.text}"))
    else:
        near = [key for key in known if wanted and wanted in key] or get_close_matches(
            wanted, known
        )
        hint = f"Did you mean {' or '.join(known[key].id for key in near[:3])}? " if near else ""
        raise InputError(
            f"no rule, probe or advisory is called {name[:_LONGEST_ID]!r}. "
            f"{hint}`kvfence explain` lists them."
        )


def _listing() -> str:
    from kvfence.catalog.explanations import explanations

    headings = {
        "rule": "Rules (check)",
        "probe": "Probes (audit)",
        "claim": "Claims (verify)",
        "advisory": "Advisories",
    }
    width = max(map(len, explanations()))
    return "\n".join(
        f"{heading}\n"
        + "".join(
            f"  {e.id:<{width}}  {e.title}\n" for e in explanations().values() if e.kind == kind
        )
        for kind, heading in headings.items()
    )
