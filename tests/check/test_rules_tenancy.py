import pytest

from kvfence.check.facts import Fact, Origin, Position, Unresolved
from tests.check.inventories import GUARD, fact, gateway, router, sglang, vllm, worst

PUBLISHED, SECRET = {"published": fact("a port")}, Unresolved("a Secret")
REQUIRED = {"KVFENCE_GUARD_REQUIRE_SALT": "1"}
HEADER = {"KVFENCE_GUARD_SALT_HEADER": "1"}
LMCACHE = {"kv_transfer_config": '{"kv_connector": "LMCacheConnectorV1"}'}
TIER_SALT = {"env": {"KVFENCE_GUARD_CHECKS": "tier_salt"}, "more": {"events": [GUARD]}}


def connector(name, module=None):
    return {"kv_transfer_config": {"kv_connector": name, "kv_connector_module_path": module}}


def live(*routes):
    opened = [fact(route) for route in routes]
    return {"origins": {Origin.MODELS}, "open_routes": opened, "all_flags": False}


CASES = {
    "unscoped-prefix-cache": [
        ("fail", sglang()),
        ("fail", vllm()),
        ("inconclusive", vllm(version="0.9.2")),
        ("fail", vllm(version=None, enable_prefix_caching=True)),
        ("pass", sglang(disable_radix_cache=True)),
        ("pass", sglang("decode")),
        ("fail", sglang("decode", disaggregation_decode_enable_radix_cache=True)),
        (
            "pass",
            vllm(enable_prefix_caching=False, kv_transfer_config={"kv_connector": "NixlConnector"}),
        ),
        ("fail", vllm(enable_prefix_caching=False, **LMCACHE)),
        ("inconclusive", vllm(enable_prefix_caching=False, kv_transfer_config=SECRET)),
        ("pass", sglang(), gateway()),
        ("fail", sglang(more=PUBLISHED), gateway()),
        ("pass", sglang(env=REQUIRED, more={"events": [GUARD]})),
        ("fail", sglang(env=REQUIRED)),
    ],
    "salt-dropped": [
        ("skipped", sglang()),
        ("fail", sglang(), router()),
        ("skipped", sglang(disable_radix_cache=True), router()),
        ("skipped", sglang(), router(mini_lb=True)),
        ("pass", sglang(), router(), gateway()),
        ("pass", sglang(env=HEADER, more={"events": [GUARD]}), router()),
        ("fail", sglang(env=HEADER), router()),
        ("fail", sglang(more={"events": [GUARD]}), router()),
        ("fail", sglang(env=HEADER, more={"events": [GUARD]}), sglang(), router()),
        ("fail", sglang(env=HEADER, more={"events": [GUARD]}), router(version="0.3.1")),
        ("fail", vllm(**LMCACHE), gateway()),
        ("fail", sglang(version="0.5.19", hicache_storage_backend="file")),
        ("pass", sglang(version="0.5.20", hicache_storage_backend="file"), gateway()),
        ("fail", sglang(version="0.5.20", enable_lmcache=True)),
        ("inconclusive", sglang(version=None, enable_lmcache=True)),
        ("fail", sglang(enable_flexkv=True), gateway()),
        ("fail", sglang(radix_cache_backend="flexkv", **TIER_SALT), gateway()),
        ("inconclusive", sglang(radix_cache_backend="ours"), gateway()),
        ("pass", sglang(enable_unified_cache_external_linker=True), gateway()),
        ("pass", sglang(version="0.5.19", hicache_storage_backend="file", **TIER_SALT), gateway()),
        ("fail", sglang(version="0.5.19", hicache_storage_backend="file", env=TIER_SALT["env"])),
        ("fail", sglang(version="0.5.19", hicache_storage_backend="x", more={"events": [GUARD]})),
        ("fail", vllm(**connector("ExampleConnector"))),
        ("pass", vllm(**connector("ExampleConnector"), **TIER_SALT), gateway()),
        ("pass", vllm(**connector("OffloadingConnector")), gateway()),
        ("pass", vllm(kv_offloading_size=4), gateway()),
        ("inconclusive", vllm(version=None, **connector("OffloadingConnector")), gateway()),
        ("inconclusive", vllm(**connector("OffloadingConnector", "ours.kv")), gateway()),
        ("inconclusive", vllm(**connector("OurOffloadingConnector")), gateway()),
        ("pass", vllm(**connector("LMCacheMPConnector", "lmcache.integration.vllm.mp")), gateway()),
    ],
    "weak-block-hash": [
        ("pass", vllm()),
        ("fail", vllm(prefix_caching_hash_algo="xxhash_cbor")),
        ("pass", vllm(prefix_caching_hash_algo="xxhash", enable_prefix_caching=False)),
        ("inconclusive", vllm(version="0.9.2")),
        ("pass", vllm(version=None, prefix_caching_hash_algo="sha256")),
        ("skipped", sglang()),
    ],
    "exposed-route": [
        ("fail", vllm(api_key=SECRET)),
        ("fail", vllm(env={"VLLM_API_KEY": SECRET})),
        ("pass", vllm(api_key=SECRET, host="::1")),
        ("pass", vllm(api_key=SECRET), gateway()),
        ("pass", vllm()),
        ("fail", vllm(more=PUBLISHED), gateway()),
        ("inconclusive", vllm(more=PUBLISHED | {"all_env": False})),
        ("fail", vllm(env={"VLLM_SERVER_DEV_MODE": "2"}), gateway()),
        ("pass", vllm(env={"VLLM_SERVER_DEV_MODE": "0"})),
        ("fail", sglang(api_key=SECRET, host="0.0.0.0")),
        ("pass", sglang(version="1.0.1", api_key=SECRET, host="0.0.0.0")),
        ("fail", sglang(version="1.0.1", api_key=SECRET, host="0.0.0.0", enable_metrics=True)),
        ("inconclusive", sglang(version=None, api_key=SECRET, host="0.0.0.0")),
        ("fail", vllm(more=live("/metrics"))),
        ("pass", vllm(more=live("/metrics", "/v1/models"))),
    ],
    "secret-exposed": [
        ("fail", sglang(admin_api_key="hunter2")),
        ("fail", vllm(api_key=["hunter2"])),
        ("fail", vllm(env={"VLLM_API_KEY": "hunter2"})),
        ("fail", sglang(more={"earlier_runs": [sglang(api_key="hunter2")]})),
        ("pass", sglang(api_key="<redacted>", admin_api_key=None)),
        ("pass", vllm(api_key="***", env={"VLLM_API_KEY": SECRET, "HF_TOKEN": "${TOKEN}"})),
    ],
}


