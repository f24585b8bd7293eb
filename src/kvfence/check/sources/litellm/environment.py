"""The keys that a manifest or a script writes into LiteLLM's environment. No value is kept."""

import re
from collections.abc import Iterator
from contextlib import suppress

from kvfence.check.facts import Fact, Position
from kvfence.check.sources.litellm.keys import credential, is_written
from kvfence.check.sources.litellm.settings import place
from kvfence.check.sources.yaml_tree import Tree, embedded
from kvfence.errors import InputError

_MASTER_KEY = "LITELLM_MASTER_KEY"
_ENVIRONMENT = re.compile(r"(?:extra_?)?env(?:s|ironment|_?vars)?", re.I)
_COMMANDS = ("command", "entrypoint", "args")
_NAME = re.compile(r"[A-Z][A-Z0-9_]{0,63}")
# A quote before a space or a separator closes a string that began before the variable's name.
_QUOTED = re.compile(r""""(?![\s,;)\]])([^"]*+)"?|\$?'(?![\s,;)\]])([^']*+)'?""")
_WORD = re.compile(rf"""(?:{_QUOTED.pattern}|\$\{{[^\s"'}}]*+\}}*|[^\s"';&|<>}}$]++|\$)*""")
_LONGEST_WORD = 256  # a key's start tells enough, and assignments may lie within one another
_ASSIGNMENT = re.compile(rf"(?:(?<![\w$])|(?<=\s-e))({_NAME.pattern}):?=")
_SPACED_ENV = re.compile(rf"^ENV +({_NAME.pattern}) +", re.M)  # a Dockerfile's older form
_COMMENT = re.compile(r"""("[^"\n]*"|'[^'\n]*')|(?<!\S)#.*|^;.*""", re.M)
_STARTS = re.compile(
    rf"\blitellm(?:\.proxy|(?:-database|-non_root|-proxy)?(?![\w./-]))|{_MASTER_KEY}"
)
_NAMES_A_SECRET = re.compile(r"""(?: secret(?: generic)?|--secret-(?:id|name))[ =]"?\$\{?(\w+)""")
_DEFAULT = re.compile(r"(?:\$\{\w+:?[-=]){1,8}([^${}]+)\}+")
_REQUIRED = re.compile(r"\$\{(\w+):?\?[^${}]*\}")
# Where no shell expands it, only a name in capitals is taken for a reference.
_PLAIN_DOLLAR = r"\$(?!\$?(?:[{(]|[A-Z][A-Z0-9_]*\b))"
_EXPANDS = re.compile(r"\$[\w{(@$]|`|\{\{|%[si]\b|\AENC\[|\A\.\*|\A\\\Z")


def keys_in_script(name: str, text: str) -> Iterator[Fact[str]]:
    """By their assignments, whichever commands or containers are given them."""
    code = _SPACED_ENV.sub(r"ENV \1=", _COMMENT.sub(r"\1", text))
    own, stores = bool(_STARTS.search(code)), set(_NAMES_A_SECRET.findall(code))
    for number, line in enumerate(code.split("\n") if own or "LITELLM_" in code else (), 1):
        for match in _ASSIGNMENT.finditer(line):
            word = next(_WORD.finditer(line, match.end(), match.end() + _LONGEST_WORD))
            variable, value = match[1], _QUOTED.sub(_unquoted, word[0])
            if variable not in stores and _is_key(variable, value, own=own):
                yield Fact(variable, Position(name, number, variable, 0, len(variable)))


def keys_in_manifest(tree: Tree, *, nested: bool = False) -> Iterator[Fact[str]]:
    """In any container's variables or command, a chart's values, or a ConfigMap."""
    for holder in tree.walk():
        groups = [group for key, group in holder.fields.items() if _ENVIRONMENT.fullmatch(key)]
        scripts = [word for key in _COMMANDS if key in holder for word in holder.get(key).walk()]
        signs = [holder.get("image"), holder.get("image", "repository"), *scripts] * bool(groups)
        own = any(_STARTS.search(sign.text) for sign in signs)
        groups += [each.get("literals") for each in holder.get("configMapGenerator").items]
        if holder.get("kind").text == "ConfigMap":
            groups.append(data := holder.get("data"))
            scripts += [v for key, v in data.fields.items() if key.endswith((".sh", ".env"))]
            own = "litellm" in holder.get("metadata", "name").text
        variables = [variable for group in groups for variable in _variables(group)]
        own |= any(name == _MASTER_KEY for name, _ in variables)
        for name, value in variables:
            text = re.sub(rf"(?<=[\w$]){_PLAIN_DOLLAR}", "_", value.text.strip())
            if _NAME.fullmatch(name) and _is_key(name, text, own=own):
                yield Fact(name, place(value, name))
        # The chart's own setting, which beside a configuration is reported with that.
        master = holder.get("masterkey")
        if master and "proxy_config" not in holder and _is_key("masterkey", master.text, own=True):
            yield Fact("masterkey", place(master, "masterkey"))
        for script in scripts:
            for key in keys_in_script("", script.text):
                yield Fact(key.value, place(script, key.value))
        if not nested and (values := holder.get("helm", "values")).text:  # Argo CD's
            with suppress(InputError):
                for document in embedded(values):
                    yield from keys_in_manifest(document, nested=True)


def _unquoted(piece: re.Match[str]) -> str:
    return piece[1] or re.sub(_PLAIN_DOLLAR, "_", piece[2] or "")


def _variables(group: Tree) -> Iterator[tuple[str, Tree]]:
    yield from group.fields.items()
    for item in group.items:
        name, _, value = item.text.partition("=")
        yield (name, item.holding(value)) if name else (item.get("name").text, item.get("value"))


def _is_key(name: str, value: str, *, own: bool) -> bool:
    """`own` says that the variable is LiteLLM's, though it may not be named after it."""
    value = _DEFAULT.sub(r"\1", _REQUIRED.sub(r"$\1", value))
    by_shape = name.endswith("_KEY") and value.startswith("sk-")
    text = value if by_shape else credential(name, value)
    is_count = text.isdecimal() and name.endswith(("TOKEN", "SECRET"))  # MAX_TOKEN=4096
    judged = name.startswith("LITELLM_") or (own and not is_count)
    return judged and is_written(text) and not _EXPANDS.search(text)
