"""`secret-exposed` on LiteLLM's configuration."""

import base64
import json

import pytest

from tests.check.test_litellm_config import KEY, MODELS, judged  # noqa: F401


@pytest.fixture
def keys(request):
    return lambda files: request.getfixturevalue("judged")(files, "secret-exposed")


SAFE = MODELS.replace(KEY, "none")


@pytest.mark.parametrize(
    ("config", "line"),
    [
        (MODELS, 3),
        (MODELS.replace(KEY, f"none-{KEY}"), 3),
        (SAFE + f"general_settings:\n  master_key: sk-{KEY}", 6),
        (SAFE + f"general_settings:\n  database_url: postgresql://u:{KEY}@db/x", 6),
        (SAFE + f"environment_variables:\n  OPENAI_API_KEY: {KEY}", 6),
        (SAFE + f"litellm_settings:\n  headers: {{Authorization: Bearer {KEY}}}", 6),
        (f"masterkey: {KEY}\nproxy_config:\n  litellm_settings: {{cache: false}}", 1),
        ({"config.yaml": SAFE + "include: [more.yaml]", "more.yaml": MODELS}, 3),
    ],
)
def test_a_written_key_fails(keys, config, line):
    assert keys(config) == [f"fail:{line}"]


@pytest.mark.parametrize(
    "value", ["os.environ/KEY", "none", "EMPTY", "not-needed", "fake-key", "'${KEY}'", "''", "null"]
)
def test_a_reference_or_placeholder_passes(keys, value):
    assert keys(MODELS.replace(KEY, value)) == ["pass"]


def test_what_is_only_named_like_a_key_passes(keys):
    others = "input_cost_per_audio_token: 0.1, eos_token: end, vertex_credentials: /a.json"
    assert keys(SAFE.replace("max_model_len: 4096", others)) == ["pass"]


@pytest.mark.parametrize(
    ("kind", "field", "text", "verdict"),
    [
        ("ConfigMap", "data", MODELS, "fail:1"),
        ("Secret", "stringData", MODELS, "pass"),
        ("Secret", "data", base64.b64encode(MODELS.encode()).decode(), "pass"),
    ],
)
def test_only_a_secret_may_hold_keys(keys, kind, field, text, verdict):
    store = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "c"}, field: {"c.yaml": text}}
    assert keys(json.dumps(store)) == [verdict]
