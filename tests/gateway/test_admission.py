"""Limits learnt from mock nodes, and prompts counted against the simulator."""

import json
import socket
import sys
import unicodedata
from contextlib import AsyncExitStack
from functools import partial

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from kvfence.gateway import stamp
from kvfence.gateway.admission import Admitter, sizes
from kvfence.gateway.admission.node_limits import same_host
from kvfence.gateway.http import HttpPool, resolver
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Model, Upstream
from kvfence.sim import SimConfig, running
from kvfence.wire.messages import Route
from kvfence.wire.refusals import context_length_in

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOL = {"type": "function", "function": {"name": "look", "description": "word " * 40}}


Bound = partial(stamp.Bound, body=b"")


def user(content):
    return [{"role": "user", "content": content}]


def text(prompt):
    return Bound(Route.COMPLETIONS, {"prompt": prompt})


def chat(content, **fields):
    return Bound(Route.CHAT, {"messages": user(content), **fields})


def listing(owner, *more):
    base = {"id": "m", "owned_by": owner, "root": "/srv/m", "max_model_len": 2048}
    return {"/v1/models": {"data": [base, *more]}}


def sglang(mode, first_refused, version="0.5.19", pool=8192, ranks=(), **flags):
    info = {"disaggregation_mode": mode, "max_req_input_len": first_refused, "version": version}
    info["internal_states"] = [{"memory_usage": {"token_capacity": size}} for size in ranks]
    return listing("sglang") | {"/server_info": info | {"max_total_num_tokens": pool, **flags}}


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def mock(stack):
    """Serves a dict of paths, which a test may change. A number is a status."""

    async def start(routes, **where):
        async def answer(request):
            reply = routes.get(request.path, 404)
            if callable(reply):
                reply = reply(await request.json())
            if type(reply) is bytes:
                return web.Response(body=reply)
            return web.Response(status=reply) if type(reply) is int else web.json_response(reply)

        app = web.Application()
        app.router.add_route("*", "/{path:.*}", answer)
        server = await stack.enter_async_context(Server(app, **where))
        return str(server.make_url("")).rstrip("/")

    return start


@pytest.fixture
def learn(stack):
    async def start(url, **upstream):
        pool = HttpPool(url)
        admission = Admitter(Upstream(url=url, **upstream), pool, None)
        stack.callback(pool.retire)
        stack.callback(admission.close)
        await admission.refresh()
        return admission

    return start


@pytest.fixture
def sim(stack):
    async def start(**config):
        return (await stack.enter_async_context(running(SimConfig(**config)))).url

    return start


async def refusal(admission, bound, status=400):
    assert not admission.fits_by_size(bound)
    with pytest.raises(Refusal) as caught:
        await admission.admit(bound)
    assert caught.value.status == status
    return caught.value


VLLM = listing("vllm") | {"/version": {"version": "0.33.0"}, "/metrics": "vllm:cache_config_info"}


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


@pytest.mark.parametrize(
    "build",
    [
        lambda n: text(" a" * n),
        lambda n: text([7] * n),
        lambda n: text([[7], [7] * n]),
        lambda n: text(["a", " a" * 400, " a" * n]),
        lambda n: chat(" a" * (n - 4)),
        lambda n: Bound(Route.EMBEDDINGS, {"input": " a" * n}),
        lambda n: Bound(Route.COMPLETIONS, {"prompt": " a" * 300}, history_tokens=n - 300),
    ],
)
async def test_the_limit_is_exact(sim, learn, build):
    admission = await learn(await sim(prefill_pool=505))
    assert await admission.admit(build(505)) == 505
    refused = await refusal(admission, build(506))
    assert (refused.code, context_length_in(refused.message)) == ("context_length_exceeded", 505)


