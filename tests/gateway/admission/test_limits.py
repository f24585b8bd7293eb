"""Limits learnt from mock nodes."""

import socket
import sys

import pytest

from kvfence.gateway.admission.node_limits import same_host
from kvfence.gateway.http import resolver
from kvfence.gateway.settings import Model
from kvfence.wire.messages import Route
from tests.gateway.admission.examples import VLLM, Bound, listing, refusal, sglang, text


@pytest.mark.parametrize(
    ("routes", "limit"),
    [
        (sglang("null", 506), 505),
        (sglang("null", 506, "1.0.1"), 506),
        (sglang("null", 506, "unknown"), 505),
        (listing("sglang") | {"/get_server_info": sglang("null", 506)["/server_info"]}, 505),
        (sglang("null", 506, pool=512, page_size=1), 505),
        (sglang("null", 506, pool=512, page_size=64), 384),
        (sglang("null", 2042, pool=1536, page_size=64, dcp_size=2), 2041),
        (VLLM, 2047),
        (listing("llamacpp") | {"/props": {"default_generation_settings": {"n_ctx": 99}}}, 98),
        (sglang("prefill", 506), None),
        (sglang("decode", 506), None),
        (listing("local"), None),
        (listing("self_hosted") | {"/get_server_info": sglang("null", 506)["/server_info"]}, None),
        (listing("vllm"), None),
        (VLLM | {"/workers": {"workers": []}}, None),
        (VLLM | {"/metrics": "vllm:nixl_xfer_time_seconds"}, None),
    ],
)
async def test_a_url_gives_a_limit_only_if_it_is_one_whole_engine(mock, learn, routes, limit):
    admission = await learn(await mock(routes))
    assert (admission.limit, admission.single_node) == (limit, limit is not None)
    assert "max_input_tokens" in admission.not_ready if limit is None else not admission.not_ready


@pytest.mark.parametrize(
    ("nodes", "configured", "limit"),
    [
        ([sglang("prefill", 506), sglang("decode", 2042)], None, 505),
        ([sglang("prefill", 1018, pool=1024, page_size=64), sglang("decode", 2042)], None, 896),
        ([sglang("prefill", 2042, page_size=64), sglang("decode", 2042)], None, 2041),
        ([sglang("prefill", 506), sglang("decode", 2042)], 400, 400),
        ([sglang("prefill", 506), sglang("decode", 2042)], 900, 505),
        ([sglang("prefill", 2042), sglang("decode", 2042, pool=2048)], None, 1536),
        ([sglang("prefill", 506, pool=512, ranks=(512, 300)), sglang("decode", 2042)], None, 293),
        ([sglang("prefill", 2042, ranks=(8192, 4096)), sglang("decode", 2042)], None, 2041),
        ([sglang("prefill", 2042), sglang("decode", 2042, ranks=(8192, 2500))], None, 1981),
        ([sglang("prefill", 506), sglang("prefill", 506)], None, None),
        ([sglang("decode", 506)], None, None),
        ([sglang("prefill", 506), {"/v1/models": 503}], None, None),
        ([sglang("prefill", 506), {"/v1/models": 503}], 900, 505),
    ],
)
@pytest.mark.parametrize("listed_by_router", [False, True])
async def test_the_smallest_node_decides(mock, learn, nodes, configured, limit, listed_by_router):
    urls = tuple([await mock(node) for node in nodes])
    router = await mock(listing("local") | {"/workers": {"workers": [{"url": u} for u in urls]}})
    given = () if listed_by_router else urls
    admission = await learn(router, nodes=given, max_input_tokens=configured)
    limit = None if listed_by_router and not configured else limit
    assert (admission.limit, admission.single_node) == (limit, False)


async def test_the_reason_that_tenants_are_given_holds_no_address_or_path(mock, learn, tmp_path):
    nodes = await mock(sglang("prefill", 506)), await mock({"/v1/models": 503})
    silent = (await learn(await mock({}), nodes=nodes)).not_ready
    assert ("nodes[1]" in silent, "127.0.0.1" in silent) == (True, False)
    missing = (await learn(await mock({}), max_input_tokens=9, tokenizer=str(tmp_path))).not_ready
    assert ("tokenizer.json" in missing, str(tmp_path) in missing) == (True, False)


async def test_pages_in_place_of_json_teach_no_limit_and_count_nothing(mock, learn):
    pages = dict.fromkeys(("/v1/models", "/workers", "/server_info", "/tokenize"), b"<html>")
    admission = await learn(await mock(pages), max_input_tokens=9)
    assert (await refusal(admission, text("a" * 20))).code == "length_unknown"


@pytest.fixture
def dead():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize(("healthy", "limit"), [(None, 505), (False, 505), (True, None)])
async def test_a_dead_node_is_left_out_unless_the_router_uses_it(mock, learn, dead, healthy, limit):
    urls = await mock(sglang("prefill", 506)), dead, await mock(sglang("decode", 2042))
    workers = [{"url": url, "is_healthy": url != dead or healthy} for url in urls]
    router = {} if healthy is None else {"/workers": {"workers": workers}}
    admission = await learn(await mock(listing("local") | router), nodes=urls)
    for _ in range(2):
        assert (admission.limit, admission.silent_nodes) == (limit, 1)
        assert bool(admission.not_ready) == (limit is None)
        await admission.refresh()


