"""Sources that `kvfence check` must keep apart, and what it shows of the nodes."""

import json

import pytest

from tests.check.captures import capture
from tests.check.test_command import OLD_LOG, check, log, verdicts  # noqa: F401
from tests.cli.conftest import kvfence  # noqa: F401

# ruff: noqa: F811

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def compose(name, version, flags="", model=MODEL):
    return (
        f"services:\n  {name}:\n    image: lmsysorg/sglang:v{version}\n"
        f"    command: sglang serve {model} --disaggregation-mode prefill {flags}\n"
    )


def info(**fields):
    reply = json.loads(capture("sglang-0.5.23/prefill-server_info.json"))
    return json.dumps(reply | {"model_path": "org/model", "served_model_name": None} | fields)


def nodes(result):
    return result.json["target"]["nodes"]


@pytest.mark.parametrize(
    ("files", "verdict"),
    [
        ({"compose_yaml": compose("prefill", "0.5.19")}, "fail"),
        ({"compose_yaml": compose("prefill", "0.5.23")}, "inconclusive"),
        ({"compose_yaml": compose("prefill", "0.5.20")}, "inconclusive"),
        ({"version_json": '{"version": "0.5.23"}'}, "inconclusive"),
        ({"prefill-version_json": '{"version": "0.5.23"}'}, "inconclusive"),
    ],
)
def test_todays_version_does_not_clear_an_older_log(check, files, verdict):
    assert verdicts(check(prefill_log=OLD_LOG, **files), "past-exposure") == {verdict}


def test_a_log_takes_the_version_of_a_manifest_that_fits_it(check):
    text = capture("sglang-0.5.23/prefill.log")
    (node,) = nodes(check(prefill_log=text, compose_yaml=compose("prefill", "0.5.23")))
    assert node["version"] == "0.5.23"


@pytest.mark.parametrize(("pool", "seed", "count"), [(512, 1, 1), (512, 2, 2), (256, 1, 2)])
def test_another_nodes_reply_does_not_hide_a_log(check, pool, seed, count):
    result = check(a_log=log("prefill", pool, 2048, random_seed=seed), b_json=info(random_seed=1))
    assert len(nodes(result)) == count


@pytest.mark.parametrize(("version", "verdict"), [("0.5.19", "fail"), ("0.5.23", "pass")])
def test_a_running_node_does_not_hide_another_workload(check, version, verdict):
    result = check(a_json=info(), compose_yaml=compose("other", version, model="org/model"))
    assert verdicts(result, "engine-advisory") == {verdict, "pass"}


@pytest.mark.parametrize(("name", "lent"), [("decode_env", False), ("prefill_env", True)])
def test_an_environment_goes_only_to_its_role(check, name, lent):
    (node,) = nodes(check(a_json=info(), **{name: "PATH=/bin\nHOME=/root\nHOSTNAME=a\n"}))
    assert ("environment" in node["sources"]) is lent


@pytest.mark.parametrize("model", ["s3://u:hunter2Zq@h/m", "s3://h/m?token=hunter2Zq"])
def test_a_credential_in_a_models_url_is_hidden(check, model):
    result = check(run_sh=f"vllm serve '{model}'\n")
    assert "hunter2Zq" not in result.out
    assert nodes(result)[0]["model"].startswith("s3://")


def test_the_table_shows_a_default_backend(check):
    (node,) = nodes(check(compose_yaml=compose("prefill", "0.5.23")))
    assert (node["role"], node["backend"]) == ("prefill", "mooncake")


def test_a_fix_on_one_of_two_nodes_shows_as_fixed(check, kvfence, tmp_path):
    for name, pool in (("old", 681_280), ("new", 2_040_000)):
        logs = {"a_log": log("prefill", 681_280), "b_log": log("decode", pool)}
        (tmp_path / name).write_text(check("a.log", "b.log", **logs).out)
    result = kvfence("diff", "old", "new", "--format=json")
    assert result.status == 0
    fixed = {change["id"]: change["places"] for change in result.json["fixed"]}
    assert fixed == {"pool-below-context": ["b"], "decode-reserve": ["b"]}


