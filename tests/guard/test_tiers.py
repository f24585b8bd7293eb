"""Which of vLLM's connectors stop `tier_salt`, and what a guard without that check says."""

import sys
from types import SimpleNamespace

import pytest

from kvfence.guard.errors import GuardError
from kvfence.guard.settings import read_settings
from kvfence.guard.tiers import Salt, Tier, uncovered, warn
from kvfence.guard.vllm import tiers

LMCACHE = "lmcache.integration.vllm"


def connector(name, *inner, module=None):
    return {
        "kv_connector": name,
        "kv_connector_module_path": module,
        "kv_connector_extra_config": {"connectors": list(inner)},
    }


def found(transfer):
    config = SimpleNamespace(kv_transfer_config=transfer and SimpleNamespace(**transfer))
    return list(tiers.found(config))


def settings(checks):
    return read_settings({"KVFENCE_GUARD": "enforce", "KVFENCE_GUARD_CHECKS": checks})


@pytest.mark.parametrize(
    ("transfer", "salts"),
    [
        (None, []),
        (connector("NixlConnector"), []),
        (connector("OffloadingConnector"), []),
        (connector("MooncakeStoreConnector"), []),
        (connector("ExampleConnector"), [Salt.ADDED]),
        (connector("LMCacheConnectorV1"), [Salt.LOST]),
        (connector("LMCacheConnectorV1Dynamic", module=f"{LMCACHE}.v1"), [Salt.LOST]),
        (connector("HF3FSKVConnector"), [Salt.LOST]),
        (connector("FlexKVConnectorV1"), [Salt.UNKNOWN]),
        (connector("OffloadingConnector", module="ours.offload"), [Salt.UNKNOWN]),
        (connector("MultiConnector", module="ours.multi"), [Salt.UNKNOWN]),
    ],
)
def test_a_connector_is_judged_alone_and_at_any_depth(transfer, salts):
    assert [tier.salt for tier in found(transfer)] == salts
    for _ in range(2 if transfer else 0):
        transfer = connector("MultiConnector", {"kv_connector": "NixlConnector"}, transfer)
        assert [tier.salt for tier in found(transfer)] == salts


@pytest.mark.parametrize(
    ("lookup", "stops"), [(lambda cache_salt: None, False), (lambda: None, True), (None, True)]
)
def test_lmcaches_server_connector_needs_a_release_that_takes_the_salt(monkeypatch, lookup, stops):
    adapter = SimpleNamespace(maybe_submit_lookup_request=lookup)
    module = lookup and SimpleNamespace(LMCacheMPSchedulerAdapter=adapter)
    monkeypatch.setitem(sys.modules, f"{LMCACHE}.vllm_multi_process_adapter", module)
    assert bool(uncovered(found(connector("LMCacheMPConnector")))) is stops


def test_the_refusal_names_the_cause_and_both_ways_out():
    asked = settings("require_salt,tier_salt")
    asked.require_covered(asked.wanted, uncovered(found(connector("ExampleConnector"))))
    said = "'LMCacheConnectorV1' leaves the salt out.*use LMCacheMPConnector.*CHECKS=require_salt$"
    with pytest.raises(GuardError, match=said):
        asked.require_covered(asked.wanted, uncovered(found(connector("LMCacheConnectorV1"))))


@pytest.mark.parametrize(
    ("checks", "warned"),
    [
        ("require_salt", True),
        ("salt_header", True),
        ("admission", False),
        ("require_salt,tier_salt", False),
    ],
)
def test_a_guard_that_asks_for_salts_warns_of_a_tier_that_it_leaves_alone(capsys, checks, warned):
    warn(SimpleNamespace(settings=settings(checks)), [Tier("the store", Salt.ADDED)])
    assert ("add tier_salt to KVFENCE_GUARD_CHECKS" in capsys.readouterr().err) is warned
