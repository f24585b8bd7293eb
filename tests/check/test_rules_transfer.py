import pytest

from kvfence.check.facts import Event, EventKind, Position, Unresolved
from kvfence.check.rules.deferred_release import HOLD, SWITCH
from kvfence.check.rules.transfer_batch import BOUND
from tests.check.inventories import AT, GUARD, fact, router, sglang, vllm, worst

NO_ENV, NO_FLAGS, GUARDED = {"all_env": False}, {"all_flags": False}, {"events": [GUARD]}
NIXL, MORI = ({"disaggregation_transfer_backend": name} for name in ("nixl", "mori"))
CHECKSUM = {"disaggregation_enable_kv_checksum": True, "pool": 9, "device": "cuda"}
CANARY = {"kv_canary": "raise", "pool": 9, "device": "cuda"}
ASKED = {"KVFENCE_GUARD": "enforce"}
TIMEOUTS = "sglang:decode_deferred_kv_release_total{outcome=timeout}"
OBSERVING = {"events": [Event(EventKind.GUARD_ACTIVE, Position("log", 1, "mode=observe"))]}


def saw(kind):
    return {"events": [Event(kind, AT)]}


def pair(**both):
    return [sglang("prefill", **both), sglang("decode", **both)]


CASES = {
    "truncated-transfer": [
        ("fail", sglang("prefill", allow_auto_truncate=True)),
        ("pass", sglang("prefill", None)),
        ("inconclusive", sglang("prefill", more=NO_FLAGS)),
        ("inconclusive", sglang("prefill", allow_auto_truncate=Unresolved("a variable"))),
        ("skipped", sglang(allow_auto_truncate=True)),
    ],
    "engine-advisory": [
        ("pass", sglang("decode", "0.5.23+cu130")),
        ("pass", sglang("decode", "1.0.1.post1")),
        ("fail", sglang("decode", "0.5.23rc1")),
        ("fail", sglang("decode", "0.5.23.dev4")),
        ("inconclusive", sglang("decode", "1.0.2")),
        ("inconclusive", sglang("decode", "0.0.0.dev1")),
        ("inconclusive", sglang("decode", None)),
        ("fail", vllm(version="0.30.0.post2")),
        ("pass", vllm(version="0.32.0")),
        ("inconclusive", vllm(version="0.1.dev9+gabc")),
    ],
    "deferred-release": [
        ("fail", sglang("decode", "0.5.19", env={SWITCH: "1"})),
        ("fail", sglang("decode", "0.5.19", more=NO_ENV)),
        ("fail", sglang("prefill", "0.5.20")),
        ("fail", sglang("decode", "0.5.20", env={SWITCH: "1"})),
        ("pass", sglang("decode", "0.5.20", env={SWITCH: "Yes", HOLD: "60"})),
        ("fail", sglang("prefill", "0.5.20", env={SWITCH: "on"})),
        ("pass", sglang("decode", "0.5.23", env={SWITCH: "off"})),
        ("fail", sglang("decode", "1.0.1", env={SWITCH: "off"})),
        ("pass", sglang("decode", "0.5.21")),
        ("fail", sglang("decode", "0.5.21", more=NO_ENV, **MORI)),
        ("pass", sglang("decode", "0.5.22", **MORI)),
        ("fail", sglang("decode", env={HOLD: "2"})),
        ("inconclusive", sglang("decode", env={HOLD: "nan"})),
        ("inconclusive", sglang("decode", more=NO_ENV)),
        ("inconclusive", sglang("decode", None, env={SWITCH: "1", HOLD: "90"})),
        ("fail", sglang("decode", None, env={SWITCH: "0"})),
        ("inconclusive", sglang("decode", "2.0")),
        ("skipped", sglang(version="0.5.19")),
    ],
    "transfer-batch": [
        ("fail", sglang("prefill", "0.5.19", more=NO_ENV)),
        ("fail", sglang("prefill", "0.5.20")),
        ("pass", sglang("prefill", "0.5.20", env={BOUND.name: "1024"})),
        ("inconclusive", sglang("prefill", "0.5.21", more=NO_ENV)),
        ("inconclusive", sglang("prefill", None)),
        ("pass", sglang("prefill", "0.5.22", more=NO_ENV)),
        ("skipped", sglang("prefill", "0.5.20", **NIXL)),
    ],
    "decode-offload": [
        ("fail", sglang("decode", disaggregation_decode_enable_offload_kvcache=True)),
        ("pass", sglang("decode")),
    ],
    "release-timeouts": [
        ("fail", sglang("decode", more=saw(EventKind.RELEASE_TIMEOUT))),
        ("fail", sglang("decode", more={"counters": {TIMEOUTS: fact(1.0)}})),
        ("pass", sglang("decode", more={"counters": {TIMEOUTS: fact(0.0)}})),
        ("pass", sglang("decode", pool=9)),
        ("skipped", sglang("decode")),
    ],
    "kv-checksum": [
        ("pass", *pair(**CHECKSUM)),
        ("pass", *pair(more=GUARDED)),
        ("fail", *pair(more=OBSERVING)),
        ("fail", *pair(env=ASKED)),
        ("fail", sglang("prefill", **CHECKSUM), sglang("decode")),
        ("inconclusive", sglang("prefill", **CHECKSUM)),
        ("inconclusive", *pair(disaggregation_enable_kv_checksum=True)),
        (
            "inconclusive",
            sglang("prefill", tp_size=2, **CHECKSUM),
            sglang("decode", tp_size=4, **CHECKSUM),
        ),
        ("fail", *pair(**CHECKSUM | {"device": "cpu"})),
        ("fail", *pair(**CHECKSUM | {"device": "npu"})),
        ("pass", *pair(version="1.0.1", **CHECKSUM | {"device": "npu"})),
        ("fail", *pair(version="0.5.20", **CHECKSUM)),
        ("fail", *pair(more=saw(EventKind.CHECKSUM_SKIPPED), **CHECKSUM)),
        ("skipped", sglang(), vllm("decode")),
    ],
    "kv-canary": [
        ("pass", sglang(**CANARY)),
        ("pass", sglang(more=GUARDED)),
        ("fail", sglang()),
        ("fail", sglang(version="0.5.12", **CANARY)),
        ("fail", sglang(**CANARY | {"device": "cpu"})),
        ("fail", sglang(model_path="deepseek-ai/DeepSeek-R1", **CANARY)),
        ("pass", sglang(model_path="deepseek-ai/DeepSeek-R1-Distill-Llama-8B", **CANARY)),
        ("inconclusive", sglang(kv_canary="raise")),
        ("skipped", vllm()),
    ],
    "guard-inactive": [
        ("skipped", sglang(pool=9)),
        ("skipped", sglang(version=None)),
        ("pass", sglang(env=ASKED, more=GUARDED)),
        ("pass", vllm(more={"counters": {"kvfence_guard_active{mode=enforce}": fact(1.0)}})),
        ("fail", vllm(more={"counters": {"kvfence_guard_active{mode=enforce}": fact(0.0)}})),
        ("fail", sglang(more=saw(EventKind.GUARD_FAILED))),
        ("fail", sglang(env=ASKED, pool=9)),
        ("fail", sglang(env=ASKED, more=OBSERVING)),
        ("inconclusive", sglang(env=ASKED)),
    ],
    "router-pair-cancel": [
        ("fail", *pair(), router()),
        ("fail", *pair(), router(version=None, mini_lb=True)),
        ("fail", *pair(), router("smg", "1.13.0")),
        ("inconclusive", *pair(), router("smg", "1.14.0")),
        ("inconclusive", *pair(), router("router", None)),
        ("pass", *pair(more=GUARDED), router()),
        ("skipped", *pair()),
        ("skipped", sglang(), router()),
    ],
}