CALL = {"type": "function_call", "call_id": "1", "name": "look", "arguments": '{"at": "x"}'}
RESULT = {"type": "function_call_output", "call_id": "1", "output": "word " * 90}
USE = {"type": "tool_use", "id": "1", "name": "look", "input": {"at": "word " * 90}}


@pytest.mark.parametrize(
    "bound",
    [
        chat("hello", tools=[TOOL]),
        Bound(Route.RESPONSES, {"input": "hello", "instructions": "word " * 90}),
        Bound(Route.RESPONSES, {"input": [*user("hi"), CALL, RESULT], "tools": [TOOL["function"]]}),
        Bound(
            Route.MESSAGES,
            {"system": "word " * 90, "max_tokens": 1, "tools": [TOOL["function"]]}
            | {"messages": [*user("hi"), {"role": "assistant", "content": [USE]}]},
        ),
    ],
)
async def test_no_count_is_below_the_simulators(sim, learn, bound):
    url = await sim()
    admission = await learn(url)
    async with aiohttp.request("POST", url + bound.route.path, json=bound.fields) as reply:
        usage = (await reply.json())["usage"]
    true = usage.get("prompt_tokens") or usage["input_tokens"]
    margin = 0 if bound.route is Route.CHAT else 150
    assert true <= await admission.admit(bound) <= true + margin
    assert admission.upper_bound(bound) >= true


async def test_with_no_way_to_count_only_size_admits(sim, learn):
    admission = await learn(await sim(tokenize=False, prefill_pool=505))
    assert admission.fits_by_size(text("a" * 400))
    assert (await refusal(admission, text("a" * 600))).code == "length_unknown"
    assert await admission.admit(chat("a" * 300)) <= 505
    assert (await refusal(admission, chat("a" * 350))).code == "length_unknown"
    assert (await refusal(admission, text("a" * 99_000))).code == "context_length_exceeded"
    assert (await refusal(admission, text({"a": 1}))).code == "length_unknown"


async def test_a_tokenize_route_is_not_trusted_with_what_it_ignores(mock, learn):
    routes = {"/v1/tokenize": lambda body: {"count": 1 + len(body.get("prompt", "").split())}}
    admission = await learn(await mock(routes), max_input_tokens=505)
    assert await admission.admit(text("a b")) == 3
    assert "messages" in (await refusal(admission, chat("hello"))).detail
    routes["/v1/tokenize"] = lambda b: {"count": len(str(b.get("messages", b)).split())}
    assert await admission.admit(chat("hello")) == 4
    await refusal(admission, chat("hello", tools=[TOOL]))
    routes["/v1/tokenize"] = 500
    assert "HTTP 500" in (await refusal(admission, chat("hello"), 503)).detail


async def test_media_and_unknown_history_need_a_setting_or_a_single_node(sim, mock, learn):
    url = await sim(prefill_pool=505)
    follow_up = Bound(Route.RESPONSES, {"input": "hi"}, history_tokens=None)
    assert "media_tokens" in (await refusal(await learn(url), chat([IMAGE]))).detail
    assert "previous" in (await refusal(await learn(url), follow_up)).message
    assert await (await learn(url, media_tokens=300)).admit(chat([IMAGE])) == 304
    await refusal(await learn(url, media_tokens=300), chat([IMAGE, IMAGE]))
    routes = sglang("null", 506) | {"/tokenize": lambda body: {"count": len(str(body))}}
    single = await learn(await mock(routes))
    assert await single.admit(chat([IMAGE])) < 505
    assert await single.admit(follow_up) < 505


