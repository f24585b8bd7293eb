"""A gateway that trusts LiteLLM's forwarded headers fails `check`."""

import json

import pytest
from typer.testing import CliRunner

from kvfence.cli import app

SETTINGS = """\
version = 1
secret_env = "KVFENCE_SECRET"

[[upstream]]
url = "http://engine:30000"

[trusted_proxy]
addresses = ["127.0.0.1"]
"""


@pytest.mark.parametrize(
    ("line", "fails"),
    [
        ('tenant_header = "x-litellm-user_api_key_team_id"', True),
        ("user_header = 'X-LiteLLM-user_api_key_user_id'", True),
        ('tenant_header = "x-tenant-id"  # not x-litellm-user_api_key_team_id', False),
        ("", False),
    ],
)
def test_only_a_header_of_litellms_fails(tmp_path, line, fails):
    path = tmp_path / "kvfence.toml"
    path.write_text(SETTINGS + line)
    result = CliRunner().invoke(app, ["check", str(path), "--format", "json"])
    found = [f for f in json.loads(result.stdout)["findings"] if f["id"] == "litellm-header"]
    assert [(f["verdict"], f["locations"][0]["line"]) for f in found] == [("fail", 9)] * fails
    assert (result.exit_code == 1) == fails
