"""`kvfence check` from its files to its exit status."""

import gzip
import io
import json
import re
import sys

import pytest

from tests.check.captures import FOLDER, capture
from tests.cli.conftest import kvfence  # noqa: F401

OLD, NEW = FOLDER / "sglang-0.5.19", FOLDER / "sglang-0.5.23"
OLD_LOG = capture("sglang-0.5.19/prefill.log")
READERS = re.findall(r"self\.rid='(\w+)'", OLD_LOG)


@pytest.fixture
def check(kvfence, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)

    def run(*arguments, **files):
        for name, content in files.items():
            path = tmp_path / ".".join(name.rsplit("_", 1))
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return kvfence("check", *(arguments or ["."]), "--format=json")

    return run


def verdicts(result, rule):
    return {f["verdict"] for f in result.json["findings"] if f["id"] == rule}


def failures(result):
    return {f["id"] for f in result.json["findings"] if f["verdict"] == "fail"}


def readers(result):
    (finding,) = (f for f in result.json["findings"] if f["id"] == "past-exposure")
    return [request["id"] for request in finding["evidence"]["requests"]]


def log(role, pool, context=1_048_576, **flags):
    flags = {"model_path": "org/model", "disaggregation_mode": role, "device": "cuda"} | flags
    return (
        f"[2026-09-01 10:00:00] server_args={flags}\n[2026-09-01 10:01:00] max_total_num_tokens="
        f"{pool}, chunked_prefill_size=8192, max_prefill_tokens=16384, max_running_requests=64,"
        f" context_len={context}, available_gpu_mem=9.00 GB\n"
    )


def test_the_leaking_release(check):
    result = check(OLD)
    assert result.status == 1
    assert failures(result) >= {"pool-below-context", "engine-advisory", "past-exposure"}
    assert readers(result) == READERS
    nodes = {n["name"]: (n["role"], n["version"]) for n in result.json["target"]["nodes"]}
    assert nodes == {"prefill": ("prefill", "0.5.19"), "decode": ("decode", "0.5.19")}


def test_the_patched_release_and_its_printed_key(check, kvfence):  # noqa: F811
    result = check(NEW)
    assert "pool-below-context" in failures(result)
    assert verdicts(result, "past-exposure") == {"pass"}
    assert "secret-exposed" in failures(result)
    key = re.search(r"'api_key': '(.+?)'", capture("sglang-0.5.23/single-with-api-key.log"))[1]
    for form in ("terminal", "json", "sarif", "junit"):
        assert key not in kvfence("check", NEW, "--format", form).out


@pytest.mark.parametrize(("pool", "verdict"), [(681_280, "fail"), (2_040_000, "pass")])
def test_the_incidents_figures(check, pool, verdict):
    result = check(a_log=log("prefill", pool), b_log=log("decode", 2_040_000))
    assert verdicts(result, "pool-below-context") - {"pass"} == {verdict} - {"pass"}


def test_halves_that_name_the_model_differently_are_still_compared(check):
    prefill = log("prefill", 700_000, 600_000, model_path="/mnt/weights-fp8")
    assert "pool-below-context" in failures(check(a_log=prefill, b_log=log("decode", 2_040_000)))


def test_another_models_context_is_not_held_against_a_node(check):
    small = log("null", 9000, 8192, model_path="org/small")
    result = check(a_log=small, b_log=log("null", 2_040_000))
    assert verdicts(result, "pool-below-context") == {"pass"}


def test_a_patched_and_well_configured_pair_exits_0(check):
    files, script = {}, "#!/bin/sh\n"
    for role in ("prefill", "decode"):
        text = capture(f"sglang-0.5.23/{role}.log")
        text = re.sub(r".*(KV pool holds|exceeds the maximum).*\n", "", text)
        text = re.sub(r"max_total_num_tokens=\d+", "max_total_num_tokens=8192", text)
        good = {
            "device": "cuda",
            "max_total_tokens": None,
            "kv_canary": "raise",
            "disable_radix_cache": True,
            "disaggregation_enable_kv_checksum": True,
        }
        for name, value in good.items():
            text = re.sub(rf"'{name}': [^,]+", f"'{name}': {value!r}", text)
        files[f"{role}_log"] = text.replace("available_cpu_mem", "available_gpu_mem")
        script += (
            f"sglang serve HuggingFaceTB/SmolLM2-135M-Instruct --disaggregation-mode {role} &\n"
        )
    result = check(".", "--engine-version=0.5.23", start_sh=script, **files)
    assert result.status == 0, [f for f in result.json["findings"] if f["verdict"] != "pass"]
    assert check(".").status == 3  # the version is unknown


@pytest.mark.parametrize(
    ("version", "verdict"), [("0.5.19", "fail"), ("v0.5.20", "pass"), (None, "inconclusive")]
)
def test_past_exposure_follows_the_version(check, monkeypatch, version, verdict):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(OLD_LOG.encode())))
    result = check("-", *([f"--engine-version={version}"] if version else []))
    assert verdicts(result, "past-exposure") == {verdict}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "  \n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: gzip.compress(text[:999].encode()) + gzip.compress(text[999:].encode()),
    ],
)
def test_a_log_as_people_save_it(check, save):
    assert readers(check("x.dat", "--engine-version=0.5.19", x_dat=save(OLD_LOG))) == READERS


