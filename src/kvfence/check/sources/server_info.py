"""Replies to /server_info, /get_model_info, /version and /v1/models, known by their content."""

import re

from kvfence.check.facts import Fact, Node, Origin, Position, Program, Reading, Role, UnreadInput
from kvfence.check.sources.engine_info import release, sglang_model, sglang_server, vllm_server
from kvfence.check.sources.json_reply import Member, skip_headers
from kvfence.check.sources.reply_secrets import secrets_in
from kvfence.check.sources.source import Source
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


def read_reply(name: str, text: str) -> Reading:
    """Read one reply, or several that were saved one after another."""
    status, offset = skip_headers(text)
    if status and status >= 300:
        return Reading(unread=[_error_reply(Position(name), f"an HTTP {status} reply")])
    if _PAGE.match(text, offset):
        return Reading(unread=[_error_reply(Position(name), "an error page")])
    if not text.startswith("{", offset):
        return Reading()
    if len(text) > MAX_CHARACTERS:
        if _TELLTALE.search(text[offset : offset + 4096]):
            raise InputError(f"{name}:1: a server's reply of over {MAX_CHARACTERS >> 20} MiB")
        return Reading()
    reading, source = Reading(), Source(name, text, long_line=120)
    while offset < len(text):
        try:
            document = Member.parse(source, offset)
            nodes = _nodes(f"{name}#{len(reading.nodes) + 1}" if reading.nodes else name, document)
        except (ValueError, RecursionError) as error:
            if _TELLTALE.search(text[offset:]) or (reading.nodes and text[offset] == "{"):
                reading.unread.append(_cut_reply(Position(name, getattr(error, "lineno", 1))))
            break
        if not nodes and _is_refusal(document):
            reading.unread.append(_error_reply(document.opening, "an error reply"))
        elif not nodes and not reading.nodes:
            break  # someone else's JSON, perhaps a long log of it
        reading.nodes += nodes
        offset = space.end() if (space := _SPACE.match(text, document.end)) else len(text)
    if reading.nodes or reading.unread:
        reading.secrets = secrets_in(text)
    return reading


def _nodes(name: str, document: Member) -> list[Node]:
    body = document.value
    if not isinstance(body, dict):
        return []
    if "router_manager" in body:
        return [router(name, document.opening, Origin.SERVER_INFO)]
    # SGLang's --mini-lb answers with each of its workers' own replies.
    workers = [
        sglang_server(f"{name}#{role}{number}", worker)
        for role in ("prefill", "decode")
        for number, worker in enumerate(document.items(role), 1)
        if worker.find("max_total_num_tokens")
    ]
    if workers:
        return workers
    if body.keys() & {"max_total_num_tokens", "max_req_input_len", "internal_states"}:
        return [sglang_server(name, document)]
    if "vllm_config" in body:
        return [vllm_server(name, document)]
    if body.keys() >= {"model_path", "is_generation"}:
        return [sglang_model(name, document)]
    if body.keys() == {"version"} and (version := release(document.string("version"))):
        return [Node(name, version.at, {Origin.VERSION}, version=version)]
    return _models(name, document) if body.get("object") == "list" else []


def _models(name: str, document: Member) -> list[Node]:
    """One node: further entries are the same model's other names, or its adapters."""
    cards = [card for card in document.items("data") if card.string("id")]
    for card in cards:
        owner, context = card.string("owned_by"), card.size("max_model_len")
        program = _OWNERS.get(owner.value) if owner else None
        if (program or context) and not card.string("parent"):
            at = owner.at if owner else card.opening
            model = card.string("id")
            return [Node(name, at, {Origin.MODELS}, program, context_length=context, model=model)]
    return []


def router(
    name: str, at: Position, origin: Origin, program: Program = Program.OTHER_ROUTER
) -> Node:
    return Node(name, at, {origin}, program, Fact(Role.ROUTER, at))


def _is_refusal(document: Member) -> bool:
    """A refusal to show something, as against an engine's answer to a bad prompt."""
    if not document.members.keys() <= {
        "error",
        "detail",
        "message",
        "object",
        "type",
        "param",
        "code",
    }:
        return False
    error = document.find("error") or document
    if code := error.size("code"):
        return code.value in (401, 403, 404) or code.value >= 500
    return bool(_REFUSAL.search(str(document.value)))


def _error_reply(at: Position, what: str) -> UnreadInput:
    return UnreadInput(
        at,
        f"this is {what}, saved in place of a node's answer",
        "Fetch it again from the node itself, with its key: "
        '`curl -f -H "Authorization: Bearer $KEY" http://NODE:PORT/server_info`.',
    )


def _cut_reply(at: Position) -> UnreadInput:
    return UnreadInput(
        at,
        "this looks like a node's reply, but its JSON is cut short or broken",
        "Save it again with `curl -f -o FILE`, or give the node's URL.",
    )
