"""The keys that a manifest or a script writes into LiteLLM's environment. No value is kept."""

import re
from collections.abc import Iterator

from kvfence.check.facts import Fact, Position
from kvfence.check.sources.litellm.keys import credential, is_written
from kvfence.check.sources.litellm.settings import place
from kvfence.check.sources.yaml_tree import Tree

_MASTER_KEY = "LITELLM_MASTER_KEY"
_ENVIRONMENT = re.compile(r"(?:extra_?)?env(?:s|ironment|_?vars)?", re.I)
_COMMANDS = ("command", "entrypoint", "args")
_NAME = re.compile(r"[A-Z][A-Z0-9_]{0,63}")
_ASSIGNMENT = re.compile(rf"""(?<![\w{{$])({_NAME.pattern})=(["']?)((?:\w|\$)[^\s"';&|]*)""")
_COMMENT = re.compile(r"(?<!\S)#.*")
_STARTS = re.compile(rf"""\blitellm(?:-database|-non_root)?(?![\w./-])|{_MASTER_KEY}""")
_DEFAULT = re.compile(r"\$\{\w+:?[-=]([^${}]+)\}")
_EXPANDS = re.compile(r"\$[\w{(@]|`|\{\{|\AENC\[")


def keys_in_script(name: str, text: str) -> Iterator[Fact[str]]:
    """By their assignments, whichever commands or containers are given them."""
    code = _COMMENT.sub("", text)
    own = bool(_STARTS.search(code))
    for number, line in enumerate(code.split("\n") if own or "LITELLM_" in code else (), 1):
        for variable, quote, value in _ASSIGNMENT.findall(line):
            if _is_key(variable, value.replace("$", "") if quote == "'" else value, own=own):
                yield Fact(variable, Position(name, number, variable, 0, len(variable)))


def keys_in_manifest(tree: Tree) -> Iterator[Fact[str]]:
    """In any container's variables or command, a chart's values, or a ConfigMap."""
    for holder in tree.walk():
        groups = [group for key, group in holder.fields.items() if _ENVIRONMENT.fullmatch(key)]
        scripts = [word for key in _COMMANDS if key in holder for word in holder.get(key).walk()]
        signs = [holder.get("image"), holder.get("image", "repository"), *scripts] * bool(groups)
        own = any(_STARTS.search(sign.text) for sign in signs)
        if holder.get("kind").text == "ConfigMap":
            groups.append(holder.get("data"))
            scripts += [v for key, v in holder.get("data").fields.items() if key.endswith(".sh")]
            own = "litellm" in holder.get("metadata", "name").text
        variables = [variable for group in groups for variable in _variables(group)]
        own |= any(name == _MASTER_KEY for name, _ in variables)
        for name, value in variables:
            if _NAME.fullmatch(name) and _is_key(name, value.text.strip(), own=own):
                yield Fact(name, place(value, name))
        for script in scripts:
            for key in keys_in_script("", script.text):
                yield Fact(key.value, place(script, key.value))


def _variables(group: Tree) -> Iterator[tuple[str, Tree]]:
    yield from group.fields.items()
    for item in group.items:
        name, _, value = item.text.partition("=")
        yield (name, item.holding(value)) if name else (item.get("name").text, item.get("value"))


def _is_key(name: str, value: str, *, own: bool) -> bool:
    """`own` says that the variable is LiteLLM's, though it may not be named after it."""
    text = credential(name, _DEFAULT.sub(r"\1", value))
    judged = name.startswith("LITELLM_") or (own and not text.isdecimal())  # MAX_TOKEN=4096
    return judged and is_written(text) and not _EXPANDS.search(text)
