"""A log gives the same facts whatever collected, stored or exported it, and never a false pass."""

import csv
import io
import json
import random
import re

import pytest

from kvfence.check.facts import Fact, Position, Role
from kvfence.check.inputs import read_inputs
from kvfence.check.merge import merge
from kvfence.check.rules import past_exposure
from kvfence.check.sources.log import order, read_log
from kvfence.errors import InputError
from tests.check.captures import capture

ISO = "2026-12-25T03:55:27.123456Z"
T = "[2026-01-02 03:04:05] "
V = "INFO 01-02 03:04:05 [a.py:1] "
START = T + "server_args={{'model_path': 'm', 'disaggregation_mode': '{}'}}"
REJECT = (
    "[2026-01-02 04:00:00] Input length (600 tokens) exceeds the maximum allowed length "
    "(506 tokens). Use a shorter input or enable --allow-auto-truncate., self.rid='r'"
)
dumps = json.dumps


def each(wrap):
    return lambda rows: "".join(wrap(pod, line) + "\n" for pod, line in rows)


def table(heading, row, **dialect):
    def write(rows):
        out = io.StringIO()
        cells = [row(n, pod, line) for n, (pod, line) in enumerate(rows)]
        csv.writer(out, **dialect).writerows([*heading, *cells])
        return out.getvalue()

    return write


def fluent(pod, line):
    return {"log": line, "stream": "stderr", "kubernetes": {"pod_name": pod, "host": "n1"}}


def gcp(pod, line):
    return {
        "insertId": str(hash(line)),
        "resource": {"labels": {"pod_name": pod}},
        "textPayload": line,
    }


def elastic(rows):
    hits = [{"_source": {"kubernetes": {"pod": {"name": p}}, "message": m}} for p, m in rows]
    return {"took": 3, "hits": {"hits": hits}}


def loki(rows):
    streams = [
        {"stream": {"pod": pod}, "values": [["17", m] for p, m in reversed(rows) if p == pod]}
        for pod in dict(rows)
    ]
    return dumps({"status": "success", "data": {"result": streams}})


def otlp(pod, line):
    resource = {"attributes": [{"key": "k8s.pod.name", "value": {"stringValue": pod}}]}
    scope = {"logRecords": [{"body": {"stringValue": line}}]}
    return dumps({"resourceLogs": [{"resource": resource, "scopeLogs": [scope]}]})


def dynamo(as_json):
    def wrap(pod, line):
        if found := re.match(r"\[(\S+) (\d\d:\d\d:\d\d)\] (.*)", line):
            time, text = f"{found[1]}T{found[2]}.000001Z", found[3]
            record = {"time": time, "level": "INFO", "target": "a.b", "message": text}
            line = dumps(record) if as_json else f"\x1b[2m{time}\x1b[0m ERROR a.b: {text}"
        return f"[pod/{pod}/main] {line}"

    return each(wrap)


