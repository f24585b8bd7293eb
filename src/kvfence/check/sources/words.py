"""The words of a command, some of which may be only partly known."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kvfence.check.credential_names import is_no_credential
from kvfence.check.facts import Fact, Position, Unresolved

Word = Fact[str | Unresolved]
Env = dict[str, Fact[str | Unresolved]]
# A path named in a command -> (the name to show, its text), or None if it cannot be read.
Files = Callable[[str], tuple[str, str] | None]

# Stand for text that the input does not spell out: within one word, and as any number of words.
HOLE = "\ue000"
SPREAD = "\ue001"

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SECRET_NAME = re.compile(r"(?:^|[_.-])(?:api)?(?:keys?|token|secret|passw(?:or)?d|pass)(?:$|_)")
_NOT_SECRET = re.compile(r"_(?:file|path|dir|id|ids|name|limit|count|len|length|size|header)$")


@dataclass(frozen=True, slots=True, repr=False)
class Partial(Unresolved):
    """An unresolved word whose known part still matters, as in `--port=$PORT` or `$VENV/vllm`."""

    text: str = HOLE

    def __repr__(self) -> str:  # the text may hold part of a key
        return f"Partial({self.why!r})"


def vocabulary(names: str) -> frozenset[str]:
    return frozenset(names.split())


def no_files(path: str) -> None:
    return None


def text_of(word: Word) -> str:
    if isinstance(word.value, str):
        return word.value
    return word.value.text if isinstance(word.value, Partial) else HOLE


def known(text: str) -> bool:
    return HOLE not in text and SPREAD not in text


def value_of(text: str) -> str | Unresolved:
    return text if known(text) else Partial("it is only known when the command runs", text)


def word_at(text: str, at: Position) -> Word:
    return Fact(value_of(text), at)


def span(words: Sequence[Word]) -> Position:
    """Return the stretch that `words` cover, or the last one's if they are on several lines."""
    first, last = words[0].at, words[-1].at
    if (first.file, first.line) == (last.file, last.line):
        return replace(first, start=min(first.start, last.start), end=max(first.end, last.end))
    return last


def names_secret(name: str) -> bool:
    name = name.lower().replace("-", "_")
    return bool(_SECRET_NAME.search(name)) and not (
        _NOT_SECRET.search(name) or is_no_credential(name)
    )


def secrets_in(words: Sequence[Word], env: Env) -> set[str]:
    """Return the values of the flags and variables whose names say that they are credentials."""
    found = {text_of(value) for name, value in env.items() if names_secret(name)}
    listing = False
    for text in map(text_of, words):
        name, equals, value = text.partition("=")
        if text.startswith("-"):
            # argparse takes `--api-k` for `--api-key`.
            short = len(name) > 4 and any(
                f.startswith(name) for f in ("--api-key", "--admin-api-key")
            )
            listing = short or names_secret(name)
            if nested := ASSIGNMENT.fullmatch(value):  # --env=HF_TOKEN=…
                found.update([nested[2]] if names_secret(nested[1]) else [])
            found.update([value] if listing else [])
            listing = listing and not equals
        elif listing:
            found.add(text)
        elif ASSIGNMENT.fullmatch(text) and names_secret(name):
            found.add(value)
    return {text for text in found if text and known(text)}
