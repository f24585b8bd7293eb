"""What outlives an upgrade: the configuration, tenants' salts, and the ids that clients keep."""

import json
import tomllib
from pathlib import Path

import msgspec
import pytest

from kvfence.errors import InputError
from kvfence.gateway import stamp
from kvfence.gateway.config import load
from kvfence.gateway.tenants import Tenants
from kvfence.wire.messages import Route
from tests.gateway.certificates import certify

FORMATS = Path(__file__).parents[1] / "fixtures/formats"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFENCE_SECRET", "the current secret")
    monkeypatch.setenv("ENGINE_API_KEY", "the engine's key")
    (tmp_path / "previous.secret").write_text("the previous secret\n")
    certify(tmp_path / "tls.pem")
    (tmp_path / "gateway.toml").write_bytes((FORMATS / "gateway-1.toml").read_bytes())
    return tmp_path / "gateway.toml"


def leaves(value, *at):
    if not isinstance(value, dict | list):
        return {(at, value)}
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf for key, member in members for leaf in leaves(member, *at, key)}


def test_version_1_opens_whole_and_a_newer_one_is_refused(path):
    written = tomllib.loads(path.read_text())
    acme = written["tenant"][0]
    acme["key"] = [{"sha256": digest} for digest in acme.pop("key_sha256")]
    read = msgspec.json.encode(load(path).settings).decode().replace(f"{path.parent}/", "")
    assert leaves(written) - leaves(json.loads(read)) == set()
    path.write_text(path.read_text().replace("version = 1", "version = 2\nnew_setting = true"))
    with pytest.raises(InputError, match="version = 1"):
        load(path)


@pytest.mark.parametrize("sample", ["response-id-1.txt", "response-id-2.txt"])
def test_salts_and_response_ids_stay_what_they_were(path, sample):
    tenants = Tenants(load(path))
    acme, globex = (tenants.authenticate({"x-api-key": key}, "") for key in ("key-a", "key-b"))
    assert [tenants.salt(caller, caller.policy, 1e9)[:16] for caller in (acme, globex)] == [
        "b7b7a6628d36498e",
        "4ac8d2b9d649d7d2",
    ]
    sealed = (FORMATS / sample).read_text().strip()
    parsed = stamp.parse(Route.RESPONSES, json.dumps({"previous_response_id": sealed}).encode())
    bound = stamp.bind(parsed, stamp.Binding("salt", tenants.owner(acme), place="east"))
    assert (bound.fields["previous_response_id"], bound.history_tokens) == ("resp_1", 34)
