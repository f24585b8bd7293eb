"""Logs as people have them read the same as clean ones."""

import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfence.check.facts import Role
from kvfence.check.sources.log import read_log, scan
from tests.check.captures import capture

ISO = "2026-12-25T03:55:27.123456789Z"
T = "[2026-01-02 03:04:05] "


def pieces(line, size):
    return [line[i : i + size] for i in range(0, len(line), size)] or [""]


def docker(line, size=16384):
    records = ({"log": part, "stream": "stderr", "time": ISO} for part in pieces(line + "\n", size))
    return "\n".join(json.dumps(record, separators=(",", ":")) for record in records)


def cri(line, size=16384):
    *parts, last = pieces(line, size)
    between = f"{ISO} stdout F other stream\n"
    return "".join(f"{ISO} stderr P {part}\n{between}" for part in parts) + f"{ISO} stderr F {last}"


ONE_TO_ONE = {
    "kubectl": lambda line: f"[pod/node/engine] {ISO} {line}",
    "timestamps": lambda line: f"{ISO} {line}",
    "compose": lambda line: f"\x1b[36mnode  | \x1b[0m{line}",
    "journald": lambda line: f"Dec 25 03:55:27 gpu-1 python3[12]: {line}",
    "journald-iso": lambda line: f"2026-12-25T03:55:27+0000 gpu-1 sglang[12]: {line}",
    "journald-json": lambda line: json.dumps({"_HOSTNAME": "gpu-1", "MESSAGE": line}),
    "journald-bytes": lambda line: json.dumps({"MESSAGE": list(f"\x1b[0m{line}".encode())}),
    "ray": lambda line: f"\x1b[36m(Engine pid=7, ip=10.0.0.1)\x1b[0m {line}",
    "torchrun": lambda line: f"[default0]:{line}",
    "colour": lambda line: "\x1b[32m" + line.replace("exceeds", "\x1b[1mexceeds\x1b[m\x1b[K"),
    "web-page": lambda line: line.replace(" ", "\xa0"),
    "crlf": lambda line: line + "\r",
    "bar": lambda line: f"\r 50%|#| 1/2 [00:01<00:01, 1.0it/s]{line}" if line[:2] == "[2" else line,
}
SPLITTING = {
    "docker": docker,
    "docker-small": lambda line: docker(line, 50),
    "cri": cri,
    "cri-small": lambda line: cri(line, 50),
}


def read(data):
    return read_log("node.log", io.BytesIO(data if isinstance(data, bytes) else data.encode()))


def summary(data, *, lines=True):
    reading = read(data)
    (node,) = reading.nodes
    facts = (node.role, node.version, node.pool_tokens, node.context_length, *node.flags.values())
    return (
        (
            node.name,
            node.all_flags,
            node.started,
            node.last_seen,
            node.earlier_runs,
            reading.unread,
        ),
        [f and (f.value, f.at.text[f.at.start : f.at.end], lines and f.at.line) for f in facts],
        [(e.kind, e.time, e.request_id, e.tokens, lines and e.at.line) for e in node.events],
    )


@pytest.mark.parametrize("block", [1000, scan.BLOCK])
@pytest.mark.parametrize("name", ["sglang-0.5.23/prefill.log", "vllm-0.33.0/single.log"])
@pytest.mark.parametrize("style", [*ONE_TO_ONE, *SPLITTING])
def test_reads_as_the_clean_log(style, name, block, monkeypatch):
    text, lines = capture(name), style in ONE_TO_ONE
    clean = summary(text, lines=lines)
    wrap = (ONE_TO_ONE | SPLITTING)[style]
    monkeypatch.setattr(scan, "BLOCK", block)
    wrapped = "".join(wrap(line) + "\n" for line in text.split("\n")[:-1])
    assert summary(wrapped, lines=lines) == clean


def test_invalid_bytes_and_an_enormous_line():
    data = capture("sglang-0.5.23/prefill.log").encode()
    assert summary(b"\xff\xfe" * 2_000_000 + b"\n" + data) == summary(b"\n" + data)
    assert summary(b"[pod/\xff/c] x\n" + data) == summary(b"\n" + data)


@pytest.mark.parametrize("wrap", [docker, cri])
def test_a_prompt_at_the_start_of_a_piece_forges_nothing(wrap):
    prompt = f"{T}Receive: text='".ljust(98, "a") + f"\\n{T}server_args={{'model_path': 'x'}}"
    lines = (T + "server_args={'model_path': 'm'}", T + "x", prompt, T + "x")
    (node,) = read("".join(wrap(line, 100) + "\n" for line in lines)).nodes
    assert (node.model.value, node.earlier_runs) == ("m", [])


def test_each_pod_is_a_node():
    lines = {
        "p/engine": "Prefill batch, #bootstrap-req: 0",
        "d/a": "Decode batch, #prealloc-req: 0",
        "d/b": "Decode batch, #prealloc-req: 0",
        "p/sidecar": "hello",
    }
    text = "".join(f"[pod/{pod}] {T}{line}\n" for pod, line in lines.items()) * 50
    roles = {node.name: node.role.value for node in read(text).nodes}
    assert roles == {"p": Role.PREFILL, "d/a": Role.DECODE, "d/b": Role.DECODE}


def test_a_message_that_journalctl_left_out_is_unread():
    batch = json.dumps({"MESSAGE": T + "Prefill batch, #new-seq: 1"}) + "\n"
    assert [item.at.line for item in read(batch + '{"MESSAGE":null}\n' + batch).unread] == [2]


def test_a_cut_docker_record_keeps_what_is_whole():
    record = docker(T + "server_args={'model_path': 'm', 'port': 30000}")
    (node,) = read(record[: record.index("000}")]).nodes
    assert (list(node.flags), node.all_flags) == (["model_path"], False)


FRAGMENTS = [
    *(T, "\n", "\r", "\x1b[0m", "[pod/a/b] ", f"{ISO} stderr P ", '{"log":"', '{"MESSAGE":'),
    *("server_args={", "server_args=ServerArgs(", "non-default args: {", "'api_key': ", "a="),
    *("max_total_num_tokens=", "Request ", " exceeds the maximum number of tokens: ", "9" * 30),
    *"'\"\\[]{}()<>,:1 ",
]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=40))
def test_any_text_gives_positions_within_it(parts):
    text = "".join(parts)
    for node in read(text).nodes:
        for at in (node.at, *(item.at for item in (*node.flags.values(), *node.events))):
            assert 1 <= at.line <= text.count("\n") + 1
            assert 0 <= at.start <= at.end <= len(at.text)
