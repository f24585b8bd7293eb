"""`check` judges LiteLLM's own configuration, wherever it stands, and shows none of its keys."""

import base64
import json
from textwrap import indent

import pytest
import yaml

from kvfence.check.run import CheckOptions, run_check
from tests.check.test_litellm_header import SETTINGS
from tests.cli.conftest import kvfence  # noqa: F401

KEY = "zq81Lm0wwx7Tt4"
MODELS = f"""\
model_list:
  - model_name: chat
    litellm_params: {{model: hosted_vllm/org/m:v1, api_base: "http://gw:8080/v1", api_key: {KEY}}}
    model_info: {{max_model_len: 4096}}
"""
HOSTED = "model_list:\n  - litellm_params: {model: azure/a, api_base: 'https://a.example'}\n"
IDENTITY = "litellm_settings:\n  add_user_information_to_llm_headers: true\n"
FORWARD = "general_settings:\n  forward_client_headers_to_llm_api: True\n"
BY_GROUP = "litellm_settings:\n model_group_settings:\n  forward_client_headers_to_llm_api: [a]"
CALLBACK = "  callbacks: [otel, kvfence.litellm.before_gateway]\n"
BOUND = "litellm_settings:\n" + CALLBACK
CACHE = "litellm_settings:\n  cache: true\n"


def fixed(header):
    return MODELS.replace("api_key", f"extra_headers: {{{header}: a}}, api_key")


