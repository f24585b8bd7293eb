from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfence.audit.probes import PROBES
from kvfence.catalog.advisories import advisories
from kvfence.catalog.engines import engines
from kvfence.check.facts import UnreadInput, Unresolved
from kvfence.check.inventory import Inventory
from kvfence.check.rules import FLAGS, RULES, judge
from kvfence.cli.explain import explain
from kvfence.errors import InputError
from kvfence.findings import Report
from kvfence.report.explanations import by_kind, explanations
from kvfence.verify.claims import CLAIMS
from tests.check.inventories import AT, GUARD, gateway, inventory, node, router, sglang, vllm

STARTED = {"pool": 9000, "context": 2048, "device": "cuda"}
LOG_ONLY = {"all_env": False}
CHECKED = {**STARTED, "kv_canary": "raise", "disaggregation_enable_kv_checksum": True}
GUARDED = {**STARTED, "more": {"events": [GUARD]}}


@pytest.mark.parametrize(
    "whole",
    [
        inventory(sglang(kv_canary="raise", disable_radix_cache=True, more=LOG_ONLY, **STARTED)),
        inventory(
            sglang(version="1.0.1", kv_canary="raise", more=LOG_ONLY, **STARTED), salted=True
        ),
        inventory(sglang("prefill", **CHECKED), sglang("decode", **CHECKED), gateway()),
        inventory(sglang("prefill", **GUARDED), sglang("decode", **GUARDED), router(), gateway()),
        inventory(vllm(more=LOG_ONLY, **STARTED), salted=True),
        inventory(vllm("prefill"), vllm("decode"), gateway()),
    ],
)
def test_a_sound_deployment_exits_clean(whole):
    found = judge(whole)
    assert Report(tuple(found)).exit_status == 0
    silent = {"capacity-drift", "litellm-cache", "litellm-header", "unread-input"}
    assert {finding.id for finding in found} == set(RULES) - silent


@pytest.mark.parametrize(
    "whole",
    [
        Inventory([]),
        Inventory([], [UnreadInput(AT, "a template", "render it")]),
        inventory(router()),
        inventory(node(None, None, None)),
    ],
)
def test_an_incomplete_inventory_is_inconclusive(whole):
    assert [f.verdict for f in judge(whole) if f.id == "unread-input"] == ["inconclusive"]


def test_passes_beside_a_failure_are_one_finding():
    sound = [
        sglang(version=("0.5.23", "1.0.1")[n % 2], more={"name": f"n{n}"}) for n in range(1000)
    ]
    failed, passed = judge(inventory(sglang(version="0.5.19"), *sound), ["engine-advisory"])
    assert (failed.verdict, failed.names) == ("fail", ["single"])
    assert (passed.summary, len(passed.names)) == ("The rule passes on 1,000 other nodes.", 1000)


def test_a_router_that_fails_for_one_model_does_not_also_pass():
    shared = router()
    models = [
        inventory(sglang("prefill", **m), sglang("decode", **m), shared) for m in (GUARDED, {})
    ]
    found = judge(Inventory([m.deployments[0] for m in models]), ["router-pair-cancel"])
    assert [finding.verdict for finding in found] == ["fail"]


def test_a_crash_is_inconclusive_and_quotes_nothing(monkeypatch):
    def crash(_):
        raise ValueError("hunter2")

    monkeypatch.setitem(RULES, "kv-canary", replace(RULES["kv-canary"], check=crash))
    [found] = [f for f in judge(inventory(sglang())) if f.id == "kv-canary"]
    assert found.verdict == "inconclusive"
    assert "hunter2" not in repr(found)


_NAMES = sorted(
    {name for row in engines().default for name in row.values}
    | {flag.name for flag in FLAGS}
    | {tier.flag for tier in engines().tier}
    | {"dcp_size", "max_total_tokens", "context_length", "device", "mini_lb", "KVFENCE_GUARD"}
)
_VALUES = st.sampled_from(
    [True, False, None, 0, -1, "", "on", "1e999", "9" * 5000, [], ["x"], {"a": 1}, Unresolved("?")]
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.sampled_from(["sglang", "vllm"]),
    st.sampled_from(["prefill", "decode", "single", None]),
    st.sampled_from([None, "latest", "0.5.19", "0.5.20", "0.33.0", "9"]),
    st.dictionaries(st.sampled_from(_NAMES), _VALUES),
    st.booleans(),
)
def test_odd_values_crash_no_rule_and_every_problem_has_a_remedy(
    program, role, version, values, known
):
    odd = node(program, role, version, env=values, more={"all_flags": known}, **values)
    for found in judge(inventory(odd, router(), salted=known)):
        assert "crashed" not in found.summary, found.id
        assert found.summary
        assert found.remedy or found.verdict in ("pass", "skipped")


def test_every_id_is_explained(capsys):
    assert set(explanations()) == {*RULES, *PROBES, *CLAIMS, *(a.id for a in advisories())}
    explain()
    listing = capsys.readouterr().out
    for kind, names in by_kind().items():
        for name in names:
            explain(name.upper())
            assert f"{name} ({kind})" in capsys.readouterr().out
            assert name in listing


def test_explain_suggests_a_near_match():
    with pytest.raises(InputError, match="Did you mean pool-below-context"):
        explain("pool-bellow-context")
