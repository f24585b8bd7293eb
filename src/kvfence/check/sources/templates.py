"""Unrendered Helm and Jinja templates, masked so that the YAML around them can be read."""

import re

from kvfence.check.facts import Position, UnreadInput
from kvfence.check.sources.yaml_tree import Tree, load
from kvfence.errors import InputError

# Stands for text that is not known. To YAML it is a plain word, and to a shell an unset variable.
UNKNOWN = "$____"

_ACTION = re.compile(r"(?<!\$)\{\{(?:(?!\{\{).){1,2000}?\}\}|\{%(?:(?!\{%).){1,2000}?%\}", re.S)
_CONTROL = re.compile(r"\{%|\{\{-?\s*(?:if|else|end|range|with|define|/\*|\$\w+\s*:?=)(?!\w)")
_COMMENT = re.compile(r"(?:^|(?<=\s))#.*", re.M)
_MAY_RUN = re.compile(r"ontainers?:|^services:|sglang|vllm|modelSpec|\.Values", re.I | re.M)


def unrendered(at: Position) -> UnreadInput:
    remedy = "Render it first (run helm template, or envsubst), and check the result."
    return UnreadInput(at, "this is an unrendered template", remedy)


def mask(text: str) -> str:
    """The same length and lines, with a value's action made unknown and any other blanked."""

    def masked(action: re.Match[str]) -> str:
        blank = re.sub(r"[^\r\n]", " ", action[0])
        before = text[max(action.start() - 200, 0) : action.start()].rpartition("\n")[2]
        if _CONTROL.match(action[0]) or not _ACTION.sub("", before).strip() or "\n" in blank:
            return blank
        return UNKNOWN.ljust(len(blank), "_")

    return _ACTION.sub(masked, text)


def mask_value(text: str) -> str:
    """Within a value even an action on a line of its own may yield words."""
    return _ACTION.sub(lambda action: "" if _CONTROL.match(action[0]) else UNKNOWN, text)


def is_templated(word: str) -> bool:
    """A chat template, which is Jinja for the engine to render, does not count."""
    return bool(_ACTION.search(word)) and not re.search(r"\bmessages?\b", word)


def load_template(name: str, text: str) -> tuple[list[Tree], UnreadInput | None, bool]:
    """A file's documents, what of it is unread, and whether it is a template.

    An action within quotes or a block is left for whoever reads that value to judge.
    """
    first = None
    if "{{" in text or "{%" in text:
        first = _ACTION.search(_COMMENT.sub("", text))
    try:
        documents = load(name, text)
        # A bare `{{ x }}` is valid YAML: a mapping whose key is a mapping.
        if not first or not any(t.key and t.key.fields for d in documents for t in d.walk()):
            return documents, None, False
    except InputError as error:
        if not first:
            line, _, cause = str(error).removeprefix(f"{name}:").partition(" ")
            at = Position(name, int(line.rstrip(":") or 1))
            return [], UnreadInput(at, cause, "Mend the file, or leave it out."), False
    at = Position(name, first.string.count("\n", 0, first.start()) + 1)
    unread = unrendered(at) if _MAY_RUN.search(text) else None
    try:
        return load(name, mask(text), shown=text), unread, True
    except InputError:
        return [], unread, True
