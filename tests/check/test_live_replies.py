"""Saved replies, metrics and the gateway's configuration."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfence.check.facts import Program, Reading, Role
from kvfence.check.sources.gateway_config import read_gateway_config
from kvfence.check.sources.metrics import read_metrics
from kvfence.check.sources.server_info import read_reply
from kvfence.errors import InputError
from tests.check.captures import capture

INFO = capture("sglang-0.5.23/prefill-server_info.json")
METRICS = capture("sglang-0.5.23/decode-metrics.txt")
MODELS = '{"object":"list","data":[{"id":"m","owned_by":"vllm","max_model_len":4096}]}'
VLLM = {
    "vllm_config": {
        "model_config": {"model": "m", "max_model_len": 4096},
        "cache_config": {"enable_prefix_caching": True, "cache_dtype": "fp8"},
        "kv_transfer_config": {"kv_role": "kv_producer"},
    },
    "vllm_env": {"VLLM_SERVER_DEV_MODE": True},
    "system_env": {"vllm_version": "0.33.0 (git sha: abc)"},
}
GATEWAY = """secret_env = "KVFENCE_SECRET"
[[upstream]]
url = "http://a:1/v1"
max_input_tokens = 505
[[upstream]]
url = "http://b:1"
max_input_tokens = 5_050
"""


def shown(fact):
    return fact.at.text[fact.at.start : fact.at.end]


def changed(**members):
    return json.dumps(json.loads(INFO) | members)


@pytest.mark.parametrize("version", ["0.5.19", "0.5.23"])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("head", ["", "HTTP/1.1 100 Continue\r\n\r\nHTTP/2 200\r\ndate: x\r\n\r\n"])
def test_server_info(version, indent, head):
    body = json.loads(capture(f"sglang-{version}/prefill-server_info.json"))
    text = head + json.dumps(body, indent=indent)
    reading = read_reply("f", text)
    (node,) = reading.nodes
    facts = (node.version, node.role, node.pool_tokens, node.max_input_tokens, node.context_length)
    assert [fact.value for fact in facts] == [version, Role.PREFILL, 512, 506, 2048]
    assert node.all_flags
    assert "launch_command" not in node.flags
    assert shown(node.pool_tokens) == '"max_total_num_tokens": 512'
    assert shown(node.pool_tokens) in text.split("\n")[node.pool_tokens.at.line - 1]
    assert (reading.unread, reading.secrets) == ([], set())


def test_smallest_rank_counts_and_voids_the_first_ranks_limit():
    states = [{"memory_usage": {"token_capacity": n}} for n in (512, 300)]
    (node,) = read_reply("f", changed(internal_states=states, context_length=None)).nodes
    assert (node.pool_tokens.value, node.max_input_tokens, node.context_length) == (300, None, None)


def test_filtered_reply_leaves_flags_open():
    (node,) = read_reply("f", '{"max_total_num_tokens": 9, "version": "0.0.0.dev1"}').nodes
    assert (node.all_flags, node.version) == (False, None)


def test_keys_are_collected_even_from_a_cut_reply():
    text = changed(
        api_key='o"ne',
        hicache_storage_backend_extra_config='{"password": "two", "u": "redis://u:five@h"}',
        launch_command="--admin-api-key=three --api four --port 1",
    )
    for reading in (read_reply("f", text), read_reply("f", text[:-5])):
        assert reading.secrets == {'o"ne', 'o\\"ne', "two", "three", "four", "five"}


@pytest.mark.parametrize(
    "text",
    [
        INFO[:9000],
        MODELS[:30],
        '{"version": "0.3',
        '{"error": "Unauthorized"}',
        '{"detail":"Not Found"}',
        "HTTP/1.1 401 Unauthorized\r\n\r\n",
        "<html><head><title>502 Bad Gateway</title>",
        '{"internal_states":' + "[" * 100_000,
    ],
    ids=range(8),
)
def test_a_failed_save_is_unread(text):
    reading = read_reply("f", text)
    assert (reading.nodes, len(reading.unread)) == ([], 1)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[1]",
        '{"name": "x", "version": "1.0.0"}',
        '{"kind": "Pod"',
        '{"log": "a"}\n{"log": "b"}',
        '{"error": {"message": "Too long", "type": "BadRequestError", "code": 400}}',
    ],
    ids=range(6),
)
@pytest.mark.parametrize("read", [read_reply, read_metrics, read_gateway_config])
def test_foreign_text_gives_nothing(read, text):
    assert read("f", text) == Reading()


def test_replies_saved_in_a_row():
    version, models = read_reply("f", '{"version":"0.33.0"}\n' + MODELS).nodes
    assert version.version.value == "0.33.0"
    assert (models.program, models.context_length.value) == (Program.VLLM, 4096)


def test_vllm_server_info():
    (node,) = read_reply("f", json.dumps(VLLM)).nodes
    assert (node.role.value, node.version.value, node.all_flags) == (Role.PREFILL, "0.33.0", False)
    assert node.flags["kv_cache_dtype"].value == "fp8"
    assert node.env["VLLM_SERVER_DEV_MODE"].value == "1"
    printed = "model='m', speculative_config=S(n=1, model='draft'), max_seq_len=64, x=1"
    (node,) = read_reply("f", json.dumps({"vllm_config": printed})).nodes
    assert (node.model.value, node.context_length.value, node.role) == ("m", 64, None)


def test_sglang_metrics():
    (node,) = read_metrics("f", METRICS).nodes
    assert (node.role.value, node.pool_tokens.value, node.context_length.value) == (
        Role.DECODE,
        2048,
        2048,
    )
    assert node.counters["sglang:decode_deferred_kv_release_total{outcome=drained}"].value == 2


def test_vllm_metrics():
    (node,) = read_metrics("f", capture("vllm-0.33.0/single-metrics.txt")).nodes
    assert (node.model.value, node.pool_tokens.value, node.all_flags) == ("smol", 23296, False)
    assert node.flags["enable_prefix_caching"].value is True
    assert shown(node.flags["prefix_caching_hash_algo"]) == 'prefix_caching_hash_algo="sha256"'


def test_scrape_of_several_targets():
    a, b, front = read_metrics(
        "f",
        """sglang:max_total_num_tokens{instance="a:1",dp_rank="0"} 2.04e+06
