"""The line on which an engine logs its arguments."""

import re
from dataclasses import dataclass, replace

from kvfence.check.facts import Fact, Node, Position, Program, Role, Unresolved, as_text, role_of
from kvfence.check.sources.log import reprs
from kvfence.check.sources.log.wrappers import ELISION

_REDACTED = ("<redacted>", "***")
# Also matches inside a JSON string, and a value that the line's end cut short.
_SECRET = re.compile(
    r"""(?:api_key|password|secret|(?:secret|access|watermark)_key|watermark_key_b"""
    r"""|(?:hf|auth|access|api)_token)s?['"]?(?:: ?|=)"""
    r"""(\[[^\]]*+\]?|'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)"""
)
_URL_PASSWORD = re.compile(r"://[^/\s:@'\"]*+:([^/\s@'\"]++)@")
# What it takes to judge a run that is long over.
_ESSENTIAL = frozenset(
    {"model", "model_path", "disaggregation_mode", "disaggregation_transfer_backend"}
    | {"allow_auto_truncate", "kv_transfer_config"}
)


@dataclass(frozen=True)
class Arguments:
    """An engine's logged arguments. Offsets count from the start of `text`, the bare message."""

    text: str
    fields: dict[str, reprs.ReprField]
    complete: bool

    @classmethod
    def parse(cls, text: str, start: int) -> "Arguments":
        fields, complete = reprs.fields(text.partition(ELISION)[0], start)
        return cls(text, {field.name: field for field in fields}, complete)

    def get(self, name: str) -> object:
        return self.fields[name].value if name in self.fields else None

    def secrets(self) -> set[str]:
        found = set(_URL_PASSWORD.findall(self.text))
        for value in _SECRET.findall(self.text):
            if value[0] == "[" and not value.endswith("]"):
                value += "'"
            found.update(list(reprs.strings(value)) or reprs.strings(value + value[0]))
        return found - {"", *_REDACTED}

    def fill(self, node: Node, at: Position, *, brief: bool) -> None:
        """Give `node` its flags. A brief node has only a few, and does not keep the long line."""
        for name in _ESSENTIAL & self.fields.keys() if brief else self.fields:
            _, value, start, end = self.fields[name]
            if value in _REDACTED or value == ["***"]:
                value = Unresolved("the engine redacts it in its log")
            if brief:
                place = Position(at.file, at.line, self.text[start:end], 0, end - start)
            else:
                place = Position(at.file, at.line, at.text, at.start + start, at.start + end)
            node.flags[name] = Fact(value, place)
        node.all_flags = self.complete and not brief
        if brief:
            node.at = at = replace(at, text=at.text[: at.end])
        node.model = _text(node, "model_path", "model", "model_tag") or node.model
        node.device = _text(node, "device") or node.device
        node.role = self._role(node, at) or node.role

    def _role(self, node: Node, at: Position) -> Fact[Role] | None:
        sglang = node.program is Program.SGLANG
        flag = node.flags.get("disaggregation_mode" if sglang else "kv_transfer_config")
        if flag is None or flag.value is None:
            return Fact(Role.SINGLE, at) if self.complete else None
        return role_of(flag)


def _text(node: Node, *names: str) -> Fact[str] | None:
    return next(filter(None, (as_text(node.flags.get(name)) for name in names)), None)
