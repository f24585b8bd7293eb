"""Media ids and media URLs. Each URL is only a string: names go to a stub, and none is fetched."""

import asyncio
import copy
import json
import socket
import threading
from functools import partial

import pytest

from kvfence.errors import InputError
from kvfence.gateway import config, media_hosts, stamp
from kvfence.gateway.backend import Backend
from kvfence.gateway.media_hosts import MediaHosts
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Upstream
from kvfence.wire.messages import Route
from tests.gateway import rig
from tests.gateway.rig import CHAT, SECRET, UNPROVEN

NAMES = {
    "cdn.example.com": ["8.8.8.8", "2606:4700::1"],
    "inside.example.com": ["10.0.7.4"],
    "mixed.example.com": ["8.8.8.8", "127.0.0.1"],
    "mapped.example.com": ["::ffff:169.254.169.254"],
    "engine.example.com": ["9.9.9.9"],
    "alias.example.com": ["9.9.9.9"],
}
REFUSED = r"""
    127.0.0.1 127.0.0.1. 127.1 0 0.0.0.0 2130706433 0x7f000001 0x7f.1 0177.0.0.1 8.8.8.010 1.0X7F
    localhost LOCALHOST. a.localhost router:30000 a.svc a.cluster.local metadata.google.internal
    10.0.0.1 172.16.0.1 192.168.0.1 169.254.169.254 100.100.100.200 168.63.129.16 192.0.0.192
    224.0.0.1 255.255.255.255 [::1] [::] [::ffff:127.0.0.1] [::ffff:7f00:1] [::127.0.0.1] [fe80::1]
    [fe80::1%25eth0] [fd00:ec2::254] [fec0::1] [64:ff9b::7f00:1] [2002:7f00:1::] [ff02::1]
    cdn.example.com@127.0.0.1 127.0.0.1\@cdn.example.com 127.0.0.1#@cdn.example.com
    cdn.example.com:80@10.0.0.1 %31%32%37.0.0.1 ①②⑦.0.0.1 127。0。0。1 /127.0.0.1
    inside.example.com mixed.example.com mapped.example.com unknown.example.com
    engine.example.com alias.example.com 9.9.9.9 [2606:4700::9]:30000
""".split()  # noqa: SIM905


def resolve(name):
    if name not in NAMES:
        raise socket.gaierror
    return NAMES[name]


def hosts(resolver=resolve, **settings):
    nodes = ("http://[2606:4700::9]:1",)
    return MediaHosts(Upstream(url="http://engine.example.com", nodes=nodes, **settings), resolver)


async def allowed(policy, host, tenant="acme"):
    try:
        await policy.check([(("url",), f"http://{host}/a.png")], tenant)
    except Refusal as refusal:
        assert (refusal.status, refusal.code) == (400, "media_url_refused")  # noqa: PT017
        return False
    return True


@pytest.mark.parametrize("host", [*REFUSED, "cdn.example.com\t.x", "8.8.8.8\n", ""])
async def test_the_engines_own_machine_and_network_are_refused(host):
    assert not await allowed(hosts(), host)


@pytest.mark.parametrize("host", ["CDN.example.com.:8443", "8.8.8.8", "[2606:4700::1]"])
async def test_a_public_host_is_allowed(host):
    assert await allowed(hosts(), host)


@pytest.mark.parametrize(
    ("listed", "yes", "no"),
    [
        (["inside.example.com"], ["inside.example.com"], ["cdn.example.com", "10.0.7.4"]),
        (["*.example.com"], ["a.b.example.com"], ["badexample.com", "a.example.com.evil.org"]),
        (["10.0.7.0/24"], ["10.0.7.9", "inside.example.com"], ["10.0.8.1", "unknown.example.com"]),
        (["*", "store"], ["store:9000", "cdn.example.com"], ["router", "store@10.0.0.1"]),
        ([], [], ["cdn.example.com", "8.8.8.8"]),
    ],
)
async def test_the_operator_lists_what_is_allowed(listed, yes, no):
    policy = hosts(media_hosts=tuple(listed))
    assert [host for host in yes + no if await allowed(policy, host)] == yes


async def test_one_tenants_slow_names_hold_up_no_other(monkeypatch):
    monkeypatch.setattr(media_hosts, "_SECONDS", 0.5)
    ended = threading.Event()
    policy = hosts(lambda name: resolve(name) if name in NAMES else ended.wait() and [])
    try:
        slow = await asyncio.gather(*(allowed(policy, f"n{n}.example.com") for n in range(64)))
        monkeypatch.undo()
        assert not any(slow)
        assert await allowed(policy, "cdn.example.com", "globex")
    finally:
        ended.set()


