"""The HTTP client. It follows no redirect and no proxy variable, and keeps no cookie."""

import asyncio
import io
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from time import perf_counter
from typing import Any

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from kvfence import __version__
from kvfence.catalog import providers
from kvfence.errors import InputError
from kvfence.wire import outgoing, refusals, retries
from kvfence.wire.account import Account
from kvfence.wire.body import StreamCutError, decode, read_body
from kvfence.wire.dialects import MalformedReplyError, dig
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.incoming import ErrorInReply, read_reply, take_refusal
from kvfence.wire.messages import Ending, Reply, Request
from kvfence.wire.proxy import Proxy
from kvfence.wire.retries import MAX_WAIT_SECONDS, RetryPolicy, few_attempts

CONNECT_SECONDS = 10.0
_PROXY_DENIES = "the proxy rejects the credentials, or wants some: check --proxy-auth-env"
_CANNOT_CONNECT = (
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientConnectorError,
    aiohttp.ClientHttpProxyError,
)

Reader = Callable[[aiohttp.ClientResponse, Callable[[], float]], Awaitable[None]]


class Client:
    """Sends requests. Whatever the endpoint does ends as a `Reply`; only cancellation is raised."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        streams: aiohttp.ClientSession,
        endpoint: Endpoint,
        accounts: Sequence[Account],
        proxy: Proxy | None,
    ) -> None:
        for account in accounts:
            if account.endpoint and account.endpoint.origin != endpoint.origin:
                raise InputError(
                    f"account {account.name}: its url must have the same scheme, host and port as"
                    " the URL under audit"
                )
        self._http = http
        self._streams = streams
        self._proxy = proxy
        self._reached = False
        self.preset = providers.named(providers.GENERIC)  # until discovery knows better
        self.endpoint = endpoint
        self.secrets = (*endpoint.secrets, *(s for account in accounts for s in account.secrets))
        self.secrets += proxy.secrets if proxy else ()
        # A 429 holds back every request, not only the one that met it.
        self._quiet_until = 0.0

    async def get(self, account: Account, path: str, timeout: float) -> tuple[Reply, Any]:
        reply, documents = Reply(), []

        async def read(response: aiohttp.ClientResponse, elapsed: Callable[[], float]) -> None:
            documents.append(decode(await read_body(response)))

        url = outgoing.url(account.endpoint or self.endpoint, self.preset, path)
        headers = outgoing.headers(self.preset, account)
        attempt = partial(self._attempt, self._http, url, headers, None, timeout, reply, read)
        await self._retry(reply, attempt, few_attempts)
        reply.error = refusals.scrub(reply.error, self.secrets)
        return reply, dig(documents, 0)

    async def send(
        self,
        account: Account,
        request: Request,
        timeout: float,
        reply: Reply,
        again: RetryPolicy = few_attempts,
    ) -> None:
        """Fill in `reply`, which the caller holds so that it outlives a cancellation."""
        route, preset = request.route, self.preset
        url = outgoing.url(account.endpoint or self.endpoint, preset, route.path, route)
        headers = outgoing.headers(preset, account, request)
        body = outgoing.body(preset, account, request)
        http = self._streams if request.stream else self._http
        read = partial(read_reply, request, reply)
        try:
            await self._retry(
                reply, partial(self._attempt, http, url, headers, body, timeout, reply, read), again
            )
        finally:
            if reply.error:
                error = refusals.scrub(reply.error, self.secrets, request.prompt)
                reply.error = refusals.without_reply(error, reply.text)

    async def _retry(
        self, reply: Reply, attempt: Callable[[], Awaitable[float | None]], again: RetryPolicy
    ) -> None:
        while True:
            while (quiet := self._quiet_until - perf_counter()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(quiet)
            reply.attempts += 1
            wait = await attempt()
            if wait is None or reply.attempts == retries.MAX_ATTEMPTS:
                return
            if wait > MAX_WAIT_SECONDS:
                reply.error = f"Retry-After asks for over {MAX_WAIT_SECONDS:.0f} s: {reply.error}"
                return
            if not again(reply):
                return
            if reply.ending is Ending.THROTTLED:
                self._quiet_until = max(self._quiet_until, perf_counter() + wait)
            reply.start_again()
            await asyncio.sleep(wait)

    async def _attempt(
        self,
        http: aiohttp.ClientSession,
        url: URL,
        headers: CIMultiDict[str],
        body: bytes | None,
        timeout: float,
        reply: Reply,
        read: Reader,
    ) -> float | None:
        """Send once. Returns the seconds to wait, if another attempt could succeed."""
        started, passing = perf_counter(), True
        try:
            async with (
                asyncio.timeout(timeout),
                self._request(http, url, headers, body) as response,
            ):
                reply.status = response.status
                if self._proxy and response.status == 407:
                    reply.ending, reply.error = Ending.UNREACHABLE, _PROXY_DENIES
                    return None
                self._reached = True
                if response.status != 200:
                    take_refusal(response.status, await read_body(response), reply)
                    return _wait_after_refusal(response, reply)
                await read(response, lambda: perf_counter() - started)
                reply.ending = Ending.OK
                return None
        except ErrorInReply as error:
            reply.ending, reply.error, passing = error.ending, str(error), error.passing
        except MalformedReplyError as error:
            reply.ending, reply.error = Ending.BROKEN, str(error)
            passing = isinstance(error, StreamCutError)
        except _CANNOT_CONNECT as error:
            reply.ending, reply.error = Ending.UNREACHABLE, _why_unreachable(error)
            passing = self._reached  # or a mistyped URL would be slow to report
        except TimeoutError:
            reply.ending = Ending.BROKEN if reply.text else Ending.TIMEOUT
            what = "the stream did not end" if reply.text else "no reply"
            reply.error, passing = f"{what} within {timeout:.3g} s", False
        except (aiohttp.ClientError, OSError) as error:
            # The error's own text can quote the URL or raw bytes of the reply.
            reply.ending = Ending.BROKEN
            reply.error = f"the connection broke ({type(error).__name__})"
        finally:
            reply.seconds = perf_counter() - started
        return retries.backoff(reply.attempts) if passing else None

    def _request(
        self, http: aiohttp.ClientSession, url: URL, headers: CIMultiDict[str], body: bytes | None
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        proxy, tunnelled = self._proxy, url.scheme == "https"
        # In a tunnel, the request's own headers reach the endpoint and not the proxy.
        if proxy and not tunnelled:
            headers.update(proxy.headers)
        return http.request(
            "POST" if body else "GET",
            url,
            headers=headers,
            data=io.BytesIO(body) if body else None,
            allow_redirects=False,
            proxy=proxy.url if proxy else None,
            proxy_headers=proxy.headers if proxy and tunnelled else None,
        )


def _why_unreachable(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return _PROXY_DENIES if error.status == 407 else f"the proxy answers HTTP {error.status}"
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return f"the proxy does not answer ({error})"
    return "the connection timed out" if isinstance(error, TimeoutError) else str(error)


def _wait_after_refusal(response: aiohttp.ClientResponse, reply: Reply) -> float | None:
    if not retries.may_pass(response.status) or response.headers.get("X-Should-Retry") == "false":
        return None
    if response.status == 429 and refusals.over_whole_limit(reply.error):
        return None
    asked = refusals.retry_after(response.headers)
    return retries.backoff(reply.attempts) if asked is None else asked


def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": f"kvfence/{__version__}"},
    )


@asynccontextmanager
async def connect(
    endpoint: Endpoint, accounts: Sequence[Account], proxy: Proxy | None = None
) -> AsyncIterator[Client]:
    # Servers drop a connection unannounced when it has been idle for a few seconds, and some do
    # after every stream. Reusing it then would cost a retry, and the trial that it belongs to.
    async with (
        _session(aiohttp.TCPConnector(keepalive_timeout=1.5)) as http,
        _session(aiohttp.TCPConnector(force_close=True)) as streams,
    ):
        yield Client(http, streams, endpoint, accounts, proxy)
