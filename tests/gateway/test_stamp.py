import copy
import json

import pytest

from kvfence.gateway import stamp
from kvfence.gateway.refusal import Refusal
from kvfence.salt import derive_salt, narrow_salt
from kvfence.wire.messages import Route

A, B = stamp.Binding("aa", ("ka",), ("mine",)), stamp.Binding("bb", ("kb",))
USER = {"role": "user", "content": "hi"}
LEAST = {
    Route.COMPLETIONS: {"prompt": "hi"},
    Route.CHAT: {"messages": [USER]},
    Route.RESPONSES: {"input": "hi"},
    Route.MESSAGES: {"messages": [USER]},
    Route.EMBEDDINGS: {"input": "hi"},
}
FORBIDDEN = """bootstrap_host bootstrap_port bootstrap_room rid request_id session_id session_params
custom_logit_processor custom_params priority custom_labels mm_hashes routed_dp_rank input_ids
disagg_prefill_dp_rank data_parallel_rank return_hidden_states return_routed_experts background
kv_transfer_params ec_transfer_params vllm_xargs features previous_input_messages prompt_embeds
chat_template nvext watermark mm_processor_kwargs images_config embed_overrides conversation
truncate_prompt_tokens truncation_side container Cache_Salt cacheSalt Model never_heard_of"""


def parse(route, fields, **options):
    return stamp.parse(route, json.dumps(LEAST[route] | fields).encode(), **options)


def sent(route, fields, binding=A, **options):
    return json.loads(stamp.bind(parse(route, fields, **options), binding).body)


def refused(route, fields, **options):
    with pytest.raises(Refusal) as caught:
        sent(route, fields, **options)
    assert caught.value.status == 400
    assert caught.value.param in caught.value.message
    return caught.value.param


def parts(*content, key="messages"):
    return {key: [{"role": "user", "content": list(content)}]}


def test_salts_match_vectors_from_openssl():
    assert derive_salt(b"secret", "acme") == (
        "9021c5f99aa4b36a160219d0242c3a15ac5518569512077a676bcf9ce8cdba41"
    )
    assert narrow_salt("a", "b") == (
        "bc8f81bead511c9ff61f249ec4e94860df26eed6be904e485effd125c201bbed"
    )


def test_principals_never_run_together():
    principals = [("ab",), ("a", "b"), ("ab", ""), ("", "ab"), ("a\0b",), ("\ud800",)]
    salts = {derive_salt(b"s", *principal) for principal in principals} | {narrow_salt("s", "ab")}
    assert len(salts) == len(principals) + 1
    with pytest.raises(ValueError, match="secret"):
        derive_salt(b"", "acme")
    with pytest.raises(ValueError, match="empty"):
        stamp.stamp("completions", b'{"prompt":"x"}', "")


@pytest.mark.parametrize("route", Route)
def test_every_route_is_salted_and_a_caller_only_narrows(route):
    for own in ({}, {"cache_salt": None}, {"cache_salt": ""}):
        assert sent(route, own) == LEAST[route] | {"cache_salt": "aa"}
    assert sent(route, {"cache_salt": "bb"})["cache_salt"] == narrow_salt("aa", "bb")
    keyed = sent(route, {"extra_key": "bb"})
    assert "extra_key" not in keyed
    assert keyed["cache_salt"] not in ("aa", "bb", narrow_salt("aa", "bb"))


@pytest.mark.parametrize("route", Route)
def test_forbidden_fields_are_refused_by_name_unless_null(route):
    for name in FORBIDDEN.split():
        assert refused(route, {name: "auto"}) == name
        assert sent(route, {name: None}).get(name) is None


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (Route.CHAT, {"stream": "true"}, "stream"),
        (Route.CHAT, {"max_tokens": True}, "max_tokens"),
        (Route.CHAT, {"max_tokens": 10**30}, "max_tokens"),
        (Route.CHAT, {"model": ["m"]}, "model"),
        (Route.CHAT, {"cache_salt": ["x"]}, "cache_salt"),
        (Route.CHAT, {"lora_path": ["mine", "theirs"]}, "lora_path"),
        (Route.CHAT, {"reasoning_effort": "free text"}, "reasoning_effort"),
        (Route.CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, ".chat_template"),
        (Route.CHAT, {"messages": [{"role": "System", "content": "x"}]}, "[0].role"),
        (Route.CHAT, {"messages": [USER | {"audio": {"id": "x"}}]}, "[0].audio"),
        (Route.CHAT, parts({"type": "image_embeds"}), "[0].type"),
        (Route.CHAT, parts({"type": "text", "text": "", "image_embeds": "x"}), ".image_embeds"),
        (Route.CHAT, parts({"type": "file", "file": {"file_id": "f"}}), ".file_id"),
        (Route.CHAT, parts({"type": "image_url", "image_url": {"url": "a.png"}}), ".url"),
        (Route.CHAT, parts({"type": "image_url", "image_url": {"content_hash": "h"}}), "_hash"),
        (Route.COMPLETIONS, {"prompt": ["1", 2]}, "prompt"),
        (Route.EMBEDDINGS, {"input": [{"image": "x"}]}, "input"),
        (Route.RESPONSES, {"prompt": {"id": "p"}}, "prompt"),
        (Route.RESPONSES, {"background": 0}, "background"),
        (Route.RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "[0].type"),
        (Route.RESPONSES, {"input": [{"id": "x"}]}, "[0].role"),
        (Route.RESPONSES, {"tools": [{"type": "file_search"}]}, "[0].type"),
        (Route.RESPONSES, parts({"type": "input_image", "file_id": "f"}, key="input"), ".file_id"),
        (
            Route.MESSAGES,
            parts(
                {"type": "tool_result", "content": [{"type": "image", "source": {"type": "file"}}]}
            ),
            "messages[0].content[0].content[0].source.type",
        ),
    ],
)
def test_nested_and_lax_forms_are_refused(route, fields, param):
    assert refused(route, fields).endswith(param)