sglang:max_total_num_tokens{instance="a:1",dp_rank="1"} 681280.0
kvfence_guard_active{instance="a:1",mode="enforce",rank="0"} 1
kvfence_guard_active{instance="a:1",mode="enforce",rank="1"} 0
sglang_max_total_num_tokens{instance="b:1"} 7 1700000000000
vllm_router_requests_total{instance="r:1"} 3
""",
    ).nodes
    assert [(n.name, n.pool_tokens.value) for n in (a, b)] == [("a:1", 681280), ("b:1", 7)]
    assert a.counters["kvfence_guard_active{mode=enforce}"].value == 0
    assert (b.counters, front.program) == ({}, Program.VLLM_ROUTER)


@pytest.mark.parametrize("end", ['{a="b', "{} NaN\n", "{} 20"])
def test_broken_sample_is_unread(end):
    reading = read_metrics("f", f"# TYPE x gauge\nsglang:context_len{end}")
    assert (reading.nodes, [item.at.line for item in reading.unread]) == ([], [2])


def test_gateway_limit_is_the_largest_and_needs_every_upstream():
    (node,) = read_gateway_config("f", GATEWAY).nodes
    assert (node.max_input_tokens.value, node.max_input_tokens.at.line) == (5050, 7)
    assert {k: f.value for k, f in node.flags.items()} == {
        "upstreams": ["http://a:1", "http://b:1"]
    }
    (node,) = read_gateway_config("f", GATEWAY.replace("max_input_tokens = 505\n", "")).nodes
    assert node.max_input_tokens is None


@pytest.mark.parametrize(("old", "new"), [("505", "'x'"), ("505", ""), ("//a", "//u:hush@a")])
def test_broken_gateway_configuration(old, new):
    with pytest.raises(InputError, match=r"^f:\d(?!.*hush)"):
        read_gateway_config("f", GATEWAY.replace(old, new))


SEEDS = [
    (read_reply, json.dumps(VLLM, indent=1)),
    (read_reply, MODELS),
    (
        read_reply,
        '{"max_total_num_tokens":5,"internal_states":[{"memory_usage":{}}],"version":"0.5.9"}',
    ),
    (read_metrics, 'sglang:context_len{a="b"} 1.0\nvllm:cache_config_info{block_size="1"} 1\n'),
    (read_gateway_config, GATEWAY),
]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    st.sampled_from(SEEDS),
    st.integers(0, 300),
    st.integers(0, 9),
    st.text('{}[]",:=\\\n 1e-é', max_size=5),
)
def test_damage_gives_a_reading_or_an_input_error(seed, start, length, new):
    read, text = seed
    start %= len(text)
    with suppress(InputError):
        for node in read("f", text[:start] + new + text[start + length :]).nodes:
            for fact in node.flags.values():
                assert 0 <= fact.at.start <= fact.at.end <= len(fact.at.text)
