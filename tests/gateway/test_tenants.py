import asyncio
import hashlib
import itertools
import json
import time
from types import SimpleNamespace

import jwt
import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from kvfence.gateway import config
from kvfence.gateway import tenants as module
from kvfence.gateway.jwt import MAX_TOKEN, parse_keys
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import ConfigFile
from kvfence.gateway.tenants import Tenants
from tests.gateway.sockets import until

SIGNERS = {
    "ES256": ec.generate_private_key(ec.SECP256R1()),
    "RS256": rsa.generate_private_key(65537, 2048),
    "EdDSA": ed25519.Ed25519PrivateKey.generate(),
}
PROXY = {"addresses": ["10.1.0.0/16", "::ffff:10.2.0.1", "fd00::/8"], "user_header": "X-User"}
JWT = {"issuer": "issuer", "audience": "aud"}


def key(name, **more):
    return {"sha256": hashlib.sha256(name.encode()).hexdigest(), **more}


def jwk(algorithm, signer=None):
    public = (signer or SIGNERS[algorithm]).public_key()
    return {**jwt.get_algorithm_by_name(algorithm).to_jwk(public, True), "kid": algorithm}


def jwks(*algorithms):
    return json.dumps({"keys": [jwk(algorithm) for algorithm in algorithms]})


def token(algorithm="ES256", signer=None, header=None, **claims):
    claims = {"iss": "issuer", "aud": "aud", "exp": time.time() + 99, "tenant": "a", **claims}
    payload = json.dumps({name: value for name, value in claims.items() if value is not ...})
    signer = SIGNERS[algorithm] if signer is None else signer
    return jwt.PyJWS().encode(payload.encode(), signer, algorithm, header or {"kid": algorithm})


def who(tenants, credential):
    return tenants.authenticate({"authorization": f"Bearer {credential}"}, "127.0.0.1")


def salt(tenants, credential, now=0.0):
    principal = who(tenants, credential)
    return tenants.salt(principal, tenants.handling(principal, {}), now)


def refusal(call, *arguments):
    with pytest.raises(Refusal) as caught:
        call(*arguments)
    return caught.value.status, caught.value.code


@pytest.fixture
def make(tmp_path):
    (tmp_path / "one").write_text("1" * 16)
    (tmp_path / "two").write_text("2" * 16)
    (tmp_path / "jwks").write_text(jwks(*SIGNERS))
    keys = [
        key("bare"),
        key("bare2"),
        key("ux", user="x"),
        key("ux2", user="x"),
        key("gx", user="y", group="x"),
        key("gx2", user="z", group="x"),
    ]
    base = {
        "secret_file": "one",
        "upstream": [{"url": "http://127.0.0.1:1", "dedicated_to": ["a"]}],
        "tenant": [{"id": "a", "key": keys}, {"id": "b", "key": [key("b", user="x", group="x")]}],
        "jwt": {**JWT, "jwks_file": "jwks"},
    }

    def make(previous=None, **changes):
        return Tenants(
            config.resolve(msgspec.convert(base | changes, ConfigFile), tmp_path), previous
        )

    return make


def test_a_key_comes_in_either_header(make):
    authenticate = make().authenticate
    both = {"authorization": "bearer  b", "x-api-key": "b"}
    for headers in (both, {"x-api-key": "b"}, both | {"authorization": "Basic eA=="}):
        assert authenticate(headers, "").tenant == "b"
    assert refusal(authenticate, both | {"x-api-key": "bare"}, "") == (401, "conflicting_keys")
    assert refusal(authenticate, {"authorization": "Bearer "}, "") == (401, "missing_api_key")
    for wrong in ("B", "b,b", "\udc80", key("b")["sha256"]):
        assert refusal(authenticate, {"x-api-key": wrong}, "") == (401, "invalid_api_key")