@pytest.mark.parametrize(("rule", "case"), [(r, case) for r in CASES for case in CASES[r]])
def test_verdict(rule, case):
    verdict, *nodes = case
    assert worst(rule, *nodes).verdict == verdict


@pytest.mark.parametrize(
    ("verdict", "nodes"),
    [
        ("pass", [vllm()]),
        ("fail", [vllm(version="0.8.5", enable_prefix_caching=True)]),
        ("fail", [sglang()]),
        ("pass", [sglang(version="1.0.1"), router("smg", "1.13.0")]),
        ("inconclusive", [vllm(), router("router", None)]),
    ],
)
def test_the_operators_salts(verdict, nodes):
    assert worst("unscoped-prefix-cache", *nodes, salted=True).verdict == "pass"
    assert worst("salt-dropped", *nodes, salted=True).verdict == verdict


def test_a_key_is_not_repeated_and_an_env_dump_is_no_exposure():
    key = {"VLLM_API_KEY": Fact("hunter2", Position("f", 7, "VLLM_API_KEY=hunter2", 0, 20))}
    found = worst("secret-exposed", vllm(more={"env": key}))
    assert (found.verdict, found.locations[0].line) == ("fail", 7)
    assert "hunter2" not in repr(found)
    dumped = vllm(more={"env": key, "origins": {Origin.ENVIRONMENT}})
    assert worst("secret-exposed", dumped).verdict == "pass"
