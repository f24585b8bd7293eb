"""Tie a screened request to one tenant."""

from collections.abc import Collection
from typing import Any

import msgspec

from kvfence.catalog.routes import Policy
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.stamp.allow_list import refuse
from kvfence.gateway.stamp.findings import Path
from kvfence.gateway.stamp.ids import unseal
from kvfence.gateway.stamp.long_texts import LongTexts
from kvfence.gateway.stamp.marker import mark, marker_of
from kvfence.gateway.stamp.media import identify, is_inline
from kvfence.gateway.stamp.parsing import Parsed, parse
from kvfence.gateway.stamp.rewriter import IdRewriter
from kvfence.salt import keyed_digest, narrow_salt
from kvfence.wire.messages import Route

_encode = msgspec.json.Encoder().encode
_MEDIA = (Policy.URL, Policy.MEDIA)


class Binding(msgspec.Struct, frozen=True):
    salt: str
    owner: tuple[str, ...]  # keys for ids: the first two seal, and any may verify
    loras: Collection[str] = ()
    marker: bool = False
    place: str = ""  # the upstream's name
    media_ids: bool = False  # whether the upstream takes a `uuid` on a media part

    def __post_init__(self) -> None:
        if not self.salt or not all(self.owner):
            raise ValueError("an empty salt or key isolates nothing")

    def __repr__(self) -> str:
        return f"Binding(marker={self.marker}, place={self.place!r})"


class Bound(msgspec.Struct, frozen=True):
    route: Route
    fields: dict[str, Any]  # exactly as they go upstream
    body: bytes
    shape: str = ""  # empty unless there is a marker
    history_tokens: int | None = 0  # None: a follow-up of unknown size
    _reply: tuple[str | tuple[str, ...], str, str | None, str] | None = None
    salt: str = ""  # as the body has it; empty with a marker
    media_urls: tuple[tuple[Path, str], ...] = ()  # those that the engine will fetch
    texts: LongTexts | None = None  # these three are as in `Parsed`
    objects: int = 0
    longest_ids: int = 0

    def decoded(self) -> "Bound":
        """The same, with each long text in `fields` in place of its placeholder."""
        if self.texts is None:
            return self
        return msgspec.structs.replace(self, fields=msgspec.json.decode(self.body), texts=None)

    def rewriter(self, tokens: int = 0) -> IdRewriter | None:
        """`tokens` bounds the conversation with this reply in it; 0 if that is unknown."""
        if self._reply is None:
            return None
        key, place, previous, marker = self._reply
        return IdRewriter(key, place, tokens, previous, marker)

    def __repr__(self) -> str:
        return f"Bound(route={self.route}, shape={self.shape!r}, size={len(self.body)})"


def bind(parsed: Parsed, binding: Binding) -> Bound:
    """`parsed` is left as it was, so it can be bound again."""
    route, fields, salt = parsed.route, dict(parsed.fields), binding.salt
    key = binding.owner[0] if binding.owner else salt
    previous = fields.get("previous_response_id")
    history: int | None = 0
    urls: tuple[tuple[Path, str], ...] = ()
    if parsed.findings.scoped:
        salt = _narrow(salt, fields.pop("cache_salt", ""), fields.pop("extra_key", ""))
        _scope(parsed, fields, salt, key, binding.loras)
        urls = _media(parsed, fields, salt, binding.media_ids)
        if previous is not None:
            fields["previous_response_id"], history = unseal(previous, binding.owner, binding.place)
    shape = marker = ""
    if binding.marker:
        marker = marker_of(salt)
        shape = mark(route, fields, marker)
    else:
        fields["cache_salt"] = salt
    try:
        body = _encode(fields)
    except RecursionError:
        raise Refusal(400, "too_deep", "The body is nested too deeply.") from None
    if parsed.texts:
        body = parsed.texts.restore(body)
    reply = (
        (binding.owner or key, binding.place, previous, marker)
        if route is Route.RESPONSES
        else None
    )
    kept = parsed.texts, parsed.objects, parsed.longest_ids
    return Bound(route, fields, body, shape, history, reply, "" if marker else salt, urls, *kept)


def stamp(route: Route | str, body: bytes, salt: str) -> bytes:
    """Return `body` screened and salted. LoRA paths and stored responses are refused."""
    return bind(parse(Route(route), body), Binding(salt, ())).body


def split_adapter(model: str, known_models: Collection[str]) -> tuple[str, str | None]:
    """Read SGLang's `BASE:adapter`. A known name (`llama3:8b`) or an unknown one stays whole."""
    if ":" not in model or model in known_models:
        return model, None
    base = max((name for name in known_models if model.startswith(f"{name}:")), key=len, default="")
    adapter = model[len(base) + 1 :]
    return (base, adapter) if base and adapter else (model, None)


def _narrow(salt: str, chosen: str, extra_key: str) -> str:
    if chosen or extra_key:
        salt = narrow_salt(salt, chosen)
    return narrow_salt(salt, extra_key) if extra_key else salt


def _scope(
    parsed: Parsed, fields: dict[str, Any], salt: str, key: str, loras: Collection[str]
) -> None:
    copied: set[Path] = set()
    for path, rule in parsed.scoped:
        if rule in (Policy.NARROW, Policy.RESPONSE_ID):
            continue
        holder: Any = fields
        for end, step in enumerate(path[:-1], 1):
            if path[:end] not in copied:
                copied.add(path[:end])
                holder[step] = holder[step].copy()
            holder = holder[step]
        value = holder[path[-1]]
        if rule is Policy.LORA:
            for name in value if type(value) is list else [value]:
                if type(name) is not str or name not in loras:
                    raise refuse(path, "must name adapters of this tenant", "lora_not_allowed")
        elif rule in _MEDIA:
            pass  # its part is now a copy, which `_media` may change
        elif rule is Policy.UUID:
            holder[path[-1]] = keyed_digest(salt.encode(), "kvfence/uuid/v1", value)
        else:
            # An item's id keeps its kind, as in `msg_` or `rs_`, which servers check.
            kind = value[: value.find("_", 0, 8) + 1] if rule is Policy.ITEM_ID else ""
            holder[path[-1]] = kind + keyed_digest(key.encode(), "kvfence/name/v1", value)[:32]


def _media(
    parsed: Parsed, fields: dict[str, Any], salt: str, ids: bool
) -> tuple[tuple[Path, str], ...]:
    """Give media parts their ids, and return the URLs that the engine will fetch."""
    urls = []
    for path, rule in parsed.scoped:
        if rule in _MEDIA:
            part = value = fields
            for step in path:
                value = value[step]  # type: ignore[index]
                if type(step) is int:
                    part = value
            content = str(value)
            if fetched := rule is Policy.URL and not is_inline(content):
                urls.append((path, content))
            if ids:
                identify(part, content, salt, fetched=fetched)
    return tuple(urls)
