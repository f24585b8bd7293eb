"""`check` on a repository: what it skips, what it keeps, and what it says meanwhile."""

import json
import threading

import pytest
import yaml

from benchmarks.check_repository import SERVICE, WORKLOAD
from kvfence.check.bulk import LARGE, without_data, without_schemas
from kvfence.check.inputs import read_inputs
from kvfence.check.run import CheckOptions, run_check
from kvfence.cli import status

ENGINE = WORKLOAD.format(name="chat", image="vllm/vllm-openai:v0.20.0", command="[vllm, serve, m]")
PUBLIC = SERVICE.format(name="chat", type="LoadBalancer")
CRD = """\
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: models.example}
spec:
  versions:
  - schema:
      openAPIV3Schema:
        description: Runs vllm serve.

# a comment belongs to no level
        properties:
          containers: {type: array}
    served: true
"""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return [str(root)]


def verdicts(targets, rule):
    return {f.verdict.value for f in run_check(CheckOptions(targets)).findings if f.id == rule}


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("size", [1, 7, 64, 10_000])
def test_a_schema_is_emptied_wherever_the_blocks_are_cut(size, end):
    data = f"{CRD}---\n{ENGINE}---\n{CRD}".replace("\n", end).encode()
    kept = b"".join(without_schemas(data[n : n + size] for n in range(0, len(data), size)))
    first, engine, last = yaml.safe_load_all(kept)
    assert first == last
    assert first["spec"]["versions"] == [{"schema": {"openAPIV3Schema": None}, "served": True}]
    assert engine == yaml.safe_load(ENGINE)
    assert kept.count(b"\n") == data.count(b"\n")


BUNDLES = {
    "documents.yaml": f"{CRD}---\n{ENGINE}",
    "data-first.yaml": "rows:\n" + "- 1234567\n" * (LARGE // 8) + f"---\n{ENGINE}",
    "list.yaml": yaml.dump({"kind": "List", "items": [*map(yaml.safe_load, (CRD, ENGINE))]}),
    "list.json": json.dumps(
        {"kind": "List", "items": [*map(yaml.safe_load, (CRD, ENGINE))]}, indent=1
    ),
    "install.sh": f"#!/bin/sh\nkubectl apply -f - <<EOF\n{CRD}EOF\n"
    "          docker run vllm/vllm-openai:v0.20.0 --model m\n",
}


@pytest.mark.parametrize("name", BUNDLES)
def test_an_engine_after_what_is_skipped_keeps_its_line(tmp_path, name):
    reading, _ = read_inputs(write(tmp_path, {name: BUNDLES[name]}))
    (node,) = reading.nodes
    assert "vllm-openai" in BUNDLES[name].split("\n")[node.image.at.line - 1]
    assert not reading.unread


def test_a_service_among_definitions_still_exposes_its_engine(tmp_path):
    files = {"engine.yaml": ENGINE, "bundle.yaml": f"{CRD}---\n{PUBLIC}---\n{CRD}"}
    assert "fail" in verdicts(write(tmp_path, files), "exposed-route")


def test_an_overlay_may_name_a_file_of_definitions(tmp_path):
    files = {"e.yaml": ENGINE, "c.yaml": CRD, "kustomization.yaml": "resources: [c.yaml, e.yaml]"}
    assert not verdicts(write(tmp_path, files), "unread-input")


@pytest.mark.parametrize(
    ("document", "kept"),
    [
        ({"instances": [7] * LARGE}, False),
        ({"swagger": "2.0", "info": {"title": "vllm"}, "paths": {}}, False),
        ({"$schema": "http://json-schema.org/schema#", "properties": {"vllm": {}}}, False),
        ({"schemaVersion": 39, "panels": [{"expr": "vllm:num_requests_running"}]}, False),
        ({"$schema": "https://cloud.example/app", "properties": {"image": "vllm"}}, True),
        ({"kind": "ConfigMap", "data": {"a": "b" * LARGE}}, True),
        ({"notes": "b" * LARGE, "run": {"args": ["--tp", "2"]}}, True),
        ([{"op": "add", "path": "/a", "value": "b" * LARGE}], True),
        ({"max-model-len": 4096}, True),
    ],
)
def test_only_other_formats_and_plain_data_are_dropped(document, kept):
    for text in (json.dumps(document), yaml.dump(document, Dumper=yaml.CSafeDumper)):
        assert without_data(text).strip() == (text.strip() if kept else "")


def test_files_that_are_no_input_raise_nothing(tmp_path):
    files = {
        "engine.yaml": ENGINE,
        "uv.lock": 'name = "vllm"\n',
        "decode.PNG": "\0",
        "decode_kernel.cu": "// vllm serve\n",
        "decoder.txt": "words\n",
        "metrics-values.yaml": "enabled: true\n",
        "vllm-metrics.json": '{"schemaVersion": 39, "panels": []}',
        "tsconfig.json": '{"strict": true, // always\n}',
        "NOTICE": "Copyright: them\nand us: too: here\n",
        "requirements.txt": "vllm==0.20.0\n",
        ".gitlab-ci.yml": "test:\n  script: [pytest]\n",
    }
    assert not verdicts(write(tmp_path, files), "unread-input")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("decode-0.txt", "Error from server\n"),
        ("node-metrics.txt", ""),
        ("service.yaml", PUBLIC + " ]\n"),
        ("config.yaml", "tensor-parallel-size: 2\n\tport: 1\n"),
        ("pasted.yaml", f"Our production set-up\n\n{ENGINE}"),
        ("pasted-service.yaml", f"Our production set-up\n\n{PUBLIC}"),
    ],
)
def test_a_lost_input_among_others_is_still_reported(tmp_path, name, text):
    targets = write(tmp_path, {"engine.yaml": ENGINE, name: text})
    assert verdicts(targets, "unread-input") == {"inconclusive"}


