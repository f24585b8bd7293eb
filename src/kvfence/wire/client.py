"""The HTTP client. It follows no redirect and no proxy setting, and keeps no cookie."""

import asyncio
import io
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from time import perf_counter
from typing import Any

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from kvfence import __version__
from kvfence.catalog import providers
from kvfence.errors import InputError
from kvfence.wire import outgoing, refusals, usage
from kvfence.wire.account import Account
from kvfence.wire.body import decode, is_markup, read_body, read_events
from kvfence.wire.dialects import DIALECTS, MalformedReplyError, count, dig
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.messages import Ending, Reply, Request

MAX_ATTEMPTS = 6
MAX_WAIT_SECONDS = 120.0
CONNECT_SECONDS = 10.0
_FIRST_BACKOFF_SECONDS = 0.5

Reader = Callable[[aiohttp.ClientResponse, float], Awaitable[None]]


class Client:
    """Sends requests. Whatever the endpoint does ends as a `Reply`; only cancellation is raised."""

    def __init__(
        self, http: aiohttp.ClientSession, endpoint: Endpoint, accounts: Sequence[Account]
    ) -> None:
        for account in accounts:
            if account.endpoint and account.endpoint.origin != endpoint.origin:
                raise InputError(
                    f"account {account.name}: its url must have the same scheme, host and port as"
                    " the URL under audit"
                )
        self._http = http
        self.preset = providers.named(providers.GENERIC)  # until discovery knows better
        self.endpoint = endpoint
        self.secrets = (*endpoint.secrets, *(s for account in accounts for s in account.secrets))
        # A 429 holds back every request, not only the one that met it.
        self._quiet_until = 0.0

    async def get(self, account: Account, path: str, timeout: float) -> tuple[Reply, Any]:
        reply, documents = Reply(), []

        async def read(response: aiohttp.ClientResponse, started: float) -> None:
            documents.append(decode(await read_body(response)))

        url = outgoing.url(account.endpoint or self.endpoint, self.preset, path)
        headers = outgoing.headers(self.preset, account)
        await self._retry(reply, lambda: self._attempt(url, headers, None, timeout, reply, read))
        reply.error = refusals.scrub(reply.error, self.secrets)
        return reply, dig(documents, 0)

    async def send(self, account: Account, request: Request, timeout: float, reply: Reply) -> None:
        """Fill in `reply`, which the caller holds so that it outlives a cancellation."""
        route, preset = request.route, self.preset
        url = outgoing.url(account.endpoint or self.endpoint, preset, route.path, route)
        headers = outgoing.headers(preset, account, request)
        body = outgoing.body(preset, account, request)
        if request.stream:
            headers["Connection"] = "close"  # llama.cpp drops it after a stream, unannounced

        async def read(response: aiohttp.ClientResponse, started: float) -> None:
            usage.read_headers(response.headers, reply)
            if response.content_type == "text/event-stream":
                await _read_stream(response, request, reply, started)
            else:
                _take(decode(await read_body(response)), DIALECTS[route].read, reply)
            if reply.finish_reason in ("abort", "error"):
                raise MalformedReplyError(f"the reply ended with {reply.finish_reason!r}")

        try:
            await self._retry(
                reply, lambda: self._attempt(url, headers, body, timeout, reply, read)
            )
        finally:
            if reply.error:
                error = refusals.scrub(reply.error, self.secrets, request.prompt)
                reply.error = refusals.without_reply(error, reply.text)

    async def _retry(self, reply: Reply, attempt: Callable[[], Awaitable[float | None]]) -> None:
        while True:
            while (quiet := self._quiet_until - perf_counter()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(quiet)
            reply.attempts += 1
            reply.ending, reply.status, reply.error = Ending.CANCELLED, None, ""
            wait = await attempt()
            if reply.status != 429 or reply.attempts == MAX_ATTEMPTS:
                return
            if wait is None:
                wait = _FIRST_BACKOFF_SECONDS * 2 ** (reply.attempts - 1)
            if wait > MAX_WAIT_SECONDS:
                reply.error = f"Retry-After asks for over {MAX_WAIT_SECONDS:.0f} s: {reply.error}"
                return
            self._quiet_until = max(self._quiet_until, perf_counter() + wait)

    async def _attempt(
        self,
        url: URL,
        headers: CIMultiDict[str],
        body: bytes | None,
        timeout: float,
        reply: Reply,
        read: Reader,
    ) -> float | None:
        """Send once. Returns the wait that the endpoint asks for, if any."""
        started = perf_counter()
        try:
            async with (
                asyncio.timeout(timeout),
                self._http.request(
                    "POST" if body else "GET",
                    url,
                    headers=headers,
                    data=io.BytesIO(body) if body else None,
                    allow_redirects=False,
                ) as response,
            ):
                reply.status = response.status
                if response.status != 200:
                    _take_refusal(response.status, await read_body(response), reply)
                    return refusals.retry_after(response.headers)
                await read(response, started)
                reply.ending = Ending.OK
        except _ErrorInReply as error:
            reply.ending, reply.error = error.ending, str(error)
        except MalformedReplyError as error:
            reply.ending, reply.error = Ending.BROKEN, str(error)
        except aiohttp.ConnectionTimeoutError:
            reply.ending, reply.error = Ending.UNREACHABLE, "the connection timed out"
        except aiohttp.ClientConnectorError as error:
            reply.ending, reply.error = Ending.UNREACHABLE, str(error)
        except TimeoutError:
            reply.ending = Ending.BROKEN if reply.text else Ending.TIMEOUT
            what = "the stream did not end" if reply.text else "no reply"
            reply.error = f"{what} within {timeout:.3g} s"
        except (aiohttp.ClientError, OSError) as error:
            # The error's own text can quote the URL or raw bytes of the reply.
            reply.ending = Ending.BROKEN
            reply.error = f"the connection broke ({type(error).__name__})"
        finally:
            reply.seconds = perf_counter() - started
        return None


class _ErrorInReply(Exception):
    """An error that came with HTTP 200, as it must once a stream has begun."""

    def __init__(self, document: dict[str, Any], after_text: bool) -> None:
        super().__init__(refusals.message_in(document))
        status = count(dig(document, "error", "code")) or count(document.get("code"))
        status = status or refusals.status_of_type(dig(document, "error", "type"))
        self.ending = refusals.ending_of(status) if status and not after_text else Ending.BROKEN


def _take(document: object, read: Callable[[dict[str, Any], Reply], None], reply: Reply) -> None:
    if not isinstance(document, dict):
        raise MalformedReplyError("the reply is not a JSON object")
    if document.get("error") or "error" in (document.get("object"), document.get("type")):
        raise _ErrorInReply(document, after_text=bool(reply.text))
    if dig(document, "response", "error"):
        raise _ErrorInReply(document["response"], after_text=bool(reply.text))
    read(document, reply)
    usage.read_document(document, reply)


def _take_refusal(status: int, body: bytes, reply: Reply) -> None:
    reply.ending, reply.error = refusals.ending_of(status), refusals.message_of(body)
    if 300 <= status < 400:
        reply.error = "a redirect, which is never followed: give the final URL"
    elif reply.ending is Ending.REFUSED and status != 413 and is_markup(body):
        reply.ending = Ending.BROKEN  # a proxy's page says nothing of what the engine would do


async def _read_stream(
    response: aiohttp.ClientResponse, request: Request, reply: Reply, started: float
) -> None:
    most_characters = min(2**20, 4096 + 256 * request.max_tokens)
    async for data in read_events(response):
        if data == b"[DONE]":
            if reply.text or reply.finish_reason:
                return
            break
        _take(decode(data), DIALECTS[request.route].read_event, reply)
        if reply.text and reply.first_token_seconds is None:
            reply.first_token_seconds = perf_counter() - started
        if len(reply.text) > most_characters:
            raise MalformedReplyError("the stream goes on far past max_tokens")
    if not reply.finish_reason:
        raise MalformedReplyError("the stream stopped before its end")


@asynccontextmanager
async def connect(endpoint: Endpoint, accounts: Sequence[Account]) -> AsyncIterator[Client]:
    async with aiohttp.ClientSession(
        # Servers drop idle connections after a few seconds; reusing one then would look broken.
        connector=aiohttp.TCPConnector(keepalive_timeout=1.5),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": f"kvfence/{__version__}"},
    ) as http:
        yield Client(http, endpoint, accounts)