@pytest.mark.parametrize("entry", ["https://cdn.example.com", "cdn.example.com:80", "10.0.0.256"])
def test_a_bad_entry_is_named(tmp_path, monkeypatch, entry):
    monkeypatch.setenv("KVFENCE_SECRET", SECRET)
    path = tmp_path / "kvfence.toml"
    path.write_text(rig.configuration({"http://engine": f'media_hosts = ["{entry}"]'}))
    with pytest.raises(InputError, match="media_hosts"):
        config.load(path)


def image(url, **more):
    return {"type": "image_url", "image_url": {"url": url}, **more}


def turn(part):
    return [{"role": "user", "content": [part]}]


def id_of(part, salt="a"):
    parsed = stamp.parse(Route.CHAT, json.dumps({"messages": turn(part)}).encode())
    before = copy.deepcopy(parsed.fields)
    bound = stamp.bind(parsed, stamp.Binding(salt, (), media_ids=True))
    assert parsed.fields == before
    return json.loads(bound.body)["messages"][0]["content"][0]["uuid"]


@pytest.mark.parametrize(
    "part",
    [
        image,
        lambda data: {"type": "video_url", "video_url": {"url": data}},
        lambda data: {"type": "audio_url", "audio_url": {"url": data}},
        lambda data: {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}},
    ],
)
def test_an_id_depends_on_the_salt_and_the_content_alone(part):
    one, two = part("data:,one"), part("data:,two")
    assert id_of(one) == id_of(one) == id_of(one | {"uuid": id_of(one, "b")})
    assert len({id_of(one), id_of(one, "b"), id_of(two)}) == 3


def test_a_urls_id_is_reused_only_on_the_callers_word():
    url = "https://cdn.example.com/now.png"
    assert id_of(image(url)) != id_of(image(url))
    named = image(url, uuid="v1")
    assert id_of(named) == id_of(named)
    others = id_of(named, "b"), id_of(image(url, uuid="v2")), id_of(image(url + "2", uuid="v1"))
    assert id_of(named) not in others


@pytest.mark.parametrize(
    ("route", "field", "part"),
    [
        (Route.CHAT, "messages", image),
        (Route.RESPONSES, "input", lambda url: {"type": "input_image", "image_url": url}),
        (Route.RESPONSES, "input", lambda url: {"type": "input_file", "file_url": url}),
        (
            Route.MESSAGES,
            "messages",
            lambda u: {"type": "image", "source": {"type": "url", "url": u}},
        ),
    ],
)
def test_every_routes_urls_are_found(route, field, part):
    def urls(url):
        parsed = stamp.parse(route, json.dumps({field: turn(part(url))}).encode())
        return [url for _, url in stamp.bind(parsed, stamp.Binding("a", ())).media_urls]

    assert (urls("http://a.example.com"), urls("data:,")) == (["http://a.example.com"], [])
    for url in ("file:///etc/hosts", "/etc/hosts", " http://a.example.com", "ftp://a.example.com"):
        with pytest.raises(Refusal):
            urls(url)


@pytest.mark.parametrize(("setting", "ids"), [("media_ids = true", 2), ("media_ids = false", 0)])
async def test_the_gateway_applies_both(tmp_path, monkeypatch, setting, ids):
    monkeypatch.setenv("KVFENCE_SECRET", SECRET)
    upstream = {}, f"{UNPROVEN}\nmax_input_tokens = 2000\nmedia_tokens = 10\n{setting}"
    async with rig.gateway(tmp_path, upstream) as g:
        ask = partial(g.ask, CHAT)
        status, reply = await ask(messages=turn(image(f"{g.sims[0].url}/a.png")))
        assert (status, reply["error"]["code"], g.seen[0]) == (400, "media_url_refused", [])
        for tenant in ("acme", "globex", "acme"):
            await ask(tenant=tenant, messages=turn(image("data:,")))
        sent = [body["messages"][0]["content"][0].get("uuid") for _, body in g.seen[0]]
        assert (len(sent), len(set(sent) - {None})) == (3, ids)


@pytest.mark.parametrize(
    ("owner", "isolation", "takes"),
    [
        ("vllm", "salt", True),
        ("vllm", "marker", True),
        ("sglang", "salt", False),
        ("a router", "salt", True),
        ("a provider", "marker", False),
    ],
)
async def test_ids_go_only_where_they_may_be_taken(owner, isolation, takes):
    backend = Backend(Upstream(url="http://engine", isolation=isolation), None, print)
    backend.admission.models = {"m": {"owned_by": owner}}
    assert backend.takes_media_ids("m") is takes
