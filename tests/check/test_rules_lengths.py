import pytest

from kvfence.check.facts import Event, EventKind, Origin
from kvfence.check.rules.helpers.pool import effective_pool
from tests.check.inventories import AT, GUARD, fact, findings, gateway, sglang, vllm, worst

POOL, PAST = "pool-below-context", "past-exposure"


@pytest.mark.parametrize(
    ("role", "version", "severity"),
    [
        ("prefill", "0.5.19", "critical"),
        ("prefill", "0.5.19.post1", "critical"),
        ("prefill", "0.5.20rc1", "critical"),
        ("prefill", None, "critical"),
        ("prefill", "0.5.20", "high"),
        ("single", "0.5.19", "low"),
    ],
)
def test_the_incidents_figures_fail(role, version, severity):
    [found] = findings(POOL, sglang(role, version, pool=681_280, context=1_048_576))
    assert (found.verdict, found.severity) == ("fail", severity)
    assert "admits 681,273 tokens, but clients may send 1,048,576" in found.summary
    assert found.evidence["nodes"] == [
        {"name": role, "role": role, "pool": 681_280, "context": 1_048_576}
    ]


@pytest.mark.parametrize(
    ("verdict", "nodes"),
    [
        ("pass", [sglang("prefill", pool=2_040_000, context=1_048_576)]),
        ("pass", [sglang("prefill", pool=2048, context=2048, limit=2042, page_size=1)]),
        ("inconclusive", [sglang("prefill", pool=2048, context=2048, limit=2042)]),
        ("fail", [sglang("prefill", pool=2047, context=2048, limit=2041)]),
        ("fail", [sglang("prefill", pool=9000, context=2048, limit=506)]),
        ("pass", [sglang(pool=9000, context=2048, limit=2030, speculative_algorithm="EAGLE")]),
        ("fail", [sglang(pool=2036, context=2048, limit=2020, speculative_algorithm="EAGLE")]),
        (
            "fail",
            [sglang("prefill", pool=9000, context=1024), sglang("decode", pool=9000, context=2048)],
        ),
        ("inconclusive", [sglang("prefill", pool=9000, context=2048), sglang("decode", pool=9000)]),
        ("fail", [sglang("prefill", max_total_tokens="512", context_length="2k")]),
        ("inconclusive", [sglang("prefill", max_total_tokens="4096", context_length="2048")]),
        ("inconclusive", [sglang("prefill")]),
        ("pass", [sglang("prefill", "0.5.20", pool=1024, context=2048, dcp_size=2, page_size=1)]),
        ("fail", [sglang("prefill", "0.5.21", pool=1024, context=2048, dcp_size=2)]),
        ("inconclusive", [sglang("prefill", None, pool=1024, context=2048, dcp_size=2)]),
        ("pass", [sglang("prefill", pool=512, context=2048, page_size=1), gateway(505)]),
        ("fail", [sglang("prefill", pool=512, context=2048), gateway(506)]),
        ("pass", [sglang("prefill", "1.0.1", pool=512, context=2048, page_size=1), gateway(506)]),
        ("fail", [sglang("prefill", pool=512, context=2048), gateway()]),
        ("fail", [sglang(pool=512, context=2048, more={"published": fact("port")}), gateway(505)]),
        ("pass", [sglang("decode", pool=2048, context=2048), sglang(pool=8192, context=4096)]),
        ("skipped", [vllm()]),
        ("pass", [vllm(pool=4096, context=2048)]),
        ("skipped", [vllm("prefill"), vllm("decode")]),
        ("skipped", [vllm("prefill", max_model_len="32K"), vllm("decode", max_model_len=32768)]),
        ("fail", [vllm("prefill", max_model_len="32k"), vllm("decode", max_model_len=32768)]),
        ("inconclusive", [vllm("prefill", max_model_len=4096), vllm("decode")]),
    ],
)
def test_pool_against_context(verdict, nodes):
    assert worst(POOL, *nodes).verdict == verdict


def test_the_input_limit_gives_the_pool():
    assert effective_pool(sglang(limit=506, context=2048)).tokens == 512
    assert effective_pool(sglang(limit=2042, context=2048)).tokens is None


def test_a_thousand_nodes_give_one_finding_with_the_smallest_pool():
    nodes = [
        sglang("prefill", pool=1511 - i, context=2048, more={"name": f"p{i}"}) for i in range(1000)
    ]
    [found] = findings(POOL, *nodes)
    assert found.subject == "p999, p998, p997 and 997 more"
    assert "--context-length to 512 " in found.remedy
    assert len(found.evidence["nodes"]) == 1000


def logged(role, version, *events, **more):
    return sglang(
        role,
        version,
        more={"origins": {Origin.LOG}, "events": list(events), "all_flags": bool(role), **more},
    )


REJECTED = Event(EventKind.REJECTED, AT, "2026-01-01 10:00:00", "a", 600, 506)
CUT = Event(EventKind.TRUNCATED, AT, "2026-01-02 10:00:00", None, 700, 506)


