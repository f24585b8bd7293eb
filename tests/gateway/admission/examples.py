"""Requests, what nodes say of themselves, and a tokenizer."""

import json
from functools import partial

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from kvfence.gateway import stamp
from kvfence.gateway.refusal import Refusal
from kvfence.wire.messages import Route

Bound = partial(stamp.Bound, body=b"")


def user(content):
    return [{"role": "user", "content": content}]


def text(prompt):
    return Bound(Route.COMPLETIONS, {"prompt": prompt})


def chat(content, **fields):
    return Bound(Route.CHAT, {"messages": user(content), **fields})


def listing(owner, *more):
    base = {"id": "m", "owned_by": owner, "root": "/srv/m", "max_model_len": 2048}
    return {"/v1/models": {"data": [base, *more]}}


def sglang(mode, first_refused, version="0.5.19", pool=8192, ranks=(), **flags):
    info = {"disaggregation_mode": mode, "max_req_input_len": first_refused, "version": version}
    info["internal_states"] = [{"memory_usage": {"token_capacity": size}} for size in ranks]
    return listing("sglang") | {"/server_info": info | {"max_total_num_tokens": pool, **flags}}


VLLM = listing("vllm") | {"/version": {"version": "0.33.0"}, "/metrics": "vllm:cache_config_info"}


def write_tokenizer(folder, template):
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    cut = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    whole = json.loads(tokenizer.to_str()) | {"truncation": cut}
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    config = {"chat_template": template, "bos_token": {"content": "<s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


async def refusal(admission, bound, status=400):
    assert not admission.fits_by_size(bound)
    with pytest.raises(Refusal) as caught:
        await admission.admit(bound)
    assert caught.value.status == status
    return caught.value
