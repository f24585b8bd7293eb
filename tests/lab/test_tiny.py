import json
import math
import re
import struct

import pytest
from tokenizers import Tokenizer

from kvfence.audit import markers, prompts
from kvfence.audit.markers import Marker
from lab import tiny
from lab.workload import WORDS

CHECKPOINTS = [name for name, family in tiny.FAMILIES.items() if family.tensors]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_every_build_has_the_same_weights(name, tmp_path, monkeypatch):
    first = tiny.build(name) / "model.safetensors"
    monkeypatch.setenv("KVFENCE_LAB_CACHE", str(tmp_path / "another"))
    second = tiny.build(name) / "model.safetensors"
    assert first != second
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_index_accounts_for_every_byte(name):
    content = (tiny.build(name) / "model.safetensors").read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    index, end = json.loads(content[8 : 8 + length]), 0
    del index["__metadata__"]
    for tensor in index.values():
        assert tensor["data_offsets"] == [end, end := end + 4 * math.prod(tensor["shape"])]
    assert 8 + length + end == len(content)


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_the_tokenizer_keeps_any_text_and_counts_the_loads_words(name):
    tokenizer = Tokenizer.from_file(str(tiny.build(name) / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0 on
    assert [*tokenizer.encode("<|im_end|>").ids] == [tiny.FAMILIES[name].config["eos_token_id"]]
    text = "".join(map(chr, range(0x800))) + "語🙂"
    assert tokenizer.decode(tokenizer.encode(text).ids) == text
    assert len(tokenizer.encode(" a " + " ".join(WORDS)).ids) == 1 + len(WORDS)


def test_a_copying_model_has_a_token_for_each_word_of_an_audits_prompt():
    """It matches on four tokens, so a word in several would make it lose its place."""
    tokenizer = Tokenizer.from_file(str(tiny.build("tiny-llama-copy") / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    marker = Marker(" ".join([*markers.WORDS, *markers.FILLER_WORDS]), "A", "tail")
    prompt = prompts.ask(marker, marker, prompts.FILLER_CYCLE)
    assert len(tokenizer.encode(prompt).ids) == len(re.findall(r"\w+|[^\w ]", prompt))
