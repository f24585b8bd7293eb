"""What the catalogue knows of a router."""

from kvfence.catalog import engines as catalog
from kvfence.check.facts import Node, Program
from kvfence.check.rules.helpers.settings import known_version, label, switch


def behaviour(node: Node) -> catalog.RouterBehaviour | None:
    """None for a router, or a release of one, that was never measured."""
    mini, release = switch(node, "mini_lb").value is True, known_version(node)
    for row in catalog.engines().router:
        if (
            row.program == node.program
            and row.mini_lb == mini
            and (mini or (not release.unknown and row.covers(release.value)))
        ):
            return row
    return None


def title(node: Node) -> str:
    if node.program in (Program.OTHER_ROUTER, None):
        return "this router"
    return f"{node.program} with --mini-lb" if switch(node, "mini_lb").value else label(node)
