"""A log that is saved as a page, or encoded, never leaves `past-exposure` to pass."""

import base64
import gzip
import html
import json

import pytest

from kvfence.check.run import CheckOptions, run_check
from tests.check.captures import capture
from tests.check.test_log_exports import REJECT, START

CLEAN = START.format("prefill") + "\n"
LEAK = CLEAN + REJECT + "\n"
CUT = "Request length is longer than the KV cache pool size or the max context length."
REAL = capture("sglang-0.5.19/prefill.log")
PROSE = "This page tells how we run the engines, and what to do when one of them misbehaves.\n" * 9


def b64(text):
    return base64.b64encode(text if isinstance(text, bytes) else text.encode()).decode()


def records(text, encode=b64):
    return "".join(json.dumps({"data": encode(line)}) + "\n" for line in text.splitlines())


def page(text):
    return "<html><style>p {color: red}</style><p>" + html.escape(text).replace("\n", "<br>")


@pytest.fixture
def verdicts(tmp_path):
    def run(name, content, *also):
        (tmp_path / "prefill.log").write_text(CLEAN)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        targets = [str(tmp_path / each) for each in ("", *also)]
        findings = run_check(CheckOptions(targets, ["0.5.19"])).findings
        rules = ("past-exposure", "unread-input")
        return {f.verdict for f in findings if f.id in rules}

    return run


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("saved.md", REAL),
        ("saved.html", page(REAL)),
        ("saved.html", page(REJECT).replace(" ", "&nbsp;")),
        ("saved.htm", page(REJECT).replace(" ", "&#160;")),
        ("saved.md", f"# Monday\n```\n{REJECT}\n```\n".encode("utf-16")),
        ("saved.md", REJECT.replace("[", r"\[").replace("]", r"\]")),
        ("incident.md", PROSE + LEAK),
        ("incident.rst", PROSE * 9 + f"    {REJECT}\n" * 10),
        ("prefill-1.md", CLEAN),
        ("export.md", records(LEAK)),
        *(("export.jsonl", records(" " * shift + REJECT)) for shift in range(3)),
        ("export.json", json.dumps([{"message": {"data": b64(REJECT)}}], indent=2)),
        *(("export.jsonl", records(" " * shift + CUT)) for shift in range(3)),
        ("export.csv", f"time,data\n1,{b64(REJECT)}\n"),
        ("export.txt", base64.encodebytes(LEAK.encode())),
        ("export.jsonl", records(LEAK, lambda line: b64(gzip.compress(line.encode())))),
        ("export.jsonl", '{"data": "nothing"}\n' * 60_000 + records(REJECT)),
        ("prefill.log.zip", b"PK\3\4"),
        ("prefill-logs.parquet", b"PAR1\0\0x"),
    ],
    ids=lambda value: value if len(value) < 21 and isinstance(value, str) else "",
)
def test_a_log_that_is_not_read_leaves_the_rule_open(tmp_path, verdicts, name, content):
    verdicts(name, content)
    findings = run_check(CheckOptions([str(tmp_path)], ["0.5.19"])).findings
    (doubt,) = (f for f in findings if f.id == "past-exposure" and f.verdict == "inconclusive")
    assert name in doubt.subject


def test_a_node_whose_own_log_has_an_encoded_record_does_not_pass(verdicts):
    assert verdicts("prefill.log", CLEAN + records(REJECT)) == {"inconclusive"}


def test_a_page_that_is_named_is_read(verdicts):
    assert verdicts("saved.md", LEAK, "saved.md") - {"pass"} == {"fail"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("README.md", f"{PROSE}```\nvllm serve org/model\n{CLEAN * 12}```\n"),
        ("prefill-decode.md", f"{PROSE}You may see:\n```\n{REJECT}\n```\n"),
        ("faq.md", "Input length (600 tokens) exceeds the maximum allowed length: raise it."),
        ("index.html", f'<img src="data:image/png;base64,{b64(bytes(range(256)) * 99)}">{PROSE}'),
        ("events.jsonl", records(PROSE)),
        ("events.jsonl", records(PROSE, lambda line: b64(gzip.compress(line.encode())))),
        ("logging.pdf", b"%PDF\0x"),
    ],
    ids=lambda value: value if len(value) < 21 and isinstance(value, str) else "",
)
def test_ordinary_pages_and_data_are_quiet(verdicts, name, content):
    assert verdicts(name, content) == {"pass"}