def test_a_vllm_pool_passes_only_when_read(check):
    assert verdicts(check("a.sh", a_sh="vllm serve m\n"), "pool-below-context") == {"skipped"}
    started = check("a.log", a_log=capture("vllm-0.33.0/single.log"))
    assert verdicts(started, "pool-below-context") == {"pass"}


def test_broken_yaml_is_named(check):
    result = check(compose_yaml="services:\n  a:\n    image: [vllm\n")
    assert result.status == 2
    assert "compose.yaml" in result.err


SWITCH = "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE"
DUMP = "PATH=/bin\nHOSTNAME=a\n"


def launched(version, variable):
    text = compose("prefill", version, model="org/model")
    return f"{text}    environment: [{variable}]\n"


@pytest.mark.parametrize("log_name", ["prefill_log", "pod_log"])
@pytest.mark.parametrize(
    ("running", "verdict"), [(f"{SWITCH}=1", "pass"), (f"{SWITCH}=0", "fail"), ("", "inconclusive")]
)
def test_the_running_environment_outranks_the_manifest(check, log_name, running, verdict):
    files = {log_name: log("prefill", 9000, 2048), "prefill_env": DUMP + running}
    result = check(compose_yaml=launched("0.5.20", f"{SWITCH}=1"), **files)
    assert verdicts(result, "deferred-release") == {verdict}


@pytest.mark.parametrize(
    ("declared", "listed", "verdict"),
    [(0, 1, "inconclusive"), (1, 0, "inconclusive"), (1, 1, "pass")],
)
def test_part_of_an_environment_must_agree_with_the_manifest(check, declared, listed, verdict):
    manifest = launched("0.5.23", f"{SWITCH}={declared}")
    result = check(compose_yaml=manifest, prefill_env=f"{SWITCH}={listed}\n")
    assert verdicts(result, "deferred-release") == {verdict}


def test_an_environment_does_not_outrank_the_engines_own_log(check):
    warning = "WARNING 12-25 04:13:19 [api_server.py:1] SECURITY WARNING: Development endpoints are enabled!\n"  # noqa: E501
    files = {"a_log": capture("vllm-0.33.0/single.log") + warning}
    for more in ({}, {"a_env": "VLLM_SERVER_DEV_MODE=0\n"}):
        assert "fail" in verdicts(check(**files, **more), "exposed-route")


def test_the_running_version_outranks_the_images_tag(check):
    files = {"pod_log": log("prefill", 9000, 2048), "version_json": '{"version": "0.5.19"}'}
    (node,) = nodes(check(compose_yaml=launched("0.5.23", "A=1"), **files))
    assert node["version"] == "0.5.19"


@pytest.mark.parametrize("name", ["HF_TOKEN", "KVFENCE_GUARD_KEY"])
def test_an_environment_does_not_hide_a_key_in_the_manifest(check, name):
    key = f"{name}=hunter2Zq"
    result = check(compose_yaml=launched("0.5.23", key), prefill_env=DUMP + key)
    assert verdicts(result, "secret-exposed") == {"fail"}
    assert "hunter2Zq" not in result.out


def test_one_engines_version_is_not_lent_to_the_other(check):
    files = {"prefill_log": OLD_LOG, "run_sh": "vllm serve m\n"}
    result = check(".", "--engine-version=0.33.0", **files)
    assert (result.status, "sglang=" in result.err) == (2, True)
    assert verdicts(check(".", "--engine-version=vllm=0.33.0"), "past-exposure") == {"inconclusive"}


@pytest.mark.parametrize(
    ("name", "target", "lost"),
    [
        ("more", "..", True),
        ("prefill.log", "gone", True),
        ("latest", ".", False),
        ("prefill", ".store", True),
        ("x.log", "x.log", True),
    ],
)
def test_a_link_that_is_not_followed_is_reported(check, tmp_path, name, target, lost):
    (tmp_path / "in/.store").mkdir(parents=True)
    (tmp_path / "in" / "a.log").write_text(log("null", 9000, 2048))
    (tmp_path / "in" / name).symlink_to(target)
    assert bool(verdicts(check("in"), "unread-input")) is lost
