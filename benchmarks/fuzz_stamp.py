"""Fuzz the stamp: pip install atheris; python -m benchmarks.fuzz_stamp -max_total_time=60

The tests use `check` and `SEEDS` too, with no need for atheris.
"""

import importlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

SALT = "5a" * 32
_USER = {"role": "user", "content": "hi"}
_LONG = json.dumps("é\n" * 2**14, ensure_ascii=False).encode()
_FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}}
_IMAGE = {"type": "image_url", "image_url": {"url": "data:,x"}, "uuid": "u"}
_SOURCE = {"type": "image", "source": {"type": "url", "url": "data:,x"}}
SEEDS: dict[str, dict[str, Any]] = {
    "completions": {"model": "m", "prompt": ["a"], "cache_salt": "s", "n": 1, "stream": True},
    "chat": {
        "messages": [{"role": "system", "content": "hi"}, {"role": "user", "content": [_IMAGE]}],
        "tools": [{"type": "function", "function": _FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"enable_thinking": False},
        "extra_key": "k",
        "user": "u",
    },
    "responses": {
        "input": [
            {"role": "developer", "content": [{"type": "input_text", "text": "d"}]},
            {"type": "function_call_output", "id": "fc_1", "output": "o"},
        ],
        "instructions": "hi",
        "tools": [{"type": "function", **_FUNCTION}],
        "previous_response_id": None,
        "text": {"format": {"type": "text"}},
    },
    "messages": {
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            _USER,
            {"role": "user", "content": [{"type": "tool_result", "content": [_SOURCE]}]},
        ],
        "tools": [{"name": "f", "input_schema": {}}],
        "metadata": {"user_id": "u"},
    },
    "embeddings": {"input": [[1, 2]], "user": "u", "lora_path": "mine"},
}


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def check_paths(name: str, body: bytes, marker: bool) -> None:
    """Fail unless the gateway's ways to parse `body` agree, and drop all that has no rule."""
    from kvfence.gateway import stamp
    from kvfence.gateway.refusal import Refusal
    from kvfence.gateway.stamp.dense import pack
    from kvfence.wire.messages import Route

    route, binding = Route(name), stamp.Binding(SALT, ("key",), ("mine",), marker)

    def sent(body: bytes, *, packed: bool = False, **options: Any) -> Any:
        try:
            parsed = stamp.parse(route, body, drop_unknown=True, **options)
            return json.loads(stamp.bind(pack(parsed) if packed else parsed, binding).body)
        except Refusal:
            return None

    plain = sent(body)
    assert sent(body, packed=True) == plain
    for fields in filter(None, (plain, sent(body, observe=True))):
        assert marker or len(fields["cache_salt"]) == len(SALT)
        stamp.parse(route, json.dumps(fields).encode())  # it refuses what should have been removed
    long = body.replace(b'"hi"', _LONG, 2)
    if long != body and (whole := sent(long)) != (kept := sent(long, keep_texts=True)):
        # A number out of range goes unread in a member that a repeated key replaces.
        assert whole is None
        assert sent(json.dumps(json.loads(long)).encode()) == kept


def check(name: str, body: bytes, marker: bool) -> bool:
    """Fail unless `body` is refused or leaves isolated, as `json` reads it. Say if it left."""
    # Imported late, so that atheris can instrument them first.
    from kvfence.gateway import stamp
    from kvfence.gateway.refusal import Refusal
    from kvfence.gateway.stamp.marker import marker_of
    from kvfence.salt import narrow_salt
    from kvfence.wire.messages import Route

    route = Route(name)
    try:
        parsed = stamp.parse(route, body)
        bound = stamp.bind(parsed, stamp.Binding(SALT, ("key",), ("mine",), marker))
    except Refusal as refusal:
        if refusal.status >= 500 or not json.loads(refusal.body(route))["error"]["message"]:
            raise
        return False
    given, sent = json.loads(body), json.loads(bound.body, object_pairs_hook=_unique)
    assert sent == bound.fields
    salt = SALT
    if given.get("cache_salt") or given.get("extra_key"):
        salt = narrow_salt(salt, given.get("cache_salt") or "")
    if given.get("extra_key"):
        salt = narrow_salt(salt, given["extra_key"])
    scopes = {k: v for k, v in sent.items() if "salt" in k.casefold() or k == "extra_key"}
    assert scopes == ({} if marker else {"cache_salt": salt})
    assert "previous_response_id" not in sent
    if marker:
        assert all(text.startswith(marker_of(salt)) for text in _openings(name, sent))
    return True


def _openings(route: str, sent: dict[str, Any]) -> list[str]:
    if route == "completions":
        return [sent["prompt"]] if isinstance(sent["prompt"], str) else list(sent["prompt"])
    if route == "chat":
        system = sent["messages"][0]["content"]
    else:
        system = sent["instructions" if route == "responses" else "system"]
    texts = [system if isinstance(system, str) else system[0]["text"]]
    for tool in (sent.get("tools") or [])[:1]:
        texts.append((tool.get("function") or tool.get("custom") or tool)["description"])
    return texts


def main() -> None:
    atheris = importlib.import_module("atheris")
    with atheris.instrument_imports(include=["kvfence.gateway.stamp"]):
        importlib.import_module("kvfence.gateway.stamp")
    from kvfence.catalog.routes import field_table

    routes = list(SEEDS)

    def one(data: bytes) -> None:
        if data:
            case = routes[data[0] // 2 % len(routes)], data[1:], bool(data[0] % 2)
            check(*case)
            check_paths(*case)

    with tempfile.TemporaryDirectory() as folder:
        corpus, words = Path(folder, "corpus"), Path(folder, "words")
        corpus.mkdir()
        for index in range(2 * len(routes)):
            seed = json.dumps(SEEDS[routes[index // 2]]).encode()
            (corpus / str(index)).write_bytes(bytes([index]) + seed)
        names = {name for route in routes for name in field_table(route).fields}
        values = ("null", "true", "1", "[]", "{}", '\\"x\\"')
        words.write_text("".join(f'"\\"{n}\\":{v},"\n' for n in sorted(names) for v in values))
        atheris.Setup([*sys.argv, f"-dict={words}", str(corpus)], one)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