@pytest.fixture
def judged(tmp_path):
    def run(files, rule="litellm-header", only="", **options):
        for name, text in ({"config.yaml": files} if isinstance(files, str) else files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        report = run_check(CheckOptions([str(tmp_path / only)], **options))
        assert KEY not in repr(report)
        found = [f for f in report.findings if f.id == rule]
        assert all(f.remedy for f in found if f.is_open)
        return [f"fail:{f.locations[0].line}" if f.verdict == "fail" else f.verdict for f in found]

    return run


@pytest.mark.parametrize(
    ("config", "verdict"),
    [
        (MODELS + IDENTITY, "fail:6"),
        (HOSTED + IDENTITY.replace("true", "yes"), "fail:4"),
        (MODELS + FORWARD, "fail:6"),
        (FORWARD, "fail:2"),
        (MODELS + BY_GROUP, "fail:7"),
        ("general_settings:\n  pass_through_endpoints:\n    - forward_headers: true", "fail:3"),
        (fixed("X-Tenant-Id"), "fail:3"),
        (MODELS + IDENTITY + "  # " + CALLBACK, "fail:6"),
        (MODELS + IDENTITY + "  callbacks: own.handler", "fail:6"),
        (MODELS + BOUND + IDENTITY, "fail:8"),  # of two equal keys, the last counts
        (MODELS + BOUND.replace("callbacks", "success_callback"), "fail:6"),
        (MODELS + "general_settings:\n" + CALLBACK, "fail:6"),
        (MODELS + BOUND.replace("before_gateway", "gateway"), "fail:6"),
        (MODELS + "litellm_settings:\n  callbacks: otel, kvfence.litellm.alone", "fail:6"),
        (MODELS + IDENTITY + CALLBACK + FORWARD, "pass"),
        (fixed("x-tenant-id") + BOUND, "pass"),
        (MODELS + "litellm_settings:\n  callbacks: kvfence.litellm.alone", "pass"),
        (MODELS + BOUND.replace("otel", "kvfence.litellm.alone"), "inconclusive"),
        (MODELS + IDENTITY + "  callbacks: os.environ/CALLBACKS", "inconclusive"),
        (MODELS + IDENTITY + "  callbacks: ['${CALLBACK}']", "inconclusive"),
        (MODELS + "litellm_settings:\n{{- if .on }}\n" + CALLBACK + "{{- end }}", "inconclusive"),
        (MODELS + IDENTITY.replace("true", "os.environ/ON"), "inconclusive"),
        (MODELS + IDENTITY.replace("true", "false"), "inconclusive"),
        (MODELS, "inconclusive"),
        (fixed("x-team"), "inconclusive"),
        (HOSTED + "general_settings: {store_model_in_db: true}", "inconclusive"),
        (HOSTED + FORWARD, "skipped"),
    ],
)
def test_verdicts(judged, config, verdict):
    assert judged(config) == [verdict]


@pytest.mark.parametrize(
    ("config", "verdict"),
    [
        (fixed("X-Team"), "fail:3"),
        (HOSTED + FORWARD, "fail:4"),
        (MODELS, "inconclusive"),
        (MODELS + BOUND, "pass"),
        (MODELS.replace("gw:8080", "engine:30000") + BOUND, "inconclusive"),
    ],
)
def test_with_a_gateway_that_trusts_a_header(judged, config, verdict):
    files = {"config.yaml": config, "kvfence.toml": SETTINGS + 'tenant_header = "x-team"'}
    assert judged(files, salted=True) == [verdict]


def test_the_operators_word_excuses_only_a_configuration_with_no_header(judged):
    assert judged(MODELS, salted=True) == ["skipped"]
    assert judged(MODELS + IDENTITY, salted=True) == ["fail:6"]


@pytest.mark.parametrize(
    ("settings", "verdicts"),
    [
        (CACHE, ["fail:6"]),
        (CACHE + CALLBACK, ["pass"]),
        (CACHE + CALLBACK + "  cache_params: {type: redis-semantic}", ["inconclusive"]),
        (CACHE.replace("true", "os.environ/CACHE"), ["inconclusive"]),
        (CACHE + CALLBACK + "include: [lost.yaml]", ["inconclusive"]),
        (CACHE.replace("true", "False"), []),
    ],
)
def test_the_cache_of_replies(judged, settings, verdicts):
    assert judged(MODELS + settings, "litellm-cache") == verdicts


@pytest.mark.parametrize("only", ["", "config.yaml"])
@pytest.mark.parametrize(
    ("root", "part", "verdict"),
    [
        (FORWARD, BOUND, "pass"),
        (BOUND, MODELS + FORWARD, "pass"),
        (BOUND, CACHE, "fail:3"),  # the included section replaces the one with the callback
        (MODELS, IDENTITY, "fail:2"),
        (BOUND, "include: [lost.yaml]", "inconclusive"),
        (BOUND, "litellm_settings: [", "inconclusive"),
    ],
)
def test_includes(judged, only, root, part, verdict):
    files = {"config.yaml": "include: [parts/a.yaml]\n" + root, "parts/a.yaml": part}
    assert judged(files, only=only) == [verdict]


def test_values_that_may_be_laid_over_a_callback(judged):
    files = {"values.yaml": values(BOUND), "values-a.yaml": values(IDENTITY)}
    assert judged(files) == ["inconclusive", "pass"]
    assert judged({"values-a.yaml": values(IDENTITY + "  callbacks: []")}) == ["fail:4", "pass"]


def test_files_that_include_each_other_are_both_judged(judged):
    files = {"a.yaml": "include: [b.yaml]\n" + BOUND, "b.yaml": "include: [a.yaml]\n" + IDENTITY}
    assert judged(files) == ["fail:3", "pass"]


def config_map(config, **more):
    entries = ({"config.yaml": config} | more).items()
    data = "".join(f"  {name}: |\n{indent(text, '    ')}" for name, text in entries)
    return f"apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: litellm}}\ndata:\n{data}"


def secret(config):
    return f"kind: Secret\ndata:\n  config.yaml: {base64.b64encode(config.encode()).decode()}\n"


def values(config):
    return "replicaCount: 2\nproxy_config:\n" + indent(config, "  ")


COMPOSE = "services: {a: {image: a}}\nconfigs:\n c:\n  content: |\n"
LAYOUTS = [
    (config_map, 11),
    (values, 8),
    (secret, 3),
    (lambda config: json.dumps(yaml.safe_load(config)), 1),
    (lambda config: json.dumps(yaml.safe_load(config_map(config))), 1),
    (lambda config: "kind: HelmRelease\nspec:\n  values:\n" + indent(values(config), "    "), 11),
    (lambda config: COMPOSE + indent(config, "   "), 10),
]


@pytest.mark.parametrize(("layout", "line"), LAYOUTS)
def test_layouts(judged, layout, line):
    assert judged(layout(MODELS + IDENTITY)) == [f"fail:{line}"]
    assert judged(layout(MODELS + IDENTITY + CALLBACK)) == ["pass"]
    # The only thing missing is an engine: a model's settings are not taken for one.
    assert judged(layout(MODELS + BOUND), "unread-input") == ["inconclusive"]


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (config_map("include: [b.yaml]\n" + FORWARD, **{"b.yaml": BOUND}), "pass"),
        (config_map("include: [b.yaml]\n" + BOUND), "inconclusive"),
        (config_map(BOUND + "  - broken\n"), "inconclusive"),
        (config_map(FORWARD), "fail:7"),
        (config_map(BOUND, **{"g.yaml": "guardrails: [{litellm_params: {mode: a}}]"}), "pass"),
        (values(BOUND) + "proxyConfigMap: {create: false}", "inconclusive"),
    ],
)
def test_what_surrounds_a_configuration(judged, text, verdict):
    assert judged(text) == [verdict]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("start.sh", f"#!/bin/sh\ncat > c.yaml <<EOF\n{IDENTITY}EOF\n"),
        ("c.yaml", IDENTITY + " - x"),
    ],
)
def test_a_configuration_that_cannot_be_read_is_reported(judged, name, text):
    engine = {"serve.sh": "vllm serve org/model\n"}
    assert judged(engine, "unread-input") == []
    assert judged(engine | {name: text}, "unread-input") == ["inconclusive"]


@pytest.mark.parametrize("form", ["terminal", "json", "sarif", "junit", "html"])
def test_no_key_reaches_the_output(kvfence, tmp_path, form):  # noqa: F811
    line = f"litellm_settings: {{a: {KEY}, add_user_information_to_llm_headers: true, b: {KEY}}}"
    (tmp_path / "config.yaml").write_text(line)
    result = kvfence("check", tmp_path / "config.yaml", f"--format={form}")
    assert result.status == 1
    assert "litellm-header" in result.out
    assert KEY not in result.out + result.err