@pytest.mark.parametrize(("status", "limit"), [(503, 505), (401, None)])
async def test_a_node_that_is_alive_but_unread_is_not_left_out(mock, learn, status, limit):
    late = {"/v1/models": status}
    urls = [await mock(node) for node in (sglang("prefill", 506), sglang("decode", 2042), late)]
    admission = await learn(await mock(listing("local")), nodes=tuple(urls))
    assert admission.limit is None
    await admission.refresh()
    assert admission.limit == limit
    late |= sglang("prefill", 300)
    await admission.refresh()
    assert admission.limit == 299


async def test_a_router_with_no_healthy_worker_is_down(mock, learn, dead):
    worker = {"url": dead, "is_healthy": False}
    router = await mock(listing("local") | {"/workers": {"workers": [worker]}})
    admission = await learn(router, max_input_tokens=9)
    assert admission.down
    worker["is_healthy"] = True
    await admission.refresh()
    assert not admission.not_ready


@pytest.mark.skipif(sys.platform != "linux", reason="it needs several loopback addresses")
async def test_a_name_stands_for_a_node_at_each_address(mock, learn, monkeypatch):
    async def look_up(host):
        if not found:
            raise socket.gaierror
        return found

    monkeypatch.setattr(resolver, "look_up", look_up)
    port = int((await mock(sglang("prefill", 506))).rpartition(":")[2])
    await mock(sglang("decode", 2042), host="127.0.0.2", port=port)
    await mock(sglang("prefill", 300), host="127.0.0.3", port=port)
    found = ["127.0.0.1", "127.0.0.2"]
    admission = await learn(await mock(listing("local")), nodes=(f"http://nodes.test:{port}",))
    assert admission.limit == 505
    for last, limit in [((1, 2, 3), 299), ((), 299), ((1, 2), 505), ((1,), None)]:
        found = [f"127.0.0.{n}" for n in last]
        await admission.refresh()
        assert admission.limit == limit


async def test_a_limit_falls_at_once_and_rises_only_when_every_node_answers(mock, learn):
    prefill, decode = sglang("prefill", 506), sglang("decode", 2042)
    admission = await learn(await mock({}), nodes=(await mock(prefill), await mock(decode)))
    decode["/server_info"] = 503
    for first_refused, limit in [(900, 505), (300, 299), (900, 299)]:
        prefill |= sglang("prefill", first_refused)
        await admission.refresh()
        assert admission.limit == limit
    decode |= sglang("decode", 2042)
    await admission.refresh()
    assert admission.limit == 899


@pytest.mark.parametrize(
    ("router", "worker", "near"),
    [
        ("http://localhost:1", "http://127.0.0.1:2", True),
        ("http://a.test:1", "http://a.test:2", True),
        ("http://a.test:1", "http://b.test:2", False),
        ("http://a.test:1", "http://127.0.0.1:2", False),
        ("https://a.test", "http://a.test:2", False),
        ("http://a.test:1", "grpc://a.test:2", False),
        ("http://a.test:1", "http://a.test:2/admin", False),
        ("http://a.test:1", "http://a.test:99999", False),
    ],
)
def test_only_workers_on_the_routers_host_are_asked(router, worker, near):
    assert same_host(router, worker) is near


async def test_models_show_the_limit_and_no_path(mock, learn):
    routes = sglang("null", 506) | listing("sglang", {"id": "lora", "parent": "m"})
    admission = await learn(await mock(routes))
    assert list(admission.models) == ["m"]
    assert admission.models["m"]["max_model_len"] == 505
    assert "/srv" not in str(admission.models)
    assert admission.adapters == {"lora": "m"}
    assert not admission.serves("other")


async def test_what_must_answer_when_the_limit_is_configured(mock, learn):
    silent = await mock({"/v1/models": 503, "/workers": 503})
    assert not (await learn(silent, max_input_tokens=9, models=("m",))).not_ready
    assert "`models`" in (await learn(silent, max_input_tokens=9)).not_ready
    unlisted = await learn(await mock({}), max_input_tokens=9)
    assert not unlisted.not_ready
    assert unlisted.serves("any")


async def test_each_model_has_its_own_limit(mock, learn):
    def cards(*names):
        return {"/v1/models": {"data": [{"id": name, "owned_by": "sglang"} for name in names]}}

    halves = [("small", "prefill", 101), ("small", "decode", 901), ("large", "prefill", 501)]
    halves += [("large", "decode", 901), ("half", "decode", 901)]
    nodes = [await mock(sglang(mode, size) | cards(name)) for name, mode, size in halves]
    router = await mock(cards("small", "large", "half"))

    async def limits(**settings):
        admission = await learn(router, nodes=tuple(nodes), **settings)
        return admission, [card["max_model_len"] for card in admission.models.values()]

    admission, learnt = await limits()
    assert learnt == [100, 500, 100]
    for name, fits in ("large", True), ("large:adapter", True), ("small", False), (None, False):
        bound = Bound(Route.COMPLETIONS, {"model": name, "prompt": [1] * 500})
        assert admission.fits_by_size(bound) is fits
    assert "is 100 tokens" in (await refusal(admission, bound)).message
    own = Model(name="small", max_input_tokens=999), Model(name="large", max_input_tokens=300)
    assert (await limits(max_input_tokens=50, model=own))[1] == [100, 300, 50]
