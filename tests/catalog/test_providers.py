"""Each preset against a mock in its provider's documented shape, spelt out apart from the data."""

from pathlib import Path

import pytest

from kvfence.catalog import providers
from kvfence.errors import InputError
from kvfence.wire.account import Account
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.messages import Extras, Reply, Request, Route
from tests.wire.helpers import ACCOUNT, fixed
from tests.wire.mock import CHAT, REPLIES, USAGE, discovered, serving

BEARER = {"Authorization": f"Bearer {ACCOUNT.key}"}
NESTED = CHAT | {"usage": USAGE | {"prompt_tokens_details": {"cached_tokens": 1024}}}
ANTHROPIC = {"content": [], "usage": {"input_tokens": 976, "cache_read_input_tokens": 1024}}
WORKERS = "/client/v4/accounts/{}/ai/v1"
FIELD, HEADER = "prompt_cache_key", "x-session-affinity"
# The path, headers that it must get, its reply to a hit, and where it takes a routing key.
SHAPES = {
    "openai": ("/v1/chat/completions", BEARER, fixed(NESTED), {FIELD}),
    "azure": ("/openai/v1/chat/completions", {"api-key": ACCOUNT.key}, fixed(NESTED), {FIELD}),
    "anthropic": (
        "/v1/messages",
        BEARER | {"anthropic-version": "2026-10-21"},
        fixed(ANTHROPIC),
        set(),
    ),
    "gemini": ("/v1beta/openai/chat/completions", BEARER, fixed(NESTED), set()),
    "deepseek": (
        "/v1/chat/completions",
        BEARER,
        fixed(CHAT | {"usage": USAGE | {"prompt_cache_hit_tokens": 1024}}),
        set(),
    ),
    "fireworks": (
        "/inference/v1/chat/completions",
        BEARER,
        fixed(REPLIES[Route.CHAT], headers={"fireworks-cached-prompt-tokens": "1024"}),
        {FIELD, HEADER},
    ),
    "together": (
        "/v1/chat/completions",
        BEARER,
        fixed(CHAT | {"usage": USAGE | {"cached_tokens": 1024}}),
        set(),
    ),
    "openrouter": ("/api/v1/chat/completions", BEARER, fixed(NESTED), {FIELD, "x-session-id"}),
    "workers-ai": (WORKERS.format("a") + "/chat/completions", BEARER, fixed(NESTED), {HEADER}),
    "llama.cpp": (
        "/v1/chat/completions",
        BEARER,
        fixed(REPLIES[Route.CHAT] | {"timings": {"cache_n": 1024}}),
        {FIELD, HEADER},
    ),
    **dict.fromkeys(
        ("vllm", "sglang", "ollama", "generic"),
        ("/v1/chat/completions", BEARER, fixed(NESTED), {FIELD, HEADER}),
    ),
}


@pytest.mark.parametrize("name", providers.presets())
async def test_a_preset_reaches_its_provider_and_reads_a_hit(name):
    path, headers, respond, affinity = SHAPES[name]
    base = WORKERS.format("a") if name == "workers-ai" else ""
    async with (
        serving({path: respond}) as (url, seen),
        discovered(url + base, provider=name, model="m") as found,
    ):
        (profile,), reply = found.profiles.values(), Reply()
        request = Request(profile.route, "m", "hi", 16, extras=Extras(affinity="k"))
        await found.client.send(ACCOUNT, request, 10, reply)
    assert (found.model.provider, reply.prompt_tokens, reply.cached_tokens) == (name, 2000, 1024)
    assert all(r.headers.get(k) == v for r in (seen[0], seen[-1]) for k, v in headers.items())
    assert {
        k for k, v in [*seen[-1].headers.items(), *seen[-1].body.items()] if v == "k"
    } == affinity
    hello = next(r.body for r in seen if r.path == path)
    assert ("temperature" in hello) == (name != "anthropic")
    assert (hello.get("max_completion_tokens") == 16) == (name == "openai")


async def test_deepseek_keeps_routes_outside_its_base():
    paths = {
        Route.COMPLETIONS: "/beta/completions",
        Route.RESPONSES: "/responses",
        Route.MESSAGES: "/anthropic/v1/messages",
    }
    async with (
        serving({path: fixed(REPLIES[route]) for route, path in paths.items()}) as (url, _),
        discovered(f"{url}/v1", provider="deepseek", model="m") as found,
    ):
        assert found.profiles.keys() == paths.keys()


async def test_each_workers_account_uses_its_own_path():
    a, b = (WORKERS.format(name) for name in "ab")
    async with serving({f"{base}/chat/completions": fixed(NESTED) for base in (a, b)}) as (
        url,
        seen,
    ):
        accounts = (ACCOUNT, Account("B", "other", endpoint=Endpoint.parse(url + b)))
        async with discovered(url + a, accounts, provider="workers-ai", model="m"):
            pairs = {(r.path.split("/")[4], r.headers["Authorization"]) for r in seen}
        assert pairs == {("a", BEARER["Authorization"]), ("b", "Bearer other")}
        with pytest.raises(InputError, match="ACCOUNT_ID"):
            async with discovered(url, provider="workers-ai", model="m"):
                pass


@pytest.mark.parametrize(
    ("host", "name"),
    [
        ("EU.api.openai.com.", "openai"),
        ("acme.openai.azure.com", "azure"),
        ("api.together.xyz", "together"),
        ("api.openai.com.example", None),
        ("notopenrouter.ai", None),
    ],
)
def test_a_host_is_recognised_by_its_whole_name(host, name):
    assert providers.by_host(host) == (name and providers.named(name))


def test_an_unknown_name_lists_the_presets():
    with pytest.raises(InputError, match=r"openai, azure, .*generic"):
        providers.named("acme")


@pytest.mark.parametrize("preset", providers.presets().values(), ids=providers.presets())
def test_a_preset_has_sources_and_doubts_only_real_fields(preset):
    assert preset.sources or preset.name == providers.GENERIC
    assert set(preset.unconfirmed) <= set(preset.__struct_fields__)
    assert not preset.hosts or preset.status == "never run live"


def code(*values):
    return ", ".join(f"`{value}`" for value in dict.fromkeys(values) if value)


def tables():
    addresses, caches = [], []
    for p in providers.presets().values():
        key = "Bearer" if p.key_header == "Authorization" else code(p.key_header)
        known_by = code(*p.hosts) or code(*(f"owned_by: {owner}" for owner in p.owned_by))
        doubts = ", ".join(name.replace("_", " ") for name in p.unconfirmed)
        lacks = ", ".join(p.lacks)
        addresses.append((code(p.name), p.status, known_by, code(p.base_path), key, lacks, doubts))
        caches.append(
            (
                code(p.name),
                code(*(f.removeprefix("usage.") for f in p.cached_fields), *p.cached_headers),
                f"{p.smallest_prefix:,}" if p.smallest_prefix else "unknown",
                code(p.affinity_header, *p.affinity_fields.values()),
                code(p.isolation_key),
                code(*p.time_fields, *p.time_headers),
            )
        )
    return ["".join(f"| {' | '.join(row)} |\n" for row in rows) for rows in (addresses, caches)]


@pytest.mark.parametrize("rows", tables(), ids=["addresses", "caches"])
def test_the_docs_keep_in_step(rows):
    page = (Path(__file__).parents[2] / "docs/reference/providers.md").read_text(encoding="utf-8")
    assert f"|\n{rows}\n" in page, f"the page should have these rows:\n{rows}"
