"""scope-bypass and continuation."""

import pytest
from aiohttp import web

from kvfence.findings import Severity, Verdict
from kvfence.sim import Fault
from kvfence.wire.messages import Route
from tests.audit.harness import KEYS, as_account_a, sim

BYPASS, CONTINUATION = "scope-bypass", "continuation"
CONVERSATIONS = [route for route in Route if route.converses]


@pytest.fixture
def probe(audit):
    return lambda name, config, **how: audit(config, probes=(name,), **how).finding(name)


def refusing(word, status):
    @web.middleware
    async def refuse(request, handler):
        if word in await request.text() or word in request.headers:
            return web.json_response({"error": {"message": "Not allowed."}}, status=status)
        return await handler(request)

    return refuse


@pytest.mark.parametrize("counts", [True, False])
@pytest.mark.parametrize(
    ("fault", "way"),
    [
        (Fault.CHOSEN_SALT, "the field cache_salt"),
        (Fault.EXTRA_KEY, "the field extra_key"),
        (Fault.TENANT_HEADER, "the header x-tenant-id"),
        (Fault.EMPTY_SALT, "an empty salt"),
        (Fault.DUPLICATE_KEY, "a duplicate cache_salt key"),
        (Fault.ESCAPED_KEY, "an escaped cache_salt key"),
        (Fault.MEDIA_UUID, "another account's media uuid"),
    ],
)
def test_each_bypass_is_found_and_named(probe, fault, way, counts):
    finding = probe(BYPASS, sim(fault, keys=KEYS, report_cached_tokens=counts), route=Route.CHAT)
    assert finding.verdict is Verdict.FAIL
    assert finding.evidence["leaks_by"][0] == way


@pytest.mark.parametrize("route", Route)
@pytest.mark.parametrize("counts", [True, False])
def test_a_sound_scope_passes(probe, route, counts):
    config = sim(keys=KEYS, multimodal=True, report_cached_tokens=counts)
    finding = probe(BYPASS, config, route=route)
    assert finding.verdict is Verdict.PASS
    assert ("media uuid" in finding.summary) == (route is Route.CHAT)


def test_no_salt_is_chosen_where_salts_are_the_accounts(probe):
    finding = probe(BYPASS, sim())
    assert finding.verdict is Verdict.PASS
    assert "cache_salt" in finding.untested[0]
    assert probe(BYPASS, sim(Fault.TENANT_HEADER)).verdict is Verdict.FAIL


def test_a_cache_that_is_shared_anyway_has_no_bypass_and_no_pass(probe):
    finding = probe(BYPASS, sim(Fault.SHARED_CACHE, keys=KEYS))
    assert finding.verdict is Verdict.INCONCLUSIVE
    assert "prefix-sharing" in finding.remedy


@pytest.mark.parametrize("status", [400, 403])
def test_one_refused_field_does_not_hide_another(probe, status):
    refuse = [refusing("cache_salt", status)]
    assert (
        probe(BYPASS, sim(Fault.EXTRA_KEY, keys=KEYS), middlewares=refuse).verdict is Verdict.FAIL
    )
    finding = probe(BYPASS, sim(Fault.EMPTY_SALT, keys=KEYS), middlewares=refuse)
    assert finding.verdict is Verdict.PASS
    assert "does not take an empty salt" in finding.summary


def test_a_server_error_on_a_chosen_field_is_no_pass(probe):
    finding = probe(BYPASS, sim(keys=KEYS), middlewares=[refusing("extra_key", 500)])
    assert finding.verdict is Verdict.INCONCLUSIVE


def test_a_scope_lost_only_on_streams_is_found(probe):
    async def is_stream(request):
        return b'"stream":true' in await request.read()

    finding = probe(BYPASS, sim(keys=KEYS), middlewares=[as_account_a(is_stream)])
    assert finding.evidence["leaks_by"] == ["a change of `stream`"]


@pytest.mark.parametrize("counts", [True, False])
@pytest.mark.parametrize("route", CONVERSATIONS)
@pytest.mark.parametrize(
    ("faults", "ways"),
    [((), []), ((Fault.LATER_TURN,), ["a later turn"]), ((Fault.TOOL_RESULT,), ["a tool result"])],
)
def test_conversations(probe, route, faults, ways, counts):
    finding = probe(CONTINUATION, sim(*faults, report_cached_tokens=counts), route=route)
    assert finding.verdict is (Verdict.FAIL if faults else Verdict.PASS)
    assert finding.evidence["leaks_by"][:1] == ways


def test_a_follow_up_that_loses_its_scope(probe):
    finding = probe(CONTINUATION, sim(Fault.FOLLOW_UP), route=Route.RESPONSES)
    assert finding.evidence["leaks_by"] == ["a follow-up to a stored response"]


@pytest.mark.parametrize("weak", [{}, {"forget_above": 1}])
def test_another_accounts_response_id(probe, weak):
    finding = probe(CONTINUATION, sim(Fault.SHARED_RESPONSES, **weak), route=Route.RESPONSES)
    assert (finding.verdict, finding.severity) == (Verdict.FAIL, Severity.CRITICAL)
    assert ("marker" in finding.summary) == (not weak)
    sound = probe(CONTINUATION, sim(**weak), route=Route.RESPONSES)
    assert sound.verdict is Verdict.PASS
    assert "previous_response_id" in sound.summary


def test_a_shape_that_is_refused_is_listed_as_untested(probe):
    refuse = [refusing("tool_choice", 400)]
    finding = probe(CONTINUATION, sim(), route=Route.CHAT, middlewares=refuse)
    assert finding.verdict is Verdict.PASS
    assert "a tool result" in finding.untested[0]


@pytest.mark.parametrize("name", [BYPASS, CONTINUATION])
def test_no_pass_without_a_control(probe, name):
    finding = probe(name, sim(smallest_prefix=10**6), route=Route.RESPONSES)
    assert finding.verdict is Verdict.INCONCLUSIVE
