"""The keys that are written out in LiteLLM's configuration."""

import re
from collections.abc import Iterator

from kvfence.check.credential_names import is_no_credential
from kvfence.check.facts import Fact
from kvfence.check.sources.litellm.settings import place
from kvfence.check.sources.yaml_tree import Tree

_NAME = re.compile(
    r"(?:(?:api|master|secret|access|private|salt|subscription)[_-]?key"
    r"|secret|password|token|authorization)\Z",
    re.I,
)
_LONGEST_NAME = 64
_SCHEME = re.compile(r"\A(?:bearer|basic) +", re.I)
_URL_PASSWORD = re.compile(
    r"[\w+]+://(?:[^\s:/]*:([^\s/@]+)@|[^\s?]*\?(?:\S*&)?password=([^\s&]+))"
)
# A variable, a template's mark, a mounted file, or an entry of a secret store.
_REFERENCE = re.compile(
    r"os\.environ/|oidc/|\$\w+\Z|\$[{(]|[#{]\{|(?:sk-)?<[^<>]*>\Z|__[A-Z_]+__\Z"
    r"|/(?:run|var|etc|mnt|secrets|vault)/|vault:|op://|ref\+\w+://|arn:aws|aws_kms/|secretref:"
    r"|@Microsoft\.KeyVault\(|[\w-]+:latest\Z"
)
_PLACEHOLDER = re.compile(
    r"(?:sk-)?(?:none|null|empty|n/?a|dummy|fake|unused|any(?:thing)?|placeholder|redacted|no"
    r"|not?[ _-](?:key[ _-])?(?:needed|required|used|set)|your(?:[ _-][a-z]+)+|x+|\*+|\.\.\.|-"
    r"|replace[_-]?me|true|false|yes|on|off)(?:[ _-]api)?(?:[ _-]key)?|sk-",
    re.I,
)


def written_keys(part: Tree) -> Iterator[Fact[str]]:
    """The name of each setting that holds a key or password itself. No value is kept."""
    for tree in part.walk():
        for name, value in tree.fields.items():
            if is_written(credential(name, value.text.strip())):
                shown = name[-_LONGEST_NAME:]
                yield Fact(shown, place(value, shown))


def credential(name: str, text: str) -> str:
    """The part of a setting's value that is a key or password, if any."""
    if url := _URL_PASSWORD.match(text):
        return url[1] or url[2]
    if name.lower() == "vertex_credentials":  # a file's path, or else its content
        return "key" if '"private_key"' in text else ""
    # Prices have names such as input_cost_per_audio_token.
    named = _NAME.search(name[-32:]) and not is_no_credential(name) and "cost_" not in name
    return _SCHEME.sub("", text) if named else ""


def is_written(text: str) -> bool:
    return bool(text) and not (_REFERENCE.match(text) or _PLACEHOLDER.fullmatch(text))
