"""How each program spells its launch flags."""

from dataclasses import dataclass
from enum import StrEnum

from kvfence.catalog import read_data


class FlagKind(StrEnum):
    SWITCH = "switches"
    VALUE = "values"
    SIZE = "sizes"
    LIST = "lists"
    REPEATED = "repeated"
    JSON = "json"


@dataclass(frozen=True)
class FlagTable:
    kinds: dict[str, FlagKind]
    aliases: dict[str, str]
    units: dict[str, int]
    model: str | None  # the flag that names the weights

    def canonical(self, spelling: str) -> str:
        """Return the long snake-case name of `--a-b`, an alias or an unambiguous prefix."""
        if not spelling.startswith("--"):
            return self.aliases.get(spelling, spelling)
        name = spelling[2:].replace("-", "_")
        names = {known: known for known in self.kinds} | self.aliases
        if name in names:
            return names[name]
        matches = {full for known, full in names.items() if known.startswith(name)}
        return matches.pop() if len(matches) == 1 else name


def flag_table(family: str) -> FlagTable:
    """Return the table for `sglang`, `vllm`, `router` or `gateway`."""
    table = read_data("flags.toml")[family]
    kinds = {name: kind for kind in FlagKind for name in table.get(kind, ())}
    return FlagTable(kinds, table.get("aliases", {}), table.get("units", {}), table.get("model"))