def test_only_the_proxy_names_a_tenant(make):
    authenticate = make(trusted_proxy=PROXY).authenticate
    headers = {"x-tenant-id": "a", "x-user": "Łucja".encode().decode("latin-1"), "x-api-key": "b"}
    for peer in ("10.1.2.3", "::ffff:10.1.2.3", "10.2.0.1", "fd00::1"):
        assert (authenticate(headers, peer).tenant, authenticate(headers, peer).user) == (
            "a",
            "Łucja",
        )
    for peer in ("10.2.0.2", "::1", ""):
        assert (authenticate(headers, peer).tenant, authenticate(headers, peer).user) == ("b", "x")
    for change in ({"x-tenant-id": "b,a"}, {"x-tenant-id": ""}, {"x-user": "x,y"}):
        assert refusal(authenticate, headers | change, "10.2.0.1") == (401, "invalid_proxy_header")
    assert refusal(authenticate, {"x-tenant-id": "c"}, "10.2.0.1") == (403, "unknown_tenant")
    anyone = make(trusted_proxy=PROXY | {"any_tenant": True})
    assert anyone.authenticate({"x-tenant-id": "c"}, "10.2.0.1").tenant == "c"


@pytest.mark.parametrize(
    ("scope", "salts", "owners"),
    [
        ("tenant", "0000006", "0000006"),
        ("group", "0122446", "0122446"),
        ("user", "0122456", "0122456"),
        ("request", "0123456", "0122456"),
    ],
)
def test_who_shares(make, scope, salts, owners):
    tenants, keys = make(scope=scope), ["bare", "bare2", "ux", "ux2", "gx", "gx2", "b"]
    found = [salt(tenants, name) for name in keys]
    owned = [tenants.owner(who(tenants, name))[0] for name in keys]
    assert "".join(str(found.index(value)) for value in found) == salts
    assert "".join(str(owned.index(value)) for value in owned) == owners
    assert not set(found) & set(owned)
    assert (salt(make(scope=scope), "bare") == found[0]) == (scope != "request")


def test_a_proxys_caller_with_no_user_shares_with_nobody(make):
    tenants = make(scope="user", trusted_proxy=PROXY)
    caller = tenants.authenticate({"x-tenant-id": "a"}, "10.2.0.1")
    assert tenants.salt(caller, caller.policy, 0) != tenants.salt(caller, caller.policy, 0)
    assert tenants.owner(caller) != tenants.owner(caller)


def test_tenants_rotate_once_a_period_at_their_own_hour(make):
    names = [f"tenant-{n}" for n in range(50)]
    tenants = make(rotate_days=1, tenant=[{"id": n, "key": [key(n)]} for n in ["a", *names]])
    hours = set()
    for name in names:
        day = [salt(tenants, name, hour * 3600.0) for hour in range(25)]
        assert len(set(day)) == 2
        hours.add(day.index(day[-1]))
    assert len(hours) > 12
    assert tenants.owner(who(tenants, "a")) == make().owner(who(make(), "bare"))


def test_a_new_secret_changes_salts_and_keeps_the_old_owner(make):
    old, new = make(), make(secret_file="two", previous_secret_file="one")
    assert salt(old, "b") != salt(new, "b")
    assert new.owner(who(new, "b"))[1:] == old.owner(who(old, "b"))


def test_classes_add_up(make):
    for three in itertools.product(["shared", "pii", "dedicated", "refuse"], repeat=3):
        tenant = {"id": "a", "class": three[0], "key": [key("k") | {"class": three[1]}]}
        tenants = make(classes={"pii": "no-reuse"}, tenant=[tenant], jwt=None)
        caller, headers = who(tenants, "k"), {"x-kvfence-class": f"shared, {three[2].upper()}"}
        if "refuse" in three:
            assert refusal(tenants.handling, caller, headers) == (403, "class_refused")
            continue
        policy = tenants.handling(caller, headers)
        assert policy.dedicated == ("dedicated" in three)
        assert (tenants.salt(caller, policy, 0) != tenants.salt(caller, policy, 0)) == (
            "pii" in three
        )
    assert refusal(tenants.handling, caller, {"x-kvfence-class": "x"}) == (400, "unknown_class")