@pytest.mark.parametrize(("rule", "case"), [(r, case) for r in CASES for case in CASES[r]])
def test_verdict(rule, case):
    verdict, *nodes = case
    assert worst(rule, *nodes).verdict == verdict


@pytest.mark.parametrize(
    ("node", "advisory", "affected"),
    [
        (sglang("prefill", "0.5.19"), "sglang-30233", True),
        (sglang("single", "0.5.19"), "sglang-30233", False),
        (sglang("prefill", "0.5.20"), "sglang-30233", False),
        (sglang("prefill", "0.5.21"), "sglang-2026-10-26", True),
        (sglang("prefill", "0.5.22"), "sglang-2026-10-26", False),
        (sglang("prefill", "0.5.22", **NIXL), "sglang-2026-10-26", True),
        (sglang("single", "0.5.13rc1"), "CVE-2026-111392", True),
        (sglang("single", "0.5.12.post1"), "CVE-2026-111392", False),
    ],
)
def test_an_advisory_goes_by_release_mode_and_backend(node, advisory, affected):
    found = worst("engine-advisory", node)
    assert (advisory in found.evidence.get("advisories", ())) is affected
    fixed = "0.5.22" if node.role.value == "single" else "0.5.23"
    assert found.verdict == "pass" or found.evidence["fixed"] == fixed
