"""A rejection in a log that was cut, folded, joined or shared is never a pass."""

import gzip
import io
import json
from urllib.parse import quote, quote_plus

import pytest

from kvfence.check.facts import Fact, Position
from kvfence.check.inputs import read_inputs
from kvfence.check.merge import merge
from kvfence.check.rules import past_exposure
from kvfence.check.sources.log import read_log
from tests.check.test_log_exports import DECODE, GUARD, PREFILL, REJECT, T, V, read, verdicts

GUARDED = GUARD + " admission=1"
LATER = "[2026-01-02 05:00:00] Decode batch, #prealloc-req: 0"
END = "[2026-01-02 05:00:00] ready"


def judged(version, **logs):
    files = ((name, io.BytesIO("\n".join([*rows, ""]).encode())) for name, rows in logs.items())
    nodes = [node for name, file in files for node in read_log(name, file).nodes]
    inventory = merge(nodes, {None: Fact(version, Position("x"))})
    return {type(result).__name__ for result in past_exposure.check(inventory)}


@pytest.mark.parametrize("width", range(36, 130, 3))
def test_a_cut_or_folded_rejection(width):
    folded = (REJECT[at : at + width] for at in range(0, len(REJECT), width))
    assert verdicts(PREFILL, REJECT[:width], END) in ({"Fail"}, {"Inconclusive"})
    assert verdicts(PREFILL, *folded, END) in ({"Fail"}, {"Inconclusive"})


@pytest.mark.parametrize(
    "line",
    [
        REJECT.replace(" ", "&nbsp;"),
        REJECT.replace(" ", "  "),
        quote(REJECT),
        quote_plus(REJECT),
        f"{T}Receive: obj=GenerateReqInput(te{REJECT}",
    ],
)
def test_a_respelt_or_overwritten_rejection(line):
    assert verdicts(PREFILL, line, END) == {"Inconclusive"}


def test_other_messages_about_lengths_are_no_rejections():
    others = ("current limit exceeds maximum limit", "Input length (9) exceeds the context")
    assert verdicts(PREFILL, *(T + line for line in others), END) == {"Pass"}


@pytest.mark.parametrize(
    "data",
    [
        f"{PREFILL}\n".encode() + f"{REJECT}\r\n".encode("utf-16"),
        b"".join(b"\2\0\0\0" + len(r).to_bytes(4) + f"{r}\n".encode() for r in (PREFILL, REJECT)),
        json.dumps(f"{PREFILL}\n{REJECT}\n").encode(),
        f"#7 0.1 {PREFILL}\n#7 9.5 {REJECT}\n".encode(),
    ],
    ids=["utf-16-appended", "docker-api", "json-string", "buildkit"],
)
def test_more_ways_of_saving(tmp_path, data):
    (tmp_path / "node.log").write_bytes(data)
    (node,) = read_inputs([str(tmp_path)])[0].nodes
    assert [event.tokens for event in node.events] == [600]


@pytest.mark.parametrize(
    ("start", "rest", "why"),
    [
        (PREFILL, gzip.compress(REJECT.encode()), "gzip"),
        (V + "vLLM API server version 0.33.0", REJECT.encode(), "vLLM"),
        (PREFILL, f"(A pid=1) {REJECT} [repeated 3x across cluster]".encode(), "Ray"),
    ],
    ids=["gzip", "vllm", "ray"],
)
def test_what_a_log_hides_is_reported(start, rest, why):
    (unread,) = read_log("node.log", io.BytesIO(f"{start}\n".encode() + rest)).unread
    assert (why in unread.problem, unread.at.line) == (True, 2)
    assert read(f"{PREFILL}\n(A pid=1) {REJECT}\n").unread == []


@pytest.mark.parametrize(
    ("prefill", "decode", "expected"),
    [
        ([], [], "Pass"),
        ([PREFILL, GUARDED], [DECODE, GUARDED], "Pass"),
        ([PREFILL], [], "Inconclusive"),
        ([], [DECODE], "Inconclusive"),
    ],
)
@pytest.mark.parametrize("pod", [False, True])
def test_a_guarded_engine_does_not_clear_another_in_its_stream(prefill, decode, expected, pod):
    logs = {"p": [*prefill, PREFILL, GUARDED, REJECT], "d": [*decode, DECODE, GUARDED, LATER]}
    if pod:  # then it is a restart
        logs = {name: [f"[pod/{name}/e] {row}" for row in rows] for name, rows in logs.items()}
    assert judged("0.5.19", **logs) == {"Pass" if pod else expected}


def test_a_newer_engine_does_not_clear_another_in_its_stream():
    newer = PREFILL.replace("}", ", 'a_later_flag': 1}")
    assert judged("0.5.23", p=[PREFILL, newer, REJECT]) == {"Inconclusive"}
    assert judged("0.5.23", p=[newer, newer, REJECT]) == {"Pass"}


@pytest.mark.parametrize(
    ("name", "text", "unread"),
    [
        ("run.sh", "#!/bin/bash set -e vllm serve m", 1),
        ("run.sh", "#!/usr/bin/env -S vllm serve m\nexit\n", 1),
        ("compose.yaml", "# ours services: e: image: vllm/vllm-openai:v0.22.0\n", 1),
        ("logs-monday.zip", "PK\3\4", 1),
        ("run.sh", "#!/bin/bash\n# vllm serve m\n", 0),
        ("catalog.zip", "PK\3\4", 0),
    ],
)
def test_a_joined_or_packed_file_in_a_folder(tmp_path, name, text, unread):
    (tmp_path / name).write_text(text)
    assert len(read_inputs([str(tmp_path)])[0].unread) == unread
