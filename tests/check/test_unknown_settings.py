"""What rules make of connectors, flags and releases that the catalogue does not have."""

import pytest

from kvfence.check.facts import Event, EventKind, Position, Unresolved
from kvfence.check.rules.helpers.settings import number
from tests.check.inventories import gateway, router, sglang, vllm, worst
from tests.cli.conftest import kvfence  # noqa: F401

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_connector_module_path": None}
OTHER = {"kv_connector": "AcmeConnector"}


def uncached(transfer=None, **rest):
    return vllm(enable_prefix_caching=False, kv_transfer_config=transfer, **rest)


def multi(*parts):
    return {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [*parts]}}


@pytest.mark.parametrize(
    ("verdict", "node"),
    [
        ("pass", uncached(NIXL)),
        ("pass", uncached(multi(NIXL, {"kv_connector": "MooncakeConnector"}))),
        ("pass", uncached("KVTransferConfig(kv_connector=None, kv_connector_module_path=None)")),
        ("pass", uncached(connector="nixl")),
        ("pass", uncached({"kv_connector": "MooncakePullConnector"})),
        ("pass", uncached(enable_extensible_kv_cache=True, cache_aware_admission_window=8)),
        ("pass", uncached(kv_cache_dtype="fp8", cpu_offload_gb="8", enable_acme_cache=False)),
        ("pass", uncached(env={"LMCACHE_SERVICE_HOST": "10.0.0.1", "ENABLE_LMCACHE": "0"})),
        ("pass", sglang(disable_radix_cache=True, hicache_ratio=2.0, context_history_size=4)),
        ("inconclusive", uncached(OTHER)),
        ("inconclusive", uncached(multi(NIXL, OTHER))),
        ("inconclusive", uncached(multi())),
        ("inconclusive", uncached(multi(NIXL, Unresolved("a variable")))),
        ("inconclusive", uncached(NIXL | {"kv_connector_module_path": "acme.kv"})),
        ("inconclusive", uncached(connector=["nixl", "acme"])),
        ("inconclusive", uncached(env={"LMCACHE_CONFIG_FILE": "/etc/lmcache.yaml"})),
        ("inconclusive", uncached(env={"DYN_KVBM_CPU_CACHE_GB": "100"})),
        ("inconclusive", uncached(acme_offload_dir="/kv")),
        ("inconclusive", sglang(disable_radix_cache=True, enable_acme_cache=True)),
        ("inconclusive", sglang("decode", kv_store_url=Unresolved("a variable"))),
        ("fail", uncached(multi(NIXL, {"kv_connector": "OffloadingConnector"}))),
        ("fail", uncached({"kv_connector": "DynamoConnector", "kv_connector_module_path": "k.v"})),
        ("fail", uncached(connector=["kvbm", "nixl"])),
        ("fail", vllm(kv_transfer_config=OTHER)),
    ],
)
def test_only_what_is_known_to_keep_nothing_is_no_cache(verdict, node):
    assert worst("unscoped-prefix-cache", node).verdict == verdict


def test_a_gateway_does_not_vouch_for_an_unknown_tier():
    assert (
        worst("salt-dropped", vllm(kv_transfer_config=OTHER), gateway()).verdict == "inconclusive"
    )
    kept = uncached({"kv_connector": "LMCacheMPConnector"}, env={"LMCACHE_CHUNK_SIZE": "256"})
    assert worst("salt-dropped", kept, gateway()).verdict == "pass"


@pytest.mark.parametrize("release", [None, "9.0.0"])
def test_a_default_that_never_changed_needs_no_version(release):
    assert worst("unscoped-prefix-cache", vllm(version=release)).verdict == "fail"
    hashed = worst("weak-block-hash", vllm(version=release))
    assert (hashed.verdict, "0.11.0" in hashed.untested[0]) == ("pass", True)
    assert worst("deferred-release", sglang("decode", release)).verdict == "inconclusive"


def test_a_release_before_the_catalogue_does_not_take_its_default():
    assert worst("weak-block-hash", vllm(version="0.10.2")).verdict == "inconclusive"


def test_a_router_whose_every_release_drops_the_salt_needs_no_version():
    assert worst("salt-dropped", sglang(), router(version=None)).verdict == "fail"
    unknown = worst("salt-dropped", vllm(), router("smg", None), salted=True)
    assert unknown.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("text", "value"),
    [("64", 64), ("1.5k", 1500), (str(2**53 + 1), 2**53 + 1), ("64.0", None), ("1e3", None)],
)
def test_an_integer_is_read_as_one(text, value):
    found = number(sglang(max_total_tokens=text), "max_total_tokens").value
    assert (found, type(found)) == (value, type(value))


def test_a_bound_that_is_no_integer_does_not_pass():
    node = sglang("prefill", "0.5.21", env={"SGLANG_MOONCAKE_MAX_TRANSFER_BATCH_INDICES": "1e3"})
    assert worst("transfer-batch", node).verdict == "inconclusive"


def test_the_guard_stands_in_for_deferred_release_on_1_0_1():
    line = Position("log", 1, "mode=enforce engine=sglang version=1.0.1 seals=1 quarantine=1")
    off = {"SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE": "0"}
    for events, verdict in (([Event(EventKind.GUARD_ACTIVE, line)], "pass"), ([], "fail")):
        pair = (sglang(r, "1.0.1", env=off, more={"events": events}) for r in ("prefill", "decode"))
        assert worst("deferred-release", *pair).verdict == verdict


def test_an_unknown_version_is_shown_once_and_kept_for_each_rule(kvfence, tmp_path):  # noqa: F811
    launch = "python -m sglang.launch_server --model-path m --disaggregation-mode"
    (tmp_path / "pair.sh").write_text(f"{launch} prefill &\n{launch} decode --port 30001\n")
    cause = "The engine's version is unknown."
    assert " ".join(kvfence("check", tmp_path).out.split()).count(cause) == 1
    found = kvfence("check", tmp_path, "--format=json").json["findings"]
    assert {f["id"] for f in found if f["summary"] == cause} >= {
        "engine-advisory",
        "transfer-batch",
    }