def test_a_cut_archive_gives_what_it_holds_and_says_so(check):
    result = check(".", "--engine-version=0.5.19", x_gz=gzip.compress(OLD_LOG.encode())[:-8])
    assert readers(result) == READERS
    assert verdicts(result, "unread-input") == {"inconclusive"}


def test_rotated_logs_are_one_node(check, tmp_path):
    cut = OLD_LOG.rindex("\n", 0, OLD_LOG.index("Input length")) + 1
    (tmp_path / "prefill.log.1").write_text(OLD_LOG[:cut])
    info = capture("sglang-0.5.19/prefill-server_info.json")
    result = check(prefill_log=OLD_LOG[cut:], info_json=info)
    assert (len(result.json["target"]["nodes"]), readers(result)) == (1, READERS)


@pytest.mark.parametrize("restarted_in_the_log", [True, False])
def test_an_upgrade_does_not_clear_the_past(check, restarted_in_the_log):
    text = OLD_LOG + (capture("sglang-0.5.23/prefill.log") if restarted_in_the_log else "")
    info = capture("sglang-0.5.23/prefill-server_info.json")
    assert "inconclusive" in verdicts(check(prefill_log=text, prefill_json=info), "past-exposure")


def test_a_restart_of_one_release_keeps_its_version(check):
    info = capture("sglang-0.5.19/prefill-server_info.json")
    earlier = re.sub(r"'random_seed': \d+", "'random_seed': 1", OLD_LOG)
    assert readers(check(prefill_log=earlier, prefill_json=info)) == READERS


def test_a_version_is_not_lent_where_two_nodes_could_own_it(check):
    info = json.loads(capture("sglang-0.5.23/prefill-server_info.json"))
    model = {"model_path": info["model_path"]}
    logs = {f"{name}_log": log("prefill", 9000, 2048, **model) for name in "ab"}
    result = check(c_json=json.dumps(info), **logs)
    assert [n["version"] for n in result.json["target"]["nodes"]] == [None, None, "0.5.23"]


@pytest.mark.parametrize("content", ["", "Dear diary\n", b"\0\1\2" * 99, '{"a": 1}', "a: b\n"])
def test_an_empty_or_foreign_file_is_never_a_pass(check, content):
    alone = check("x.log", x_log=content)
    assert (alone.status, alone.out) == (2, "")
    assert "x.log" in alone.err
    assert verdicts(check(NEW, "."), "unread-input") == {"inconclusive"}


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["absent.log"], "cannot read"),
        (["x.zip"], "unpack"),
        ([OLD, "--engine-version=latest"], "such as"),
        (["x.zip", "--output=x.zip"], "named twice"),
    ],
)
def test_bad_usage(check, arguments, says):
    result = check(*arguments, x_zip=b"PK\x03\x04")
    assert result.status == 2
    assert says in result.err


def test_a_command_reads_no_file_outside_its_folder(check, tmp_path):
    (tmp_path / "in").mkdir()
    for folder, path, read in ((tmp_path, "..", False), (tmp_path / "in", ".", True)):
        (folder / "c.yaml").write_text("model-path: org/from-config\n")
        (tmp_path / "in" / "run.sh").write_text(f"sglang serve --config {path}/c.yaml\n")
        (node,) = check("in").json["target"]["nodes"]
        assert (node["model"] == "org/from-config") is read


def test_two_roles_logs_in_one_stream_are_two_nodes(check):
    result = check(all_log=log("prefill", 681_280) + log("decode", 2_040_000))
    assert {node["role"] for node in result.json["target"]["nodes"]} == {"prefill", "decode"}
    assert "pool-below-context" in failures(result)


@pytest.mark.parametrize(("setting", "verdict"), [("", "pass"), ("verify_salt = false", "fail")])
def test_a_gateway_clears_a_lost_salt_only_if_it_proves_salts(check, setting, verdict):
    config = f'secret_file = "s"\n[[upstream]]\nurl = "http://127.0.0.1:1"\n{setting}\n'
    result = check(".", "--engine-version=0.5.23", a_log=log("null", 9000, 2048), g_toml=config)
    assert verdicts(result, "salt-dropped") == {verdict}


@pytest.mark.parametrize(("router", "verdict"), [("{}", "pass"), ("{route: {}}", "fail")])
def test_kserves_route_publishes_an_engine(check, router, verdict):
    manifest = (
        "apiVersion: serving.kserve.io/v1alpha1\nkind: LLMInferenceService\nmetadata: {name: m}\n"
        f"spec: {{model: {{uri: 'hf://org/model'}}, router: {router}}}\n"
    )
    assert verdicts(check(m_yaml=manifest), "exposed-route") == {verdict}