FORMS = {
    "stern": each(lambda p, m: f"{p} engine {m}"),
    "stern-colour": each(lambda p, m: f"\x1b[32m{p}\x1b[0m \x1b[36mengine\x1b[0m {ISO} {m}"),
    "stern-namespace": each(lambda p, m: f"prod {p} engine {m}"),
    "stern-json": each(lambda p, m: dumps({"message": m, "podName": p, "containerName": "e"})),
    "kubetail": each(lambda p, m: f"[{p}] {m}"),
    "grep": each(lambda p, m: f"logs/{p}.log:{len(m)}:{m}"),
    "pdsh": each(lambda p, m: f"{p}: {m}"),
    "mpirun": each(lambda p, m: f"{p} | [1,0]<stderr>:{m}"),
    "dynamo": dynamo(as_json=False),
    "dynamo-jsonl": dynamo(as_json=True),
    "journald-units": each(lambda p, m: f"Dec 25 03:55:27 gpu-1 {p}[12]: {m}"),
    "syslog-3164": each(lambda p, m: f"<14>Dec 25 03:55:27 {p} engine[3]: {m}"),
    "syslog-5424": each(lambda p, m: f"<{len(m) % 9}>1 {ISO} {p} engine 3 - - {m}"),
    "logcli": each(lambda p, m: f'{ISO} {{pod="{p}", stream="stderr"}} {m}'),
    "logcli-jsonl": each(lambda p, m: dumps({"labels": {"pod": p}, "line": m, "timestamp": ISO})),
    "loki-api": loki,
    "grafana-text": each(lambda p, m: f"1766634927123\t{ISO}\t{p}\t{m}"),
    "fluent-bit": each(lambda p, m: dumps(fluent(p, m))),
    "fluent-bit-file": each(lambda p, m: f"kube.x: [1766634927.1, {dumps(fluent(p, m))}]"),
    "fluent-bit-stdout": each(lambda p, m: f'[0] k: [1.5, {{"pod"=>"{p}", "log"=>{dumps(m)}}}]'),
    "fluent-bit-cri": each(lambda p, m: dumps(fluent(p, f"{ISO} stderr F {m}"))),
    "cloudwatch-tail": each(lambda p, m: f"{ISO} ecs/{p}/1f {m}"),
    "cloudwatch-events": lambda rows: dumps(
        {"events": [{"logStreamName": p, "message": dumps({"log": m})} for p, m in rows]}, indent=2
    ),
    "gcp-array": lambda rows: dumps([gcp(*row) for row in reversed(rows)], indent=2),
    "gcp-escaped": each(lambda p, m: dumps(gcp(p, m)).replace("=", "\\u003d")),
    "datadog": each(lambda p, m: dumps({"content": {"tags": [f"pod_name:{p}"], "message": m}})),
    "elastic": lambda rows: dumps(elastic(rows)),
    "jq": each(lambda p, m: dumps({"pod": p, "anything": m}, indent=2)),
    "opentelemetry": each(otlp),
    "logfmt": each(lambda p, m: f"ts={ISO} msg={dumps(m)} pod={p}"),
    "csv": table([["id", " Message ", "Pod"]], lambda n, p, m: [f"x{n}", m, p]),
    "csv-titled": table([["Logs"], ["pod", "line"]], lambda n, p, m: [p, m], delimiter=";"),
    "csv-bare": table([], lambda n, p, m: [ISO, p, m], quoting=csv.QUOTE_ALL),
    "csv-json": table([["@timestamp", "@message"]], lambda n, p, m: [ISO, dumps(fluent(p, m))]),
    "tsv": table([["time", "log", "pod"]], lambda n, p, m: [ISO, m, p], delimiter="\t"),
    "newest-first": lambda rows: FORMS["stern"](rows[::-1]),
}


def read(text):
    return read_log("node.log", io.BytesIO(text.encode()))


def lines(name):
    return capture(name).split("\n")[:-1]


def facts(node):
    stated = (node.role, node.version, node.pool_tokens, node.context_length)
    return (
        [fact and fact.value for fact in stated],
        {name: fact.value for name, fact in node.flags.items()},
        [(e.kind, e.time, e.request_id, e.tokens) for e in node.events],
        (node.started, node.earlier_runs),
    )


def verdicts(*rows):
    version = {None: Fact("0.5.19", Position("x"))}
    inventory = merge(read("\n".join(rows) + "\n").nodes, version)
    return {type(result).__name__ for result in past_exposure.check(inventory)}


@pytest.fixture(scope="module")
def pods():
    logs = {
        "prefill-0": lines("sglang-0.5.19/prefill.log"),
        "decode-0": lines("sglang-0.5.19/decode.log"),
        "vllm-0": lines("vllm-0.33.0/single.log"),
    }
    rows = sorted((n, pod, line) for pod, log in logs.items() for n, line in enumerate(log))
    clean = [facts(read("\n".join(log) + "\n").nodes[0]) for log in logs.values()]
    return [row[1:] for row in rows], clean


@pytest.mark.parametrize("form", FORMS)
def test_three_interleaved_pods_read_as_their_own_logs(form, pods):
    rows, clean = pods
    reading = read(FORMS[form](rows))
    assert reading.unread == []
    assert sorted(map(facts, reading.nodes), key=repr) == sorted(clean, key=repr)


@pytest.mark.parametrize("form", ["stern", "syslog-5424", "fluent-bit", "logfmt", "csv-bare"])
def test_a_prefix_that_changes_midway(form, pods):
    log = lines("sglang-0.5.19/prefill.log")
    (node,) = read("\n".join(log[:30]) + "\n" + FORMS[form]([("p-0", m) for m in log[30:]])).nodes
    assert facts(node) == pods[1][0]


