"""A node's version, and the value of a flag or variable: as read, by default, or unknown."""

import math
import re
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from packaging.version import Version

from kvfence.catalog import engines
from kvfence.check.facts import Disputed, Node, Position, Presumed, Program, Unresolved
from kvfence.check.rules.rule import Inconclusive, Result

GET_ENV = "Add the node's manifest, or its environment: `kubectl exec POD -- env > POD.env`."
GET_LOG = "Add the node's log from its start: `kubectl logs POD > POD.log`."
_TITLES = {Program.SGLANG: "SGLang", Program.VLLM: "vLLM", Program.DYNAMO: "Dynamo"}
_WORDS = {
    **dict.fromkeys(("true", "1", "yes", "y"), True),
    **dict.fromkeys(("false", "0", "no", "n"), False),
}
# Both engines take 32k as 32,000; vLLM takes 32K, and SGLang 32Ki, as 32,768.
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?)([kKmMgG])(i?)")


@dataclass(frozen=True)
class Setting:
    """A value read from a node. If unknown it is None, and `why` and `remedy` say what to add."""

    value: Any = None
    at: Position | None = None  # None for a default
    why: str = ""
    remedy: str = ""

    @property
    def unknown(self) -> bool:
        return self.value is None

    def inconclusive(self, node: Node) -> Result:
        return Inconclusive(node, self.why, self.remedy, [self.at])


@dataclass(frozen=True)
class Flag:
    """An engine's flag (`max_foo`) or variable (`MAX_FOO`) that a rule declares in its own file.

    The default's type says how to read it: as a switch, a number or text. Those that other code
    reads too are in catalog/flags.toml, with their defaults in catalog/engines.toml.
    """

    program: Program
    name: str
    default: engines.Scalar | None = None  # with none, an unset flag is unknown
    since: str = ""  # the first release with that default, if not every one has it

    def read(self, node: Node) -> Setting:
        span = engines.Span(since=self.since)
        applies = node.program is self.program and span.may_cover(self.program, version(node))
        read = {bool: switch, int: number, float: real}.get(type(self.default), setting)
        return read(node, self.name, self.default if applies else None)

    def __str__(self) -> str:
        return as_typed(self.name)


def version(node: Node) -> Version | None:
    return engines.release(node.version.value) if node.version else None


def label(node: Node) -> str:
    """The program and its release, such as "SGLang 0.5.19"."""
    name = _TITLES.get(node.program, node.program.value) if node.program else "the engine"
    presumed = " (presumed from its image's tag)" if isinstance(node.version, Presumed) else ""
    return f"{name} {version(node) or 'of unknown version'}{presumed}"


def has(node: Node, feature: str) -> bool | None:
    """Whether its release has a `[feature]` of engines.toml, or None if that is unknown.

    A release newer than the catalogue keeps what came before it.
    """
    number = version(node)
    return None if number is None else engines.engines().feature[feature].covers(number)


def known_version(node: Node) -> Setting:
    """The version, if the catalogue can speak for it."""
    number, program = version(node), str(node.program)
    place = node.version or node.image
    at = place.at if place else None
    if number is None:
        route = "/version" if node.program is Program.VLLM else "/server_info"
        remedy = f"Give --engine-version, or add the reply to `curl http://NODE{route}`."
        return Setting(None, at, "The engine's version is unknown.", remedy)
    if engines.is_newer(program, number):
        newest = engines.engines().newest.get(program)
        why = f"{label(node)} is newer than the catalogue, which ends at {newest}."
        remedy = "Upgrade kvfence. If the number came from --engine-version, check it."
        return Setting(None, at, why, remedy)
    return Setting(number, at)


def as_typed(name: str) -> str:
    return name if name.isupper() else f"--{name.replace('_', '-')}"


def setting(node: Node, name: str, default: engines.Scalar | None = None) -> Setting:
    """The value of a flag, or of a variable if `name` is in capitals."""
    fact = node.env.get(name) if name.isupper() else node.flags.get(name)
    if fact and isinstance(fact.value, Disputed):
        why = f"The node's environment and what launches it disagree on {name}."
        remedy = "Restart a node whose manifest is newer, and give the engine's /proc/PID/environ."
        return Setting(None, fact.at, why, remedy)
    if fact and isinstance(fact.value, Unresolved):
        why = f"The input does not spell out the value of {as_typed(name)}."
        return Setting(None, fact.at, why, _where(node, name))
    if fact and fact.value is not None:
        return Setting(fact.value, fact.at)
    if fact or (node.all_env if name.isupper() else node.all_flags):
        return _default(node, name, default)
    why = f"The input does not show whether {as_typed(name)} is set."
    return Setting(None, None, why, _where(node, name))


def switch(node: Node, name: str, default: engines.Scalar | None = None) -> Setting:
    """A boolean, parsed as the node's engine would."""
    found = setting(node, name, default)
    if found.unknown or isinstance(found.value, bool):
        return found
    text = str(found.value).lower()
    if name.isupper() and node.program is Program.VLLM:
        whole = re.fullmatch(r"\s*[+-]?(\d+)\s*", text)
        return replace(found, value=bool(whole[1].strip("0"))) if whole else _bad(found, name)
    if text in _WORDS:
        return replace(found, value=_WORDS[text])
    if name.isupper() and has(node, "on-off-booleans") is False:
        # It warns, and takes the default.
        return replace(_default(node, name, default), at=found.at)
    if name.isupper() and text in ("on", "off"):
        return replace(found, value=text == "on") if version(node) else known_version(node)
    return _bad(found, name)


def number(node: Node, name: str, default: engines.Scalar | None = None) -> Setting:
    """An integer. As in the engines, 64.0 and 1e3 are none."""
    found = setting(node, name, default)
    if found.unknown:
        return found
    text = str(found.value)
    if not name.isupper() and (size := _SIZE.fullmatch(text)):
        binary = size[3] or (node.program is Program.VLLM and size[2].isupper())
        unit = (1024 if binary else 1000) ** ("kmg".index(size[2].lower()) + 1)
        return replace(found, value=int(Decimal(size[1]) * unit))
    try:
        return replace(found, value=int(text))
    except ValueError:
        return _bad(found, name)


def real(node: Node, name: str, default: engines.Scalar | None = None) -> Setting:
    """A finite number that may have a fraction, such as a time in seconds."""
    found = setting(node, name, default)
    if found.unknown:
        return found
    try:
        value = float(str(found.value))
    except ValueError:
        return _bad(found, name)
    return replace(found, value=value) if math.isfinite(value) else _bad(found, name)


def _default(node: Node, name: str, own: engines.Scalar | None) -> Setting:
    value = engines.default(str(node.program), name, version(node)) if own is None else own
    if value is not None:
        return Setting(value)
    known = known_version(node)
    if known.unknown:
        return known  # in the same words for every rule, so that a report gives the cause once
    why = f"{as_typed(name)} is not set, and the catalogue has no default for {label(node)}."
    return Setting(None, None, why, f"Set {as_typed(name)} explicitly.")


def _bad(found: Setting, name: str) -> Setting:
    why = f"{as_typed(name)} has a value that the engine does not accept."
    return Setting(None, found.at, why, f"Correct {as_typed(name)}.")


def _where(node: Node, name: str) -> str:
    if name.isupper():
        return GET_ENV
    if node.program is Program.SGLANG:
        return "Add the node's log, or the reply to `curl http://NODE/server_info`."
    return GET_LOG
