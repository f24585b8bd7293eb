"""The callback's rules, with no LiteLLM. tests/engines/test_litellm.py runs them inside it."""

import json

import pytest

from kvfence.gateway.refusal import Refusal
from kvfence.litellm.binding import bind_call, is_bound, tenant_of

SECRETS = [None, b"sixteen-or-more-bytes"]


def bound(secret, tenant="a", call_type="acompletion", **sent):
    body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], **sent}
    data = {**body, "proxy_server_request": {"body": body}}
    result = bind_call(data, call_type, tenant, secret)
    del result["proxy_server_request"]
    return result


def test_no_team_can_be_named_as_a_user_is():
    assert tenant_of("team-a", "ada") == "team-a"
    assert tenant_of(None, "ada") == tenant_of("litellm-dashboard", "ada") == "user:ada"
    assert tenant_of("user:ada", None) == "user%3Aada"
    assert tenant_of("a, b\r\n", None) == "a%2C%20b%0D%0A"


@pytest.mark.parametrize("team", [None, "", "litellm-dashboard", "t" * 257])
def test_a_key_with_no_usable_tenant_is_refused(team):
    with pytest.raises(Refusal) as caught:
        tenant_of(team, None)
    assert caught.value.status == 403


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize(
    "name", ["extra_headers", "headers", "fallbacks", "litellm_params", "cache_key", "api_key"]
)
def test_what_steers_litellm_is_removed(secret, name):
    sent = {name: {"x-tenant-id": "b"}}
    assert bound(secret, **sent) == bound(secret, extra_body=sent) == bound(secret)


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize(
    "sent",
    [
        {"rid": "r"},
        {"extra_body": {"bootstrap_room": 1}},
        {"extra_body": "text"},
        {"Cache_Salt": "s"},
        {"router_settings_override": {}},
        {"call_type": "pass_through_endpoint"},
    ],
)
def test_what_cannot_be_made_safe_is_refused(secret, sent):
    with pytest.raises(Refusal):
        bound(secret, **sent)


@pytest.mark.parametrize("secret", SECRETS)
def test_ordinary_fields_and_cache_controls_stay(secret):
    call = bound(secret, timeout=5, extra_body={"top_k": 3}, cache={"no-cache": True})
    assert (call["timeout"], call["top_k"], call["cache"]["no-cache"]) == (5, 3, True)


@pytest.mark.parametrize("secret", SECRETS)
def test_a_caller_cannot_name_another_tenants_replies(secret):
    theirs = bound(secret, "b")["cache"]
    assert theirs not in (bound(secret)["cache"], bound(secret, cache=theirs)["cache"])


@pytest.mark.parametrize("secret", SECRETS)
def test_a_copy_of_a_bound_call_in_json_is_not_bound(secret):
    call = bound(secret)
    assert is_bound(call, salted=bool(secret))
    assert not is_bound(json.loads(json.dumps(call)), salted=bool(secret))