@pytest.mark.parametrize("inner", ["stern", "gcp-escaped", "elastic", "dynamo-jsonl"])
@pytest.mark.parametrize("outer", ["fluent-bit", "logfmt", "csv"])
def test_one_wrapping_inside_another(inner, outer):
    wrapped = FORMS[inner]([("p-0", PREFILL), ("p-0", REJECT)]).splitlines()
    assert verdicts(FORMS[outer]([("p-0", line) for line in wrapped])) == {"Fail"}


def test_a_shuffled_export_is_sorted_and_has_a_limit(monkeypatch):
    log = lines("sglang-0.5.19/prefill.log")
    random.Random(1).shuffle(log)
    (node,) = read("\n".join(log) + "\n").nodes
    assert (len(node.events), node.earlier_runs) == (63, [])
    monkeypatch.setattr(order, "MAX_HELD", 10_000)
    with pytest.raises(InputError, match="oldest first"):
        read("\n".join(log))


PREFILL, DECODE = START.format("prefill"), START.format("decode")
GUARD = T + "kvfence guard active: mode=enforce"


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([PREFILL], {"Pass"}),
        ([PREFILL, f"{T}Receive: obj=GenerateReqInput(text={REJECT!r})"], {"Pass"}),
        ([PREFILL, dumps({"event": "request.received", "obj": {"text": REJECT}})], {"Pass"}),
        ([f"p-0 e {PREFILL}", f"d-0 e {DECODE}", f"d-0 e {REJECT}"], {"Pass"}),
        ([PREFILL, f"p-0 e {REJECT}"], {"Fail"}),
        ([f"p-0 e {PREFILL}", REJECT], {"Fail"}),
        (
            [
                f"{ISO} - sglang.srt.{n} - INFO - {m[22:]}"
                for n, m in zip("ab", (PREFILL, REJECT), strict=True)
            ],
            {"Fail"},
        ),
        ([PREFILL, DECODE, REJECT], {"Inconclusive"}),
        ([f"0: {PREFILL}", f"1: {DECODE}", f"0: {REJECT}"], {"Fail"}),
        ([f"(A pid=1) {PREFILL}", f"(A pid=2) {DECODE}", f"(A pid=2) {REJECT}"], {"Pass"}),
        ([f"0: {PREFILL}", f"1: {DECODE}", f"2: {REJECT}"], {"Pass", "Inconclusive"}),
        ([PREFILL, REJECT[:55], REJECT[55:]], {"Fail"}),
        ([PREFILL, dumps({"anything": REJECT})[:-20]], {"Fail"}),
        ([DECODE, f"p-0 e {REJECT}"], {"Inconclusive"}),
        ([PREFILL, GUARD, f"p-1 e {REJECT}"], {"Pass", "Inconclusive"}),
        ([f"p-0 e {PREFILL}", f"p-1 e {REJECT}"], {"Pass", "Inconclusive"}),
        ([PREFILL, f"{T}cut off{REJECT}"], {"Inconclusive"}),
        ([PREFILL, REJECT[40:]], {"Inconclusive"}),
        ([PREFILL, dumps({"note": REJECT[40:]})], {"Inconclusive"}),
    ],
)
def test_a_rejection_is_never_lost(rows, expected):
    assert verdicts(*rows) == expected


def test_a_manifest_or_script_that_quotes_a_log_is_no_log():
    status = {"apiVersion": "v1", "kind": "Pod", "status": {"message": PREFILL}}
    for text in (dumps(status, indent=1), f"apiVersion: v1\nm: |\n  {PREFILL}\n", f"# {PREFILL}\n"):
        assert read(text).nodes == []


def test_a_log_is_not_read_as_a_script(tmp_path):
    path = tmp_path / "out"
    path.write_text(f"sglang serve --model-path m\np-0 e {T}Loading\n")
    reading, _ = read_inputs([str(path)])
    assert (reading.nodes, len(reading.unread)) == ([], 1)


@pytest.mark.parametrize("caching", [True, False])
def test_vllm_says_what_it_runs_with(caching):
    reading = read(
        f"{V}vLLM API server version 0.8.5\n"
        f"{V}args: Namespace(model='m', api_key='made-up', enable_prefix_caching=None)\n"
        f"{V}Initializing a V1 LLM engine (v0.8.5) with config: model='m', max_seq_len=64, "
        f"enable_prefix_caching={caching}, seed=0\n"
    )
    (node,) = reading.nodes
    assert (node.flags["enable_prefix_caching"].value, node.context_length.value) == (caching, 64)
    assert (node.role.value, node.earlier_runs, reading.secrets) == (Role.SINGLE, [], {"made-up"})