def test_harmless_forms_pass_and_hints_are_dropped():
    fields = {
        "lora_path": "mine",
        "top_k": 5,
        "chat_template_kwargs": {"enable_thinking": False},
        "tools": [{"function": {"name": "f", "parameters": {"uuid": "x", "file_id": "y"}}}],
    }
    expected = LEAST[Route.CHAT] | fields | {"cache_salt": "aa"}
    assert sent(Route.CHAT, fields | {"service_tier": "auto", "store": True}) == expected
    assert sent(Route.RESPONSES, {"background": False, "truncation": "disabled"})["input"] == "hi"


def test_extra_fields_cannot_reopen_a_rule():
    extra = ("priority", "rid", "CACHE_\u017fALT", "cacheSalt")
    assert sent(Route.CHAT, {"priority": 1}, extra_fields=extra)["priority"] == 1
    for name in extra[1:]:
        with pytest.raises(Refusal):
            sent(Route.CHAT, {name: "x"}, extra_fields=extra)


def test_names_are_scoped_and_the_parsed_request_is_left_alone():
    image = {"type": "image_url", "uuid": "same", "image_url": {"url": "data:,", "uuid": "same"}}
    parsed = parse(Route.CHAT, parts(image, image) | {"user": "same", "prompt_cache_key": "same"})
    before = copy.deepcopy(parsed.fields)
    first, other, again = (stamp.bind(parsed, binding) for binding in (A, B, A))
    assert parsed.fields == before
    assert first.body == again.body
    assert b"same" not in first.body
    for name in ("user", "prompt_cache_key", "messages"):
        assert first.fields[name] != other.fields[name]
    item = sent(Route.RESPONSES, {"input": [{"type": "reasoning", "id": "rs_theirs"}]})["input"][0]
    assert item["id"].startswith("rs_")
    assert "theirs" not in item["id"]
    assert "aa" not in repr(first) + repr(A)


def test_duplicate_and_escaped_keys_leave_as_one():
    body = rb'{"prompt":"x","cache_salt":"bb","cache\u005fsalt":null}'
    assert stamp.stamp("completions", body, "aa") == b'{"prompt":"x","cache_salt":"aa"}'


@pytest.mark.parametrize(
    "value", [b"NaN", b"1e999", b"9" * 5000, rb'"\ud800"', b'"\xff"', b"[" * 10**6, b"1}{"], ids=len
)
def test_what_parsers_disagree_on_is_refused(value):
    with pytest.raises(Refusal):
        stamp.parse(Route.COMPLETIONS, b'{"prompt":"x","seed":%b}' % value)


@pytest.mark.parametrize("body", [b"", b"[]", b'\xef\xbb\xbf{"prompt":"x"}', b"{}"])
def test_a_body_must_be_a_request(body):
    with pytest.raises(Refusal):
        stamp.parse(Route.COMPLETIONS, body)


@pytest.mark.parametrize("core", [b"[]", b"{}", b'{"a":1}'])
def test_depth_is_exact(core):
    body = b'{"prompt":"[[[[[[[[[[","stop":%b}' % (b'[{"a":' * 3 + core + b"}]" * 3)
    assert stamp.parse(Route.COMPLETIONS, body, depth=8).fields == json.loads(body)
    with pytest.raises(Refusal, match="7 levels"):
        stamp.parse(Route.COMPLETIONS, body, depth=7)


def test_split_adapter():
    known = {"llama3", "llama3:8b"}
    assert stamp.split_adapter("llama3:8b", known) == ("llama3:8b", None)
    assert stamp.split_adapter("llama3:8b:sql", known) == ("llama3:8b", "sql")
    assert stamp.split_adapter("llama3:sql", known) == ("llama3", "sql")
    assert stamp.split_adapter("other:sql", known) == ("other:sql", None)


def test_headers():
    headers = {"anthropic-version": "1", "anthropic-beta": "a\r\nb: c", "x-request-id": "r"}
    assert stamp.forwarded_headers(Route.MESSAGES, headers) == [("anthropic-version", "1")]
    assert stamp.forwarded_headers(Route.CHAT, headers) == []
