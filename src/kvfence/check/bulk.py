"""The bulk of a repository, which cannot describe a deployment and is dropped before parsing.

Only what is known to be something else goes: schemas, roles, dashboards and plain data. Any other
object stays, even if it names no engine, since an engine, a route or an overlay may refer to it.
"""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

# A document of this size is parsed only if it has one of the signs below.
LARGE = 32 * 2**10
# Objects that neither start a process nor lead a request to one. Only their names are kept.
INERT_KINDS = {
    "CustomResourceDefinition",
    "ClusterRole",
    "Role",
    "MutatingWebhookConfiguration",
    "ValidatingWebhookConfiguration",
    "PrometheusRule",
    "GrafanaDashboard",
}

_KIND = re.compile(r"\nkind:[ \t]*[\"']?(\w*)")
_BODY = re.compile(r"\n(?:spec|rules|webhooks):[ \t]*\r?(?=\n)(?:[\r\n]++(?:[ #]|- )[^\n]*)*+")
_CONTROL = re.compile(r"\n(?:#[^\n]*|\{\{-? *(?:if|else|end|with|range)\b[^{}\n]*\}\})")
# An action at the margin may write whole objects.
_OUTPUT = re.compile(r"\n\{\{(?!-? *(?:if|else|end|with|range)\b)")
_SCHEMA = b"openAPIV3Schema:"
_SCHEMA_LINE = re.compile(rb"^( *)openAPIV3Schema:[ \t]*\r?$", re.M)
# These belong to no level of indentation, so they do not end a block.
_ASIDE = re.compile(rb"\n[ \t]*(?:#|\{\{)[^\n]*")
_JSON_SCHEMA = re.compile(r'"openAPIV3Schema"\s*:\s*(?=\{)')
_SKIPPER = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len)
_SEPARATOR = re.compile(r"(\n---(?=\s))")
_TOP_KEY = re.compile(r"\n([\w$]+):")
# The top-level keys of OpenAPI, Swagger, Grafana dashboards and lock files.
_OTHER_FORMATS = (
    {"openapi", "info", "paths"},
    {"swagger", "info", "paths"},
    {"panels", "schemaVersion"},
    {"lockfileVersion"},
)
_WORDS = (
    *("sglang", "vllm", "smg", "kvfence", "dynamo", "llm-d", "prefill", "parallel", "caching"),
    *("litellm_", "general_settings"),
)
_KEYS = (
    *("kind", "op", "image", "command", "args", "services", "containers", "model", "model.path"),
    *("model_loading_config", "engine_kwargs"),
)
_SIGN_KEYS = [re.compile(rf"{key}(?<![a-z]{key})[\"']?\s*:") for key in _KEYS]
_FLAG = re.compile(r"--[a-z]")


def without_schemas(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """YAML, or a script that holds some, with each line of a CRD's schema left empty."""
    indent: int | None = None  # of the schema that is still open
    for block in _whole_lines(blocks):
        at = 0
        while at < len(block):
            if indent is None:
                hit = block.find(_SCHEMA, at)
                end = len(block) if hit < 0 else _line_end(block, hit)
                key = hit >= 0 and _SCHEMA_LINE.match(block, block.rfind(b"\n", 0, hit) + 1)
                indent = len(key[1]) if key else None
                yield block[at:end]
            else:
                shallow = _line_within(indent).search(block, at)
                end = shallow.start() if shallow else len(block)
                yield b"\n" * block.count(b"\n", at, end)
                if aside := _ASIDE.match(block, end):
                    yield aside[0]
                    end = aside.end()
                elif shallow:
                    indent = None
            at = end


def without_data(text: str) -> str:
    """YAML or JSON with the lines of each document that cannot matter left empty."""
    if text.lstrip().startswith(("{", "[")) and (keys := _json_keys(text)) is not None:
        return "" if _is_data(text, keys) else _without_json_schemas(text)
    documents = _SEPARATOR.split(text)
    if "{{" in text and all(map(_is_inert_template, documents)):
        return ""
    return "".join(map(_trimmed, documents))


def may_matter(text: str) -> bool:
    """Whether text has any sign of an engine, a command, a Kubernetes object or a patch."""
    text = text.lower()
    patterns = (*_SIGN_KEYS, _FLAG)
    return any(word in text for word in _WORDS) or any(p.search(text) for p in patterns)


def _trimmed(document: str) -> str:
    kinds = _KIND.findall(f"\n{document}")
    if len(kinds) == 1 and kinds[0] in INERT_KINDS and "{{" not in document:
        return _BODY.sub(lambda body: "\n" * body[0].count("\n"), document)
    if _is_data(document, set(_TOP_KEY.findall(f"\n{document}"))):
        return "\n" * document.count("\n")
    return document


def _is_inert_template(document: str) -> bool:
    """Whether part of a template can only render to an inert object, or to nothing."""
    document = f"\n{document}"
    kinds = set(_KIND.findall(document))
    if kinds:
        return kinds <= INERT_KINDS and not _OUTPUT.search(document)
    return not _CONTROL.sub("", document).strip("-\r\n ")


def _is_data(document: str, keys: set[str]) -> bool:
    is_schema = "$schema" in keys and "json-schema.org/" in document
    if not keys & {"kind", "services"} and (is_schema or any(map(keys.issuperset, _OTHER_FORMATS))):
        return True
    return len(document) > LARGE and not may_matter(document)


def _json_keys(text: str) -> set[str] | None:
    """The top-level keys, if the text is one JSON value. Nothing below them is kept."""
    last: list[tuple[str, object]] = []

    def note(pairs: list[tuple[str, object]]) -> None:
        nonlocal last
        last = pairs

    try:
        value = json.loads(text, object_pairs_hook=note, parse_int=len, parse_float=len)
    except (ValueError, RecursionError):
        return None
    return {key for key, _ in last} if value is None else set()


def _without_json_schemas(text: str) -> str:
    pieces, at = [], 0
    while key := _JSON_SCHEMA.search(text, at):
        try:
            end = _SKIPPER.raw_decode(text, key.end())[1]
        except (ValueError, RecursionError):
            break
        pieces += [text[at : key.end()], "{}", "\n" * text.count("\n", key.end(), end)]
        at = end
    return "".join(pieces) + text[at:]


def _whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Blocks that start with a line feed, but for the first and those within an enormous line."""
    rest = b""
    for block in blocks:
        cut = block.rfind(b"\n")
        if cut < 0:
            cut = len(block) if len(rest) > LARGE else 0
        if cut:
            yield rest + block[:cut]
            rest = b""
        rest += block[cut:]
    yield rest


def _line_end(block: bytes, at: int) -> int:
    end = block.find(b"\n", at)
    return len(block) if end < 0 else end


@lru_cache(maxsize=64)
def _line_within(indent: int) -> re.Pattern[bytes]:
    """Finds the next line that is not empty, and is indented by no more than this."""
    return re.compile(rb"\n {0,%d}+[^ \r\n]" % indent)
