"""The rules of `kvfence check`. Each file here but rule.py holds one, in `RULE`."""

from collections.abc import Iterable
from importlib import import_module

from kvfence.catalog.discover import discover
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.settings import Flag
from kvfence.check.rules.rule import WHOLE, Rule
from kvfence.findings import Finding, Verdict

RULES = dict(sorted(discover(__name__, Rule).items(), key=lambda pair: pair[1].explanation.order))
# The flags that rules declare in their own files, for the command-line parser.
FLAGS = [
    value
    for rule in RULES.values()
    if rule.check
    for value in vars(import_module(rule.check.__module__)).values()
    if isinstance(value, Flag)
]


def judge(inventory: Inventory, only: Iterable[str] = ()) -> list[Finding]:
    """The findings of every rule, or of those named in `only`."""
    if not (inventory.nodes or inventory.unread or inventory.litellm or inventory.written_keys):
        summary, remedy = "The inputs describe no node.", "Give an engine's manifest, log or URL."
        return [RULES["unread-input"].finding(Verdict.INCONCLUSIVE, WHOLE, summary, remedy)]
    return [finding for id in tuple(only) or RULES for finding in RULES[id].run(inventory)]
