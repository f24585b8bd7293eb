"""What the catalogue knows of a router."""

from packaging.version import Version

from kvfence.catalog import engines as catalog
from kvfence.check.facts import Node, Program
from kvfence.check.rules.helpers.settings import known_version, label, switch, version


def behaviour(node: Node) -> catalog.RouterBehaviour | None:
    """None for a router, or a release of one, that was never measured."""
    mini, release = switch(node, "mini_lb").value is True, known_version(node)
    for row in catalog.engines().router:
        if (
            row.program == node.program
            and row.mini_lb == mini
            and (
                mini or (row.covers(release.value) if release.value else _holds_for_all(row, node))
            )
        ):
            return row
    return None


def _holds_for_all(row: catalog.RouterBehaviour, node: Node) -> bool:
    """Whether every catalogued release behaves so, and this one is not known to be later."""
    newest = Version(catalog.engines().newest[row.program])
    return version(node) is None and not row.since and row.covers(newest)


def title(node: Node) -> str:
    if node.program in (Program.OTHER_ROUTER, None):
        return "this router"
    return f"{node.program} with --mini-lb" if switch(node, "mini_lb").value else label(node)
