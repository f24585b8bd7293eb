"""One request to /v1/completions, which can hang up part of the way."""

import json
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from lab.errors import LabError


@dataclass(frozen=True)
class Call:
    prompt: str
    salt: str
    tokens: int
    stream: bool = False
    abort: bool = False
    abort_after: float | None = None
    """Seconds from sending. With None, an abort waits for the first token."""


@dataclass
class Reply:
    outcome: str
    """`ok`, `aborted`, `refused` (by the guard), `timeout` or `error`."""
    text: str = ""
    tokens: int = 0
    cached_tokens: int = 0
    seconds: float = 0.0
    error: str = ""


def get(url: str, path: str) -> str:
    try:
        with closing(HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            if response.status != 200:
                raise LabError(f"{url}{path} gave HTTP {response.status}")
            return response.read().decode(errors="replace")
    except (OSError, HTTPException) as error:
        raise LabError(f"{url}{path} did not answer: {error}") from error


def model_name(url: str) -> str:
    return str(json.loads(get(url, "/v1/models"))["data"][0]["id"])


def complete(url: str, model: str, call: Call, timeout: float) -> Reply:
    body = {
        "model": model,
        "prompt": call.prompt,
        "cache_salt": call.salt,
        "max_tokens": call.tokens,
        "temperature": 0,
        "ignore_eos": True,
        **({"stream": True, "stream_options": {"include_usage": True}} if call.stream else {}),
    }
    start, headers = time.monotonic(), {"Content-Type": "application/json"}
    try:
        with closing(HTTPConnection(urlsplit(url).netloc, timeout=timeout)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            if call.abort and call.abort_after is not None:
                time.sleep(call.abort_after)
                return Reply("aborted")
            with connection.getresponse() as response:
                reply = _read(response, call, start + timeout)
    except TimeoutError:
        return Reply("timeout", error=f"no end in {timeout} s")
    except (OSError, HTTPException, ValueError) as error:
        return Reply("error", error=repr(error))
    reply.seconds = time.monotonic() - start
    return reply


def _read(response: HTTPResponse, call: Call, deadline: float) -> Reply:
    if response.status != 200:
        return _failure(f"HTTP {response.status}: {response.read().decode(errors='replace')}")
    reply, finish = Reply("ok"), None
    for event in _events(response, deadline) if call.stream else [json.load(response)]:
        if "choices" not in event:  # a stream's status is sent before its error is known
            return _failure(json.dumps(event))
        for choice in event["choices"]:
            reply.text += choice.get("text") or ""
            finish = choice.get("finish_reason") or finish
        if finish not in (None, "length", "stop"):
            return _failure(json.dumps(event))
        if call.abort:
            return Reply("aborted")
        if usage := event.get("usage"):
            reply.tokens = usage["completion_tokens"]
            details = usage.get("prompt_tokens_details") or {}
            reply.cached_tokens = details.get("cached_tokens") or 0
    return reply if finish else _failure("the reply ended with no finish_reason")


def _events(response: HTTPResponse, deadline: float) -> Iterator[dict[str, Any]]:
    for line in response:
        if time.monotonic() > deadline:
            raise TimeoutError
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            yield json.loads(data)


def _failure(text: str) -> Reply:
    return Reply("refused" if "kvfence guard" in text else "error", error=text[:300])