@pytest.mark.parametrize("algorithm", SIGNERS)
def test_a_token_names_its_principal(make, algorithm):
    paths = {"tenant_claim": "https://a.b/org.id", "group_claim": "team", "class_claim": "c"}
    tenants = make(jwt={**JWT, "jwks_file": "jwks", **paths})
    claims = {"https://a.b/org": {"id": "b"}, "sub": "u", "team": "g"}
    caller = who(tenants, token(algorithm, c="no-reuse", **claims))
    assert (caller.tenant, caller.user, caller.group, caller.policy.fresh) == ("b", "u", "g", True)
    assert refusal(who, tenants, token(algorithm, c="x", **claims)) == (403, "unknown_class")
    assert refusal(who, make(), token(algorithm, tenant="c")) == (403, "unknown_tenant")


def test_bad_tokens_are_refused(make):
    tenants, stranger = make(), ec.generate_private_key(ec.SECP256R1())
    bad = [
        *(token(**{claim: ...}) for claim in ("iss", "aud", "exp", "tenant")),
        *(token(exp=exp) for exp in (time.time() - 1, None, [], "x", 1e999, float("nan"), 10**999)),
        *(token(tenant=tenant) for tenant in ("", " ", 1.5, None, {"a": 1}, "\ud800", "a" * 257)),
        token(sub=""),
        token(iss="iss"),
        token(aud="other"),
        token(nbf=time.time() + 90),
        token(pad="x" * MAX_TOKEN),
        token("none", "", {"kid": "ES256"}),
        token("HS256", jwk("RS256")["n"], {"kid": "RS256"}),
        token(header={"kid": "RS256"}),
        token(signer=stranger, header={"kid": "ES256", "jwk": jwk("ES256", stranger)}),
        "a.b.c",
        "\udc80..",
    ]
    assert {refusal(who, tenants, each) for each in bad} == {(401, "invalid_token")}
    assert who(tenants, token(nbf=time.time() + 30, header={"typ": "JWT"})).tenant == "a"


def test_a_token_for_another_purpose_is_refused(make):
    def typed(kind):
        return token(header={"kid": "ES256", "typ": kind})

    tenants = make()
    kinds = ("logout+jwt", "application/SecEvent+JWT", "dpop+jwt", "id_token+jwt", "new", 1)
    others = [*map(typed, kinds), token(typ="ID"), token(typ="Refresh"), token(token_use="id")]
    others += [token(token_type="refresh_token"), token(events={"logout": {}})]
    others += [token(token_use=["id"])]
    assert {refusal(who, tenants, each) for each in others} == {(401, "invalid_token")}
    access = [*map(typed, ("jwt", "at+jwt", "application/AT+JWT", None)), token(typ="Bearer")]
    access += [token(token_use="access"), token(type="employee")]
    assert {who(tenants, each).tenant for each in access} == {"a"}
    lenient = make(jwt={**JWT, "jwks_file": "jwks", "extra_types": ["ID"]})
    assert who(lenient, token(token_use="id")).tenant == "a"
    assert refusal(who, lenient, token(typ="Refresh")) == (401, "invalid_token")


def test_a_tenant_comes_from_an_integer_or_an_array_and_is_never_guessed(make):
    tenants = make(jwt={**JWT, "jwks_file": "jwks", "any_tenant": True})
    for claim, name in (0, "0"), (["a"], "a"), ([42, "42"], "42"):
        assert who(tenants, token(tenant=claim)).tenant == name
    for claim in True, 1.0, [], [["a"]], ["a", None]:
        assert refusal(who, tenants, token(tenant=claim)) == (401, "invalid_token")
    both = token(tenant=["a", 7])

    def choose(name, credential=both):
        return tenants.authenticate({"x-api-key": credential, "x-kvfence-tenant": name}, "").tenant

    assert [choose(name) for name in ("a", "7", "a")] == ["a", "7", "a"]
    assert refusal(who, tenants, both) == (403, "ambiguous_tenant")
    for wrong in ("b",), ("a,7",), ("",), ("b", token()):
        assert refusal(choose, *wrong) == (403, "unknown_tenant")


def test_a_user_comes_from_an_integer_subject(make):
    tenants = make()
    assert who(tenants, token(sub=42, jti=7)).user == "42"
    for subject in True, 1.5, ["a", "b"], {}:
        assert refusal(who, tenants, token(sub=subject)) == (401, "invalid_token")


