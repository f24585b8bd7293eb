"""Each kind of input as people save, paste or type it: read the same, or reported. Never lost."""

import json
import re

import pytest

from kvfence.check.inputs import read_inputs

SAMPLES = {
    "pod.yaml": "kind: Pod\nmetadata:\n  name: chat\nspec:\n  containers:\n"
    '  - image: "vllm/vllm-openai:v0.20.0"\n    args: [--model, m, --max-model-len, "4096"]\n',
    "compose.yaml": "services:\n  chat:\n    image: vllm/vllm-openai:v0.20.0\n"
    '    command: --model m\n    environment:\n      VLLM_SERVER_DEV_MODE: "1"\n',
    "run.sh": 'export VLLM_SERVER_DEV_MODE="1"\nvllm serve m \\\n  --max-model-len 4096\n',
    "config.yaml": 'model: m\nmax-model-len: 4096\nprefix-caching-hash-algo: "xxhash"\n',
    "front.toml": 'secret_env = "S"\n[[upstream]]\nurl = "http://chat:8000"\nverify_salt = false\n',
    "reply.json": '{"model_path": "m", "max_total_num_tokens": 8192, "version": "0.5.19"}\n',
    "scrape.txt": "# TYPE sglang:max_total_num_tokens gauge\n"
    'sglang:max_total_num_tokens{model_name="m"} 8192.0\n',
    "chat.env": 'PATH=/usr/bin\nVLLM_SERVER_DEV_MODE="1"\nHOSTNAME=chat\n',
}
UNDONE = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "fence": lambda text: f"```text\n{text}```\n",
    "colours": lambda text: re.sub(r"(?m)^.+$", "\x1b[32m\\g<0>\x1b[0m", text),
    "padding": lambda text: text + "\0\0",
}
SPOILT = {
    "title": lambda text: f"Production set-up\n\n{text}",
    "prompt": lambda text: f"$ cat file\n{text}",
    "numbered": lambda text: "".join(f"{n}\t{x}\n" for n, x in enumerate(text.splitlines())),
    "quoted": lambda text: re.sub(r"(?m)^(?=.)", "> ", text),
    "curly quotes": lambda text: re.sub('"([^"]*)"', "\u201c\\1\u201d", text),
    "zero width": lambda text: re.sub("(?=VLLM_|prefix-|verify_|--max)", "\u200b", text),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "one line": lambda text: text.replace("\n", " "),
    "one string": json.dumps,
    "spaced": lambda text: re.sub(r"(?m)^(VLLM_\w+)=", r"\1 = ", text),
    "hole": lambda text: text.replace("\n", "\n\0\0\n", 1),
}


def read(folder, name, text):
    """In a folder, where a file that nothing reads would go unnoticed."""
    (folder / name).write_bytes(text.encode())
    reading, _ = read_inputs([str(folder)])
    facts = [
        (
            node.program,
            [fact and fact.value for fact in (node.image, node.version, node.pool_tokens)],
            {key: fact.value for key, fact in (node.flags | node.env).items()},
        )
        for node in reading.nodes
    ]
    return facts, reading.unread


@pytest.mark.parametrize("name", SAMPLES)
def test_what_can_be_undone_reads_like_the_clean_file(tmp_path, name):
    facts, unread = read(tmp_path, name, SAMPLES[name])
    assert facts
    assert not unread
    for change, edit in UNDONE.items():
        assert read(tmp_path, name, edit(SAMPLES[name])) == (facts, []), change


@pytest.mark.parametrize("name", SAMPLES)
def test_a_spoilt_file_reads_the_same_or_is_reported(tmp_path, name):
    clean, _ = read(tmp_path, name, SAMPLES[name])
    for change, edit in SPOILT.items():
        facts, unread = read(tmp_path, name, edit(SAMPLES[name]))
        assert unread or facts == clean, change


def test_curly_quotes_in_prose_are_no_fault(tmp_path):
    text = SAMPLES["pod.yaml"] + "# it said: \u201cno\u201d\nnote: a \u201cchat\u201d model\n"
    facts, unread = read(tmp_path, "pod.yaml", text)
    assert facts
    assert not unread


def test_a_makefiles_variables_are_no_node(tmp_path):
    assert read(tmp_path, "Makefile", "VLLM_VERSION=0.20.0\n") == ([], [])