@pytest.mark.parametrize(
    ("verdict", "node"),
    [
        ("fail", logged("prefill", "0.5.19", REJECTED)),
        ("pass", logged("prefill", "0.5.20", REJECTED)),
        ("fail", logged("prefill", "0.5.23", CUT)),
        ("fail", logged("prefill", None, CUT)),
        (
            "pass",
            logged("prefill", "0.5.23", Event(EventKind.TRUNCATED, AT, tokens=506, limit=506)),
        ),
        ("inconclusive", logged("prefill", None, REJECTED)),
        ("pass", logged("prefill", None)),
        ("inconclusive", logged("prefill", "0.5.19", events_left_out=1)),
        ("inconclusive", logged(None, "0.5.19", REJECTED)),
        (
            "inconclusive",
            logged("prefill", "0.5.23", earlier_runs=[logged("prefill", None, REJECTED)]),
        ),
        ("skipped", logged("decode", "0.5.19", REJECTED)),
        ("skipped", logged("single", "0.5.19", REJECTED)),
        ("skipped", sglang("prefill", "0.5.19")),
    ],
)
def test_past_exposure(verdict, node):
    assert worst(PAST, node).verdict == verdict


def test_past_exposure_lists_the_requests_of_every_run():
    before = logged("prefill", "0.5.19", REJECTED)
    [found] = findings(PAST, logged("prefill", "0.5.23", REJECTED, CUT, earlier_runs=[before]))
    assert found.evidence["window"] == {"from": REJECTED.time, "to": CUT.time}
    assert found.evidence["requests"] == [
        {"time": REJECTED.time, "id": "a", "tokens": 600},
        {"time": CUT.time, "id": None, "tokens": 700},
    ]
    assert "not the victim" in found.summary
    assert "no trace" in found.summary


@pytest.mark.parametrize(
    ("decode", "limit", "verdict", "room"),
    [
        ({"pool": 2048}, None, "fail", 1536),
        ({"pool": 2552}, None, "fail", 2040),
        ({"pool": 2553}, None, "pass", None),
        ({"pool": 2553, "page_size": None}, None, "inconclusive", None),
        ({"pool": 2553, "page_size": 16}, None, "fail", 2032),
        ({"pool": 2048, "num_reserved_decode_tokens": 7}, None, "pass", None),
        ({"pool": 2048}, 1536, "pass", None),
        ({"pool": 2048}, 1537, "fail", 1536),
        ({"max_total_tokens": 2048}, None, "fail", 1536),
        ({"max_total_tokens": 4096}, None, "inconclusive", None),
        ({}, None, "inconclusive", None),
    ],
)
def test_decode_needs_room_for_its_reserve(decode, limit, verdict, room):
    nodes = [
        sglang("decode", context=2048, **{"page_size": 1} | decode),
        *([gateway(limit)] if limit else []),
    ]
    [found] = findings("decode-reserve", *nodes)
    assert (found.verdict, found.evidence.get("room")) == (verdict, room)


@pytest.mark.parametrize(("guarded", "verdict"), [("decode", "pass"), ("prefill", "fail")])
def test_decodes_guard_keeps_the_reserve(guarded, verdict):
    nodes = [
        sglang(role, pool=2048, context=2048, more={"events": [GUARD] * (role == guarded)})
        for role in ("prefill", "decode")
    ]
    assert worst("decode-reserve", *nodes).verdict == verdict


def test_only_sglangs_decode_has_a_reserve():
    nodes = [sglang(role, pool=2048, context=2048) for role in ("single", "prefill")]
    assert worst("decode-reserve", *nodes, vllm("decode")).verdict == "skipped"


def test_a_limit_that_a_guard_may_have_lowered_is_not_taken_for_the_pool():
    more = {"counters": {"kvfence_guard_active{mode=enforce}": fact(1.0)}, "all_env": False}
    node = sglang("decode", pool=2048, context=2048, limit=1537, more=more)
    assert worst("decode-reserve", node).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("role", "pool", "page_size", "limit", "room"),
    [
        ("prefill", 2048, 64, None, 1920),
        ("single", 2112, 64, None, 1984),
        ("prefill", 1024, 64, 1017, 896),
        ("prefill", 1024, 64, 896, None),
        ("prefill", 2176, 64, None, None),
        ("prefill", 2048, 1, None, None),
        ("decode", 2048, 64, None, None),
    ],
)
def test_prefill_keeps_a_page_spare(role, pool, page_size, limit, room):
    node = sglang(role, pool=pool, context=2048, page_size=page_size)
    [found] = findings(POOL, node, *([gateway(limit)] if limit else []))
    assert (found.verdict, found.evidence.get("admits")) == ("fail" if room else "pass", room)
    assert not room or found.severity == "medium"


def test_the_fix_leaves_prefill_its_spare_page():
    [found] = findings(POOL, sglang("prefill", "0.5.19", pool=1024, context=2048, page_size=64))
    assert "--context-length to 903 " in found.remedy
    assert "max_input_tokens to 896." in found.remedy
