"""`secret-exposed` on LiteLLM's configuration and environment."""

import base64
import json

import pytest

from kvfence.check.run import CheckOptions, run_check
from tests.check.test_deployments import compose, obj, workload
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


IMAGE, MASTER = "ghcr.io/berriai/litellm:main-stable", "LITELLM_MASTER_KEY"


def pod(name, value, image=IMAGE):
    variable = {"name": name} | ({"value": value} if isinstance(value, str) else value)
    return {"a.yaml": workload("proxy", "prod", {"image": image, "env": [variable]})}


def composed(**fields):
    return {"a.yaml": compose(proxy={"image": IMAGE, **fields})}


def script(line):
    return {"run.sh": f"#!/bin/sh\n{line}\nlitellm --config config.yaml\n"}


@pytest.mark.parametrize(
    "files",
    [
        pod(MASTER, f"sk-{KEY}"),
        pod(MASTER, KEY, "acme/own"),
        pod("DATABASE_URL", f"postgresql://u:{KEY}@$(HOST)/x"),
        {"a.yaml": obj("ConfigMap", "c", "prod", data={MASTER: "${M}", "OPENAI_API_KEY": KEY})},
        {"values.yaml": f"envVars:\n  LITELLM_SALT_KEY: {KEY}"},
        composed(environment={MASTER: KEY}),
        composed(environment=[f"OPENAI_API_KEY={KEY}"]),
        composed(environment=[f"{MASTER}=${{{MASTER}:-{KEY}}}"]),
        composed(entrypoint=["sh", "-c", f"{MASTER}={KEY} litellm"]),
        script(f"export {MASTER}='sk-{KEY}'"),
        script(f'export {MASTER}="{KEY}"; vllm serve org/m'),
        script(f"docker run -e ANTHROPIC_API_KEY={KEY} {IMAGE}"),
        {"proxy.service": f'[Service]\nEnvironment="{MASTER}={KEY}"\nExecStart=/bin/litellm'},
        {"Dockerfile": f"FROM {IMAGE}\nENV {MASTER}={KEY}"},
        {"Dockerfile": f"FROM {IMAGE}\nENV {MASTER} {KEY}"},
        {"override.conf": f"[Service]\nEnvironment={MASTER}={KEY}"},
        {"start": f"export {MASTER}={KEY}\nlitellm --port 4000"},
        script(f': "${{{MASTER}:={KEY}}}"'),
        script(f'export {MASTER}="${{A:-${{B:-{KEY}}}}}"'),
        script(f"export UI_PASSWORD='#{KEY}'"),
        script(f"export UI_PASSWORD='${KEY}'"),
        script(f"export AWS_SECRET_ACCESS_KEY=/{KEY}+"),
        script(f"export AZURE_OPENAI_KEY=sk-{KEY}"),
        script(f'export DATABASE_URL="postgresql://u:a&{KEY}@db/x"'),
        script(f'echo "step #1"; export {MASTER}={KEY}'),
        script(f'docker run -e "A_TOKEN=none" -e "{MASTER}={KEY}" {IMAGE}'),
        script(f"vllm serve org/m & AUTHORIZATION={KEY} litellm"),
        pod("UI_PASSWORD", f"a${KEY}"),
        pod("UI_PASSWORD", "84629175"),
        pod("DATABASE_URL", f"postgresql://db/x?user=u&password={KEY}"),
        pod("DATABASE_URL", f"postgresql://me@server:{KEY}@db/x"),
        pod("OPENAI_API_KEY", KEY, "acme/litellm-proxy:1"),
        {"values.yaml": f"image: {{repository: {IMAGE}}}\nmasterkey: {KEY}"},
        {"a.yaml": obj("ConfigMap", "c", "prod", data={".env": f"{MASTER}={KEY}"})},
        {"kustomization.yaml": f"configMapGenerator: [{{name: c, literals: [{MASTER}={KEY}]}}]"},
        {"a.yaml": obj("Application", "a", "prod", helm={"values": f"env:\n {MASTER}: {KEY}"})},
    ],
)
def test_a_key_in_the_environment_fails_with_no_configuration(keys, files):
    assert sum(verdict.startswith("fail") for verdict in keys(files)) == 1


def test_the_finding_gives_the_variables_line(keys):
    assert keys(script(f"set -e\nexport {MASTER}={KEY}")) == ["fail:3"]


@pytest.mark.parametrize(
    "files",
    [
        pod(MASTER, {"valueFrom": {"secretKeyRef": {"name": "s", "key": "master"}}}),
        pod(MASTER, "sk-$(SUFFIX)"),
        pod("OPENAI_API_KEY", "none"),
        pod("POSTGRES_PASSWORD", KEY, "postgres"),
        {"a.yaml": obj("Secret", "s", "prod", stringData={MASTER: KEY})},
        {"a.yaml": obj("SealedSecret", "s", "prod", spec={"encryptedData": {MASTER: KEY}})},
        composed(environment=[MASTER, "A_API_KEY=${A:?set it}", "MAX_TOKEN=4096"]),
        composed(env_file=".env") | {".env": f"{MASTER}={KEY}"},
        script(f"export {MASTER}=sk-$(openssl rand -hex 16)"),
        script(f'export {MASTER}="$1"  # not {MASTER}=sk-1234'),
        script(f'export {MASTER}="sk-""$SUFFIX"'),
        script(f"export {MASTER}='$TEMPLATED'"),
        script(f"printf '{MASTER}=sk-%s' $(openssl rand -hex 16) > .env"),
        script(f'echo "set {MASTER}=sk-<your key> first"'),
        script(f'docker run -e "A_TOKEN=none" -e "{MASTER}=$M" {IMAGE}'),
        script("DB_SECRET=prod-db\naws secretsmanager get-secret-value --secret-id $DB_SECRET"),
        script(f"gcloud run deploy litellm --set-secrets {MASTER}=master-key:latest"),
        {"a.service": f"[Service]\n;Environment={MASTER}=sk-1234\nExecStart=/bin/litellm"},
        composed(environment={"DATABASE_URL": "postgresql://${USER:?}@db/x"}),
        composed(environment={"DATABASE_URL": "postgresql://u@db:5432/x", "LITELLM_LOG": "INFO"}),
        *(pod(MASTER, store) for store in ("vault:secret/a#b", "op://a/b/c", "/run/secrets/a")),
        script(f"grep '^{MASTER}=' .env | sed 's/{MASTER}=.*//'"),
    ],
)
def test_an_environment_that_only_names_its_keys_passes(keys, files):
    assert keys(files | {"config.yaml": SAFE}) == ["pass"]


def waived(tmp_path, text, subject):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/run.sh").write_text(f"#!/bin/sh\n{text}\nlitellm\n")
    waivers = tmp_path / "waivers.toml"
    waivers.write_text(
        f'[[waiver]]\nid = "secret-exposed"\nreason = "r"\nexpires = 2999-01-01\n'
        f'subject = "{subject}"'
    )
    report = run_check(CheckOptions([str(tmp_path / "in")], waivers=waivers))
    return {finding.id for finding in report.findings if finding.is_open}


def test_an_engines_waiver_still_covers_its_key_beside_litellm(tmp_path):
    text = f"export HF_TOKEN={KEY}\nvllm serve org/m &"
    assert "secret-exposed" not in waived(tmp_path, text, "*/run.sh")


def test_a_waived_key_with_no_engine_is_no_clean_result(tmp_path):
    assert waived(tmp_path, f"export {MASTER}={KEY}", "*/run.sh (LiteLLM)") == {"unread-input"}
