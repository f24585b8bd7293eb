"""The salt's second way upstream, for a router that drops the body's."""

import json
from functools import partial

import pytest

from kvfence.gateway import stamp
from kvfence.gateway.stamp.headers import SALT_HEADER
from kvfence.wire.messages import Route
from tests.gateway import rig
from tests.gateway.rig import CHAT, SECRET

PROVED = 'routes = ["chat"]\nmax_input_tokens = 1500'
DYNAMOS = "x-tenant-id"


@pytest.fixture
def gateway(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFENCE_SECRET", SECRET)
    return partial(rig.gateway, tmp_path)


@pytest.mark.parametrize(
    ("setting", "header", "other"),
    [("", SALT_HEADER, DYNAMOS), (f'salt_header = "{DYNAMOS}"', DYNAMOS, SALT_HEADER)],
)
async def test_the_proof_and_tenants_send_the_bodys_salt_and_never_the_callers(
    gateway, tmp_path, setting, header, other
):
    chosen = {header: "chosen", other: "chosen"}
    async with gateway(({}, f"{PROVED}\n{setting}")) as g:
        proofs = len(g.seen[0])
        for fields in ({}, {"cache_salt": "narrower"}, {"tenant": "globex"}):
            assert (await g.ask(CHAT, headers=chosen, **fields))[0] == 200
        assert not any(other in headers for headers, _ in g.seen[0])
        sent = [headers.getall(header) for headers, _ in g.seen[0]]
        assert sent == [[body["cache_salt"]] for _, body in g.seen[0]]
        salts = {salt for (salt,) in sent[proofs:]}
        assert proofs
        assert len(salts) == 3
        assert "chosen" not in salts
        await g.log("request", 3)
    assert not any(salt in (tmp_path / "log").read_text() for salt in salts)


def test_marker_mode_sends_no_salt():
    parsed = stamp.parse(Route.COMPLETIONS, json.dumps({"prompt": "Hello"}).encode())
    bound = stamp.bind(parsed, stamp.Binding("ab" * 32, (), marker=True))
    assert stamp.upstream_headers(bound, {SALT_HEADER: "chosen"}) == []