def test_tenants_of_a_token_or_proxy_have_models_and_a_rate(make):
    anyone = {"any_tenant": True, "models": ["small"]}
    tenants = make(
        jwt={**JWT, "jwks_file": "jwks", **anyone},
        trusted_proxy=PROXY | anyone,
        tenant=[{"id": "a", "models": ["large"], "requests_per_minute": 9}],
        limits={"requests_per_minute": 2},
    )
    for name, expected in ("a", ({"large"}, 9)), ("new", ({"small"}, 2)):
        proxied = tenants.authenticate({"x-tenant-id": name}, "10.1.0.1")
        for caller in who(tenants, token(tenant=name)), proxied:
            assert (caller.models, caller.requests_per_minute) == expected


def test_unfit_keys_are_left_out():
    good, weak = jwk("ES256"), jwk("RS256", rsa.generate_private_key(65537, 1024))
    changes = [{"use": "enc"}, {"alg": "HS256"}, {"d": "AA"}, {"x": 1}, {"key_ops": ["sign"]}]
    entries = [good, weak, {"kty": "oct", "k": "AAAA"}, {}, *(good | change for change in changes)]
    assert [key.source for key in parse_keys(json.dumps({"keys": entries}))] == [good]


def test_the_token_cache_is_bounded_and_honours_expiry(make, monkeypatch):
    monkeypatch.setattr(module, "CACHED", 2)
    tenants, first = make(), token()
    cached = who(tenants, first)
    assert who(tenants, first) is cached
    who(tenants, token(sub="1")), who(tenants, token(sub="2"))
    assert who(tenants, first) is not cached
    monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: time.time() + 100))
    assert refusal(who, tenants, first) == (401, "invalid_token")


@pytest.fixture
async def issuer():
    state = SimpleNamespace(body=jwks("ES256"), status=200, calls=0)

    async def answer(request):
        state.calls += 1
        return web.Response(text=state.body, status=state.status, headers={"Location": "/"})

    async with RawTestServer(answer) as server:
        state.jwt = {**JWT, "jwks_url": str(server.make_url("/"))}
        yield state


async def test_keys_outlive_a_failed_refresh_and_a_reload_but_not_removal(make, issuer):
    tenants, old = make(jwt=issuer.jwt), token()
    assert not tenants.ready
    assert refusal(who, tenants, old) == (503, "keys_unavailable")
    await tenants._verifier.refresh()
    other = jwks("EdDSA")
    for failure in ((500, other), (302, other), (200, "<p>"), (200, other + " " * 2**20)):
        issuer.status, issuer.body = failure
        await tenants._verifier.refresh()
        assert tenants.problem
        assert who(tenants, old).tenant == "a"
    assert issuer.calls == 5
    assert who(make(tenants, jwt=issuer.jwt), old).tenant == "a"
    issuer.body = jwks()
    await tenants._verifier.refresh()
    assert refusal(who, tenants, old) == (401, "invalid_token")


@pytest.mark.parametrize(("pause", "calls"), [(0.001, 2), (100, 1)])
async def test_an_unknown_key_brings_a_refresh_after_a_pause(
    make, issuer, monkeypatch, pause, calls
):
    monkeypatch.setattr("kvfence.gateway.jwt.PAUSE_SECONDS", pause)
    tenants, new = make(jwt=issuer.jwt), token("EdDSA")
    task = asyncio.create_task(tenants.run())
    await until(lambda: tenants.ready)
    issuer.body = jwks("EdDSA")
    assert {refusal(who, tenants, new) for _ in range(20)} == {(401, "invalid_token")}
    await until(lambda: issuer.calls == calls)
    await asyncio.sleep(0.1)
    task.cancel()
    assert issuer.calls == calls


async def test_a_key_file_is_read_again_unasked(make, tmp_path, monkeypatch):
    monkeypatch.setattr("kvfence.gateway.jwt.PAUSE_SECONDS", 0.001)
    monkeypatch.setattr("kvfence.gateway.jwt.REFRESH_SECONDS", 0.01)
    tenants = make()
    task = asyncio.create_task(tenants.run())
    await asyncio.sleep(0.05)
    (tmp_path / "jwks").write_text(jwks("EdDSA"))
    await until(lambda: len(tenants._verifier.keys) == 1)
    task.cancel()
    assert refusal(who, tenants, token()) == (401, "invalid_token")
