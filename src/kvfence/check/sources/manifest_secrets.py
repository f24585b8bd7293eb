"""Credentials anywhere in a document, gathered so that no output shows them."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise

from kvfence.check.credential_names import is_no_credential
from kvfence.check.sources.yaml_tree import Tree, load
from kvfence.errors import InputError

_ENDING = (
    r"(?:(?:api|access|private|secret|[_-])keys?|token|secret|passw(?:or)?d|salt|credentials?)"
)
_NAME = re.compile(_ENDING + "$", re.I)
# From the sign, which is far quicker to find than the name before it.
_ASSIGNED = re.compile(r"""(?:=|: |:(?="))(?= *+["']?([^\s"',]{1,4096}))""")
_FLAG = re.compile(r"""api[_-]key[\s\\]+["']?([^\s"'-][^\s"']*)""")
_DEFAULT = re.compile(r"\$\{\w+:?-([^{}]+)\}")
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def credentials(document: Tree) -> set[str]:
    found = set()
    for value in _candidates(document, nested=False):
        value = default[1] if (default := _DEFAULT.fullmatch(value)) else value.strip()
        # Hiding a switch's value or a variable's name would only garble the report.
        if len(value) > 3 and not re.fullmatch(r"(?i)true|false|\$[({]?[A-Z_]+[)}]?", value):
            found.add(value)
    return found


def decoded(secret: Tree) -> dict[str, str]:
    """A Secret's entries in the clear."""
    entries = {}
    for key, value in secret.get("data").fields.items():
        with suppress(ValueError):
            entries[key] = base64.b64decode(value.text).decode()
    return entries | {key: value.text for key, value in secret.get("stringData").fields.items()}


@lru_cache(maxsize=4096)
def _names_credential(name: str) -> bool:
    return bool(_NAME.search(name[-16:])) and not is_no_credential(name)


def _candidates(document: Tree, *, nested: bool) -> Iterator[str]:
    for tree in document.walk():
        if text := tree.text:
            yield from _FLAG.findall(text)
            for match in _ASSIGNED.finditer(text):
                before = text[max(0, match.start() - 32) : match.start()]
                if _names_credential(before.rstrip("\"'")):
                    yield match[1]
        elif tree.items:
            for flag, value in pairwise(tree.items):
                if flag.text.startswith("--") and _names_credential(flag.text):
                    yield "" if value.text.startswith("--") else value.text
        elif fields := tree.fields:
            if "value" in fields and _names_credential(tree.get("name").text):
                yield fields["value"].text
            if "secretName" not in fields:
                yield from (fields[key].text for key in filter(_names_credential, fields))
            if "kind" in fields and fields["kind"].text == "Secret":
                yield from (value.text for value in tree.get("data").fields.values())
                yield from decoded(tree).values()
            for generator in tree.get("secretGenerator").items if tree is document else ():
                yield from (item.text.partition("=")[2] for item in generator.get("literals").items)
            if _LAST_APPLIED in fields and not nested:
                with suppress(InputError):
                    for applied in load("", fields[_LAST_APPLIED].text):
                        yield from _candidates(applied, nested=True)
