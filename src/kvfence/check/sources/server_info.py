"""Replies to /server_info, /get_model_info, /version and /v1/models, known by their content."""

import re
from typing import Any

from kvfence.check.facts import Node, Origin, Position, Program, Reading
from kvfence.check.sources.engine_info import release, sglang_model, sglang_server, vllm_server
from kvfence.check.sources.json_reply import (
    DECODER,
    opening,
    secrets_in,
    size,
    skip_headers,
    string,
)
from kvfence.check.sources.source import Source
from kvfence.check.sources.words import vocabulary
from kvfence.check.sources.yaml_tree import Tree, load_json
from kvfence.errors import InputError

MAX_CHARACTERS = 16 * 2**20

_OWNERS = {"sglang": Program.SGLANG, "vllm": Program.VLLM}
_TELLTALE = re.compile(
    r'[{,]\s*"(model_path|max_total_num_tokens|internal_states|vllm_config|owned_by)"\s*:'
    r'|\A\{\s*"(version"\s*:\s*"[^"]*"?\s*\Z|object"\s*:\s*"list")'
)
_REFUSAL = re.compile(
    r"unauthori[sz]ed|forbidden|not found|(invalid|incorrect) api key|bad gateway"
    r"|service (temporarily )?unavailable|gateway time-?out|internal server error",
    re.IGNORECASE,
)
_PAGE = re.compile(
    r"<(?s:.{0,200}?)<title>[45]\d\d |([45]\d\d:? )?(" + _REFUSAL.pattern + r")\s*\Z", re.I
)
_SPACE = re.compile(r"\s*")
_SGLANG_KEYS = {"max_total_num_tokens", "max_req_input_len", "internal_states"}
_REPLY_KEYS = _SGLANG_KEYS | vocabulary(
    "router_manager prefill decode vllm_config model_path version object"
)
_SAVED = "this is {}, saved in place of a node's answer"
_FETCH = (
    "Fetch it again from the node itself, with its key: "
    '`curl -f -H "Authorization: Bearer $KEY" http://NODE:PORT/server_info`.'
)
_CUT = (
    "this looks like a node's reply, but its JSON is cut short or broken",
    "Save it again with `curl -f -o FILE`, or give the node's URL.",
)


def read_reply(name: str, text: str) -> Reading:
    """Read one reply, or several that were saved one after another."""
    status, offset = skip_headers(text)
    if status and status >= 300:
        return Reading().mark_unread(
            Position(name), _SAVED.format(f"an HTTP {status} reply"), _FETCH
        )
    if _PAGE.match(text, offset):
        return Reading().mark_unread(Position(name), _SAVED.format("an error page"), _FETCH)
    if not text.startswith("{", offset):
        return Reading()
    if len(text) > MAX_CHARACTERS:
        if _TELLTALE.search(text[offset : offset + 4096]):
            raise InputError(f"{name}:1: a server's reply of over {MAX_CHARACTERS >> 20} MiB")
        return Reading()
    reading, source = Reading(), Source(name, text, long_line=120)
    while offset < len(text):
        try:
            body, end = DECODER.raw_decode(text, offset)
            # A tree is slow to build, and someone else's JSON may be large.
            ours = isinstance(body, dict) and body.keys() & _REPLY_KEYS
            label = f"{name}#{len(reading.nodes) + 1}" if reading.nodes else name
            nodes = _nodes(label, load_json(source, offset, end)) if ours else []
        except (ValueError, RecursionError, InputError) as error:
            if _TELLTALE.search(text[offset:]) or (reading.nodes and text[offset] == "{"):
                reading.mark_unread(Position(name, getattr(error, "lineno", 1)), *_CUT)
            break
        if not nodes and _is_refusal(body):
            at = source.position(offset, offset + 1)
            reading.mark_unread(at, _SAVED.format("an error reply"), _FETCH)
        elif not nodes and not reading.nodes:
            break  # someone else's JSON, perhaps a long log of it
        reading.nodes += nodes
        offset = next(_SPACE.finditer(text, end)).end()
    if reading.nodes or reading.unread:
        reading.secrets = secrets_in(text)
    return reading


def _nodes(name: str, document: Tree) -> list[Node]:
    body = document.fields
    if "router_manager" in body:
        return [Node.router(name, opening(document), Origin.SERVER_INFO)]
    # SGLang's --mini-lb answers with each of its workers' own replies.
    workers = [
        sglang_server(f"{name}#{role}{number}", worker)
        for role in ("prefill", "decode")
        for number, worker in enumerate(document.get(role).items, 1)
        if "max_total_num_tokens" in worker
    ]
    if workers:
        return workers
    if body.keys() & _SGLANG_KEYS:
        return [sglang_server(name, document)]
    if "vllm_config" in body:
        return [vllm_server(name, document)]
    if body.keys() >= {"model_path", "is_generation"}:
        return [sglang_model(name, document)]
    if body.keys() == {"version"} and (version := release(string(document, "version"))):
        return [Node(name, version.at, {Origin.VERSION}, version=version)]
    return _models(name, document) if document.get("object").text == "list" else []


def _models(name: str, document: Tree) -> list[Node]:
    """One node: further entries are the same model's other names, or its adapters."""
    cards = [card for card in document.get("data").items if string(card, "id")]
    for card in cards:
        owner, context = string(card, "owned_by"), size(card, "max_model_len")
        program = _OWNERS.get(owner.value) if owner else None
        if (program or context) and not string(card, "parent"):
            at = owner.at if owner else opening(card)
            model = string(card, "id")
            return [Node(name, at, {Origin.MODELS}, program, context_length=context, model=model)]
    return []


def _is_refusal(body: Any) -> bool:
    """Whether it refuses to show something, as against an engine's answer to a bad prompt."""
    fields = body if isinstance(body, dict) else {}
    if not fields.keys() <= {"error", "detail", "message", "object", "type", "param", "code"}:
        return False
    error = fields.get("error", fields)
    if isinstance(error, dict) and type(code := error.get("code")) is int and 0 < code < 2**63:
        return code in (401, 403, 404) or code >= 500
    return bool(_REFUSAL.search(str(body)))
