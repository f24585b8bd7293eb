from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfence.check.redact import Redactor
from kvfence.check.run import CheckOptions, run_check
from kvfence.check.sources.manifest_secrets import credentials
from kvfence.check.sources.yaml_tree import load
from kvfence.findings import Finding, Location, Report, Severity, Verdict

KEY = "Q7ZJ4XW9KV2YH8"


def shown(line, start, end, secrets=()):
    place = Location("f", 1, line, start, end)
    finding = Finding("x", Verdict.FAIL, Severity.LOW, "n", "s", locations=(place,))
    return Redactor(secrets).report(Report((finding,))).findings[0].locations[0]


@settings(derandomize=True, max_examples=300)
@given(st.integers(0, 200), st.integers(0, 300), st.integers(0, 200))
def test_no_piece_of_a_key_shows_wherever_the_excerpt_is_cut(before, start, length):
    line = "a" * before + KEY + "b" * 200
    assert not set(shown(line, start, start + length, [KEY]).excerpt) & set(KEY)


@pytest.mark.parametrize(
    "text",
    [
        f"HF_TOKEN={KEY}",
        f"--hf-token {KEY}",
        f"'password': '{KEY}'",
        f'["--api-key", "{KEY}"]',
        f"{{name: MY_SECRET, value: {KEY}}}",
        f"redis://user:{KEY}@host",
        f"Authorization: Bearer {KEY}",
    ],
)
def test_a_credential_that_no_source_knew_is_hidden_by_its_shape(text):
    assert KEY not in shown(f"--tp 8 {text}", 0, 6).excerpt


def test_the_mark_stays_on_its_text_and_ordinary_values_show():
    line = f"--api-key {KEY} max_total_num_tokens=512, 'admin_api_key': None"
    place = shown(line, line.index("max"), line.index(","), [KEY])
    assert place.excerpt == line.replace(KEY, "[hidden]")
    assert place.excerpt[place.start : place.end] == "max_total_num_tokens=512"


def checked(tmp_path, extra):
    (tmp_path / "prefill.yaml").write_text(
        "kind: Pod\nmetadata: {name: prefill}\nspec:\n  containers:\n"
        "  - {name: main, image: 'vllm/vllm-openai:v0.20.0', command: [vllm, serve, m]}\n"
        f"---\n{extra}\n"
    )
    return run_check(CheckOptions([str(tmp_path)]))


@pytest.mark.parametrize(
    "line",
    [
        "x-kubernetes-patch-merge-key: main",
        "topologyKey: main",
        "topology_key: main",
        "secretKeyRef: {name: hub, key: main}",
        "tokenizer: main",
        "max_tokens: main",
        "eos_token: main",
        "existingSecret: main",
        "note: 'cache_key=main'",
    ],
)
def test_a_word_under_a_name_that_only_looks_like_a_keys_is_no_secret(line):
    assert not credentials(load("f", line)[0])
    assert shown(line, 0, 1).excerpt == line


@pytest.mark.parametrize("name", ["api_key", "SIGNING_KEY", "secretKey", "hf_token", "password"])
def test_a_plain_word_under_a_keys_name_is_a_secret(name):
    for line in (f"{name}: swordfish", f"note: 'x=1 {name}=swordfish'"):
        assert credentials(load("f", line)[0]) == {"swordfish"}
        assert "swordfish" not in shown(line, 0, 1).excerpt


@pytest.mark.parametrize("weak", ["vllm", "name", "prefill", "cache"])
def test_a_weak_secret_is_hidden_in_quoted_lines_and_garbles_nothing_else(tmp_path, weak):
    plain, masked = checked(tmp_path, ""), checked(tmp_path, f"api_key: '{weak}'")
    assert masked.target == plain.target
    for before, after in zip(plain.findings, masked.findings, strict=True):
        assert replace(after, locations=()) == replace(before, locations=())
        assert not any(weak in place.excerpt for place in after.locations)


def test_a_weak_secret_is_not_cut_out_of_a_longer_word():
    assert shown("namespace name", 0, 0, ["name"]).excerpt == "namespace [hidden]"


@pytest.mark.parametrize("secret", [KEY, "swordfish"])
def test_any_other_secret_is_hidden_in_sentences_too(secret):
    assert Redactor([secret]).text(f"It said x{secret}.") == "It said x[hidden]."