def write_tokenizer(folder, template):
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    cut = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    whole = json.loads(tokenizer.to_str()) | {"truncation": cut}
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    config = {"chat_template": template, "bos_token": {"content": "<s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


TURNS = "{% for m in messages %}{% generation %} {{ m.content }}{% endgeneration %}{% endfor %}"


async def test_a_local_tokenizer_counts_and_never_truncates(mock, learn, tmp_path):
    folder = write_tokenizer(tmp_path, "{{ bos_token }}" + TURNS)
    admission = await learn(await mock({}), max_input_tokens=50, tokenizer=folder)
    assert await admission.admit(chat("a " * 49)) == 50
    await refusal(admission, chat("a " * 50))
    await refusal(admission, text("a " * 51))


async def test_a_local_tokenizer_does_not_decode_a_swarm_of_arguments(mock, learn, tmp_path):
    folder = write_tokenizer(tmp_path, TURNS)
    admission = await learn(await mock({}), max_input_tokens=10**5, tokenizer=folder)

    def called(values):
        call = {"function": {"name": "f", "arguments": str([[]] * values)}}
        return Bound(Route.CHAT, {"messages": [*user("hi"), user("a")[0] | {"tool_calls": [call]}]})

    assert await admission.admit(called(10)) > 0
    assert (await refusal(admission, called(10**5))).code == "length_unknown"


async def test_a_long_hidden_prompt_is_allowed_for(mock, learn, tmp_path):
    folder = write_tokenizer(tmp_path, "rule " * 3000 + TURNS)
    admission = await learn(await mock(listing("x")), max_input_tokens=2900, tokenizer=folder)
    assert (await refusal(admission, chat("hi"))).code == "context_length_exceeded"


async def test_a_bad_tokenizer_or_template_fails_closed(mock, learn, tmp_path):
    url = await mock({})
    missing = await learn(url, max_input_tokens=50, tokenizer=str(tmp_path))
    assert "cannot be loaded" in missing.not_ready
    folder = write_tokenizer(tmp_path, "{{ messages.__class__.__name__ }}")
    unsafe = await learn(url, max_input_tokens=50, tokenizer=folder)
    assert (await refusal(unsafe, chat("hi"))).code == "length_unknown"


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text())
@example("\ufdfa" * 9)
def test_size_bounds_every_spelling_of_text(sample):
    for form in ("NFC", "NFKC", "NFKD"):
        assert sizes.of_text(sample) >= len(unicodedata.normalize(form, sample).encode())


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.recursive(
        st.text() | st.floats(allow_nan=False, allow_infinity=False),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=12,
    )
)
def test_size_bounds_json_written_again(value):
    assert sizes.of_json(value) >= len(json.dumps(value, indent=4))


async def test_every_text_of_a_part_or_item_is_counted(sim, learn):
    admission = await learn(await sim(prefill_pool=505))
    for words, fits in [(9, True), (600, False)]:
        thought = {"type": "thinking", "text": "a", "thinking": " a" * words}
        custom = {"type": "custom_tool_call", "name": "run", "input": " a" * words}
        for bound in [
            Bound(Route.MESSAGES, {"messages": user([thought])}),
            Bound(Route.RESPONSES, {"input": [custom]}),
        ]:
            if fits:
                assert await admission.admit(bound) > words
            else:
                assert (await refusal(admission, bound)).code == "context_length_exceeded"
    assert (await refusal(admission, chat([{"type": "file"}]))).code == "length_unknown"


@pytest.mark.parametrize(("version", "trusted"), [("0.33.0", True), ("0.6.0", False)])
async def test_tools_that_a_known_engines_template_drops_cost_nothing(
    mock, learn, version, trusted
):
    count = {"/tokenize": lambda b: {"count": len(str(b.get("messages", b)).split())}}
    admission = await learn(await mock(VLLM | count | {"/version": {"version": version}}))
    assert (await admission.admit(chat("hello", tools=[{"type": "function"}])) < 100) is trusted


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


async def test_only_the_log_learns_what_the_operator_left_out(mock, learn):
    admission = await learn(await mock(listing("router")), max_input_tokens=500)
    for bound, setting in (text("a" * 600), "tokenizer"), (chat([IMAGE]), "media_tokens"):
        refused = await refusal(admission, bound)
        assert (setting in refused.message, setting in refused.detail) == (False, True)
