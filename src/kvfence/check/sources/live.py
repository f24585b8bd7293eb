"""Running nodes, read with GET alone: no redirect, no proxy setting and no prompt."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import aiohttp
from packaging.version import Version
from yarl import URL

from kvfence import __version__
from kvfence.check.facts import Fact, Node, Origin, Position, Program, Reading, UnreadInput
from kvfence.check.sources.metrics import read_metrics
from kvfence.check.sources.server_info import read_reply
from kvfence.errors import InputError, OutageError
from kvfence.wire.body import read_body
from kvfence.wire.dialects import MalformedReplyError
from kvfence.wire.endpoint import Endpoint

INFO, MODELS, METRICS = "/server_info", "/v1/models", "/metrics"
PATHS = (INFO, "/version", MODELS, "/get_model_info", METRICS)
OLD_INFO = "/get_server_info"  # SGLang's only name for it in early releases, and its routers'
NODES_AT_ONCE = 16

_PATH_AT_END = re.compile(r"/((get_)?(server|model)_info|version|metrics)$")
# As sglang-router 0.3.2 and smg 1.13.0 answer /v1/models.
_ROUTER_OWNERS = {"local": Program.SGLANG_ROUTER, "self_hosted": Program.SMG}
_ROUTER_OWNER = re.compile(rf'"owned_by"\s*:\s*"({"|".join(_ROUTER_OWNERS)})"')
_KEY = re.compile(r"[ -~]+")
ASK_AGAIN = "Check that the node is up and that this is its own URL, then run again."


@dataclass(frozen=True)
class _Answer:
    status: int | None  # None if no whole reply came
    text: str = field(default="", repr=False)
    trouble: str = ""
    keyless: bool = False


def read_urls(urls: Sequence[str], key: str | None, timeout: float) -> Reading:
    """Read live nodes, a view for each reply. `timeout` bounds each request."""
    if key and not _KEY.fullmatch(key):
        raise InputError("the key must be one line of ASCII text")
    endpoints = list(dict.fromkeys(map(_endpoint, urls)))
    whole = Reading(secrets={s for e in endpoints for s in (*e.secrets, key) if s})
    fetched = asyncio.run(_fetch_all(endpoints, key, timeout))
    for endpoint, answers in zip(endpoints, fetched, strict=True):
        whole.absorb(_read_node(endpoint, answers, bool(key)))
    return whole


def _endpoint(url: str) -> Endpoint:
    base = Endpoint.parse(url).base
    return Endpoint(
        base.with_path(_PATH_AT_END.sub("", base.path.rstrip("/"))).with_query(base.query)
    )


async def _fetch_all(
    endpoints: list[Endpoint], key: str | None, timeout: float
) -> list[dict[str, _Answer]]:
    turns = asyncio.Semaphore(NODES_AT_ONCE)
    async with aiohttp.ClientSession(
        # A request's clock must not run while it queues for a connection.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=timeout),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": f"kvfence/{__version__}"},
    ) as http:

        async def fetch(endpoint: Endpoint) -> dict[str, _Answer]:
            async with turns:
                return await _fetch(http, endpoint, key)

        return await asyncio.gather(*map(fetch, endpoints))


async def _fetch(
    http: aiohttp.ClientSession, endpoint: Endpoint, key: str | None
) -> dict[str, _Answer]:
    async def ask(url: URL) -> _Answer:
        if not key:
            return await _get(http, url, None)
        keyed, bare = await asyncio.gather(_get(http, url, key), _get(http, url, None))
        return bare if bare.status == 200 else keyed

    replies = await asyncio.gather(*(ask(endpoint.url(path)) for path in PATHS))
    answers = dict(zip(PATHS, replies, strict=True))
    if answers[INFO].status == 404:
        answers[OLD_INFO] = await ask(endpoint.url(OLD_INFO))
    elif re.match(r'\{\s*"vllm_config"', answers[INFO].text):
        # vLLM's default form leaves out the transfer and cache settings.
        fuller = await ask(endpoint.url(INFO).update_query(config_format="json"))
        answers[INFO] = fuller if fuller.status == 200 else answers[INFO]
    return answers


async def _get(http: aiohttp.ClientSession, url: URL, key: str | None) -> _Answer:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        async with http.get(url, headers=headers, allow_redirects=False) as response:
            body = await read_body(response) if response.status == 200 else b""
            return _Answer(response.status, body.decode(errors="replace"), keyless=not key)
    except MalformedReplyError as error:
        return _Answer(None, trouble=str(error))
    except TimeoutError:
        return _Answer(None, trouble=f"no reply within {http.timeout.total:g} s")
    except aiohttp.ClientSSLError:
        return _Answer(None, trouble="the TLS handshake failed")
    except aiohttp.ClientConnectorError:
        return _Answer(None, trouble="no connection could be made")
    except (aiohttp.ClientError, OSError, ValueError) as error:
        # The error's own text can quote the URL or raw bytes of the reply.
        return _Answer(None, trouble=f"the connection broke ({type(error).__name__})")


def _read_node(endpoint: Endpoint, answers: dict[str, _Answer], has_key: bool) -> Reading:
    url, host, port = str(endpoint), endpoint.base.host or "", endpoint.base.port
    name = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    if all(answer.status is None for answer in answers.values()):
        raise OutageError(f"cannot read {url}: {answers[INFO].trouble}")
    reading = Reading()
    views: dict[str, list[Node]] = {}
    for path, answer in answers.items():
        if answer.status == 200:
            part = (read_metrics if path == METRICS else read_reply)(url + path, answer.text)
            views[path] = part.nodes
            reading.unread += part.unread
            reading.secrets |= part.secrets
    for path in (INFO, OLD_INFO):
        if len(views.get(path, ())) > 1:  # a router's list of workers, which are not at this URL
            reading.nodes += views.pop(path)
    proxy = next((n for nodes in views.values() for n in nodes if not n.is_engine), None)
    if reading.nodes or proxy or _is_router(answers, views):
        # What it passes on from one of its workers would describe that worker as the whole.
        proxy = proxy or Node.router(name, Position(url), Origin.SERVER_INFO)
        if owner := _ROUTER_OWNER.search(answers[MODELS].text):
            proxy.program = _ROUTER_OWNERS[owner[1]]
        views = {path: [replace(proxy, open_routes=[])] for path in views or [INFO]}
    programs = {node.program for nodes in views.values() for node in nodes if node.program}
    for path, nodes in views.items():
        for node in nodes:
            if len(nodes) == 1:  # several are a scrape of other nodes
                node.name, node.url = name, url
                node.program = node.program or (min(programs) if len(programs) == 1 else None)
                if answers[path].keyless and answers[path].status == 200:
                    node.open_routes.append(Fact(path, Position(url + path)))
            reading.nodes.append(node)
    reading.unread += _unread_routes(url, answers, has_key)
    if not reading.nodes and not reading.unread:
        remedy = "Give each engine node's own URL, such as http://HOST:30000."
        problem = f"{url} does not answer as SGLang, vLLM or one of their routers does"
        reading.mark_unread(Position(url), problem, remedy)
    return reading


def _is_router(answers: dict[str, _Answer], views: dict[str, list[Node]]) -> bool:
    if answers[INFO].status != 404:
        return False
    # SGLang has had /server_info since 0.5.9 or earlier, so this reply was passed on.
    passed_on = any(
        node.program is Program.SGLANG
        and node.version
        and Version(node.version.value) >= Version("0.5.9")
        for node in views.get(OLD_INFO, ())
    )
    return passed_on or bool(_ROUTER_OWNER.search(answers[MODELS].text))


def _unread_routes(url: str, answers: dict[str, _Answer], has_key: bool) -> list[UnreadInput]:
    """One for each kind of trouble. A 404 is none, as no program has all of these routes."""
    paths: dict[tuple[str, str], list[str]] = {}
    for path, answer in answers.items():
        if answer.status in (200, 404, 405):
            continue
        problem, remedy = answer.trouble or f"HTTP {answer.status}", ASK_AGAIN
        if answer.status in (401, 403):
            problem += ", the key was refused" if has_key else ", a key is needed"
            remedy = "Name the variable that holds this node's key with --key-env."
        elif answer.status and 300 <= answer.status < 400:
            problem, remedy = "a redirect, which is never followed", "Give the final URL."
        paths.setdefault((problem, remedy), []).append(path)
    return [
        UnreadInput(
            Position(url + some[0]), f"cannot read {', '.join(some)} of {url}: {problem}", remedy
        )
        for (problem, remedy), some in paths.items()
    ]