def test_a_slow_step_is_shown_on_standard_error(monkeypatch, capsys):
    monkeypatch.setattr(status, "FIRST_LINE_SECONDS", 0.0)
    monkeypatch.setattr(status, "LINE_SECONDS", 0.01)
    out = err = ""
    with status.status_lines("Starting") as update:
        update("Reading file 7")
        for _ in range(500):
            threading.Event().wait(0.01)
            captured = capsys.readouterr()
            out, err = out + captured.out, err + captured.err
            if "Reading file 7" in err:
                break
    assert "Reading file 7" in err
    assert not out


def test_a_quick_command_shows_nothing(capsys):
    with status.status_lines("Starting"):
        pass
    assert capsys.readouterr() == ("", "")


def test_an_overlay_may_patch_what_was_skipped(tmp_path):
    role = "kind: ClusterRole\nmetadata: {name: reader}\nrules:\n- verbs: [get]\n"
    paths = {
        "CustomResourceDefinition": "/spec/versions/0/schema/openAPIV3Schema/description",
        "ClusterRole": "/rules/0/verbs",
    }
    patches = [
        {"target": {"kind": kind}, "patch": json.dumps([{"op": "remove", "path": path}])}
        for kind, path in paths.items()
    ]
    files = {
        "all.yaml": f"{CRD}---\n{role}---\n{ENGINE}",
        "kustomization.yaml": yaml.dump({"resources": ["all.yaml"], "patches": patches}),
    }
    assert "verbs" not in without_data(role)
    assert not verdicts(write(tmp_path, files), "unread-input")


def test_an_object_after_a_forgotten_separator_is_not_skipped():
    text = f"kind: ClusterRole\nrules: []\n{ENGINE}"
    assert without_data(text) == text


@pytest.mark.parametrize(
    ("rest", "reported"),
    [("", False), ('{{ include "engine" . }}\n', True), ("---\n{{ toYaml .Values.more }}\n", True)],
)
def test_a_template_of_definitions_alone_need_not_be_rendered(tmp_path, rest, reported):
    template = "{{- if .Values.crds }}\n---\n" + CRD + rest + "{{- end }}\n"
    reading, _ = read_inputs(write(tmp_path, {"crds.yaml": template}))
    assert bool(reading.unread) is reported
