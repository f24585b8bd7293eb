"""The stamp against msgspec's decode and encode alone: python -m benchmarks.stamp_cost"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from kvfence.gateway import stamp
from kvfence.wire.messages import Route

BINDING = stamp.Binding("5a" * 32, ("key",))
ROUNDS = 15


def chat(turns: int, words: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": "word " * words}] * turns
    return {"model": "m", "messages": messages, "max_tokens": 16, "stream": True}


def _filled(frame: bytes, unit: bytes) -> Callable[[int], bytes]:
    return lambda size: frame % b",".join([unit] * (size // (len(unit) + 1)))


_STOP = b'{"model":"m","prompt":"x","stop":[%b]}'
_TURNS = b'{"model":"m","messages":[%b]}'
_TOOLS = b'{"model":"m","messages":[],"tools":[{"function":{"name":"f","parameters":[%b]}}]}'
# Bodies of about a given size that cost the most to parse.
DENSE = {
    "nested arrays": (Route.COMPLETIONS, _filled(_STOP, b"[" * 50 + b"]" * 50)),
    "tiny objects": (Route.COMPLETIONS, _filled(_STOP, b'{"a":0}')),
    "floats": (Route.COMPLETIONS, _filled(_STOP, b"1.5e-300")),
    "long integers": (Route.COMPLETIONS, _filled(_STOP, b"9" * 4000)),
    "token ids": (Route.COMPLETIONS, _filled(b'{"model":"m","prompt":[%b]}', b"7")),
    "repeated keys": (Route.COMPLETIONS, _filled(b'{"model":"m","prompt":"x",%b}', b'"k":0')),
    "tiny messages": (Route.CHAT, _filled(_TURNS, b'{"role":"user","content":""}')),
    "tiny parts": (
        Route.CHAT,
        _filled(_TURNS % b'{"role":"user","content":[%b]}', b'{"type":"text","text":""}'),
    ),
    "a tool's schema": (Route.CHAT, _filled(_TOOLS, b'{"type":"string"}')),
}


def seconds(work: Callable[[], object], repeats: int) -> float:
    start = time.thread_time()
    for _ in range(repeats):
        work()
    return (time.thread_time() - start) / repeats


def ours(route: Route, body: bytes) -> object:
    return stamp.bind(stamp.parse(route, body), BINDING)


def floor(body: bytes) -> object:
    return msgspec.json.encode(msgspec.json.decode(body))


def main() -> None:
    cases = {
        "2 KB, 2 messages": (Route.CHAT, chat(2, 200)),
        "2 MB, 1 message": (Route.CHAT, chat(1, 400_000)),
        "2 MB, 1,000 messages": (Route.CHAT, chat(1000, 400)),
        "2 MB, 350,000 token ids": (Route.COMPLETIONS, {"prompt": [12345] * 350_000}),
    }
    for name, (route, fields) in cases.items():
        body = msgspec.json.encode(fields)
        repeats = 2_000_000 // len(body) + 1
        works = (partial(ours, route, body), partial(floor, body))
        rounds = [[seconds(work, repeats) for work in works] for _ in range(ROUNDS)]
        mine, peer = map(min, zip(*rounds, strict=True))
        print(f"{name}: {mine * 1e6:.1f} µs, msgspec {peer * 1e6:.1f} µs, {mine / peer:.2f} times")


if __name__ == "__main__":
    main()
