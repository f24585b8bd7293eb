"""What shows that a value in a document has to do with an engine, whatever the layout."""

import re
from dataclasses import replace

from kvfence.check.sources.programs import is_engine_image
from kvfence.check.sources.shell.launch import LAUNCH
from kvfence.check.sources.yaml_tree import Tree

# Words between dashes or underscores, or in camel case.
_SETTINGS = (
    "kv transfer config|disaggregation mode|enable prefix caching|gpu memory utilization"
    "|max model len|mem fraction static|disable radix cache|enable hierarchical cache"
    "|prefix caching hash algo|model loading config|llm configs"
    "|(?:vllm|sglang) (?:config|args|extra args|additional args|version)"
).replace(" ", "[-_]?")
_SETTING = re.compile(rf"(?:--|option[._])?(?:no[-_])?(?:{_SETTINGS})", re.I)
_ARGUMENT = re.compile(rf"(?:^|[\s\"'=])--(?:no-)?(?:{_SETTINGS})\b|\bray\.serve\.llm\b")
_NO_LAUNCH = re.compile(r"^[ \t]*#.*|\b(?:p?grep|pkill)\b[^;&|\n]*", re.M)
# In a document that could not be parsed.
_FIELD = re.compile(r"""(?<![\w-])([\w-]+)["']?[ \t]{0,9}[:=][ \t]{0,9}["']?([\w.:/@-]*)""")
_PYTHON = re.compile(r"^\s*(?:from|import) (?:vllm|sglang)\b", re.M)
_MENTION = re.compile(rf"vllm|sglang|\bsgl\b|llm-d|ray(?:\.serve\.|-)llm|{_SETTINGS}")
_REFERENCE = re.compile(r"(?:docker:(?://)?)?[\w.:/@${}-]{1,400}")
_IMAGE_KEY = re.compile(r"(?:image|container)(?:[-_]?(?:name|id|ur[il]|ref))?$|^repository$", re.I)
_PUBLISHED = re.compile(r"(?:^|[/:])(?:lmsysorg/sglang|vllm/vllm-openai(?:-\w+)?)(?:[:@]|$)")
_ENGINE_KEY = re.compile(r"engine|backend|runtime|framework|inference[-_]?server", re.I)


def mentions_engine(text: str) -> bool:
    """True of every text that holds a sign, and of much prose."""
    return bool(_MENTION.search(text.lower()))


def launches(text: str) -> bool:
    """Whether a text has a launch command, other than in a comment or a search for one."""
    return mentions_engine(text) and bool(LAUNCH.search(_NO_LAUNCH.sub("", text)))


def names_image(tree: Tree) -> bool:
    if not _REFERENCE.fullmatch(tree.text) or re.match(r"(?:https?|oci)://", tree.text):
        return False
    tagged = re.search(r"/[^/]+[:@][^/]+$", tree.text) and "model" not in key_of(tree).lower()
    placed = tagged or _IMAGE_KEY.search(key_of(tree))
    return bool(_PUBLISHED.search(tree.text) or (placed and is_engine_image(tree.fact)))


def sign(tree: Tree) -> str | None:
    """What this one value shows of an engine, leaving aside the values below it."""
    if tree.value is None:
        return None
    if _SETTING.fullmatch(key_of(tree)):
        return "setting"
    if not mentions_engine(tree.text):
        return None
    if names_image(tree):
        return "image"
    if launches(tree.text) or _PYTHON.search(tree.text):
        return "command"
    if tree.text.lower() in ("vllm", "sglang") and _ENGINE_KEY.fullmatch(key_of(tree)):
        return "name"
    if _ARGUMENT.search(tree.text):
        return "arguments"
    fields = (_field(tree, *match.groups()) for match in _FIELD.finditer(tree.text))
    shown = (names_image(field) or _SETTING.fullmatch(key_of(field)) for field in fields)
    return "setting" if " " in tree.text and any(shown) else None


def _field(place: Tree, key: str, value: str) -> Tree:
    return replace(place.holding(value), key=place.holding(key))


def key_of(tree: Tree) -> str:
    return tree.key.text if tree.key else ""
