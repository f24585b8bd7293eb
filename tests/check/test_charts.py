import shutil

import pytest

from kvfence.check.inputs import read_inputs
from kvfence.check.sources.kubernetes import charts

needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="helm is not installed")

CHART = {
    "Chart.yaml": "apiVersion: v2\nname: llm\nversion: 0.1.0\n",
    "values.yaml": "image: vllm/vllm-openai:v0.22.0\nlength: 7\napiKey: sk-in-values\n",
    "templates/_names.tpl": '{{- define "vllm.name" }}{{ .Release.Name }}-vllm{{ end }}\n',
    "templates/pod.yaml": """kind: Pod
apiVersion: v1
metadata:
  name: {{ include "vllm.name" . }}
spec:
  containers:
    - image: {{ .Values.image }}
      args: [--model=m, --max-model-len={{ .Values.length }}]
""",
}


def read(folder, changes=None):
    for name, text in (CHART | (changes or {})).items():
        (path := folder / "llm" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return read_inputs([str(folder)])[0]


@needs_helm
def test_a_chart_is_rendered_with_each_values_file(tmp_path):
    reading = read(tmp_path, {"values-prod.yaml": "length: 9\n"})
    found = [(n.name, n.flags["max_model_len"].value, n.all_flags) for n in reading.nodes]
    assert found == [("llm-vllm", "7", True), ("values-prod-vllm", "9", True)]
    at = reading.nodes[1].flags["max_model_len"].at
    assert at.file.endswith("templates/pod.yaml (rendered with values-prod.yaml)")
    assert at.text[at.start : at.end] == "--max-model-len=9"
    assert (reading.unread, reading.secrets) == ([], {"sk-in-values"})


@needs_helm
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"templates/a.yaml": '{{ required "give a model" .Values.model }}'}, "give a model"),
        ({"Chart.yaml": CHART["Chart.yaml"] + "dependencies: [{name: db, version: 1.0.0}]"}, "db"),
        ({"values-bad.yaml": "a: ["}, "values-bad.yaml"),
    ],
)
def test_a_failed_render_is_unread(tmp_path, changes, cause):
    problems = [item.problem for item in read(tmp_path, changes).unread]
    assert any("could not render" in problem and cause in problem for problem in problems)


@needs_helm
@pytest.mark.parametrize(("limit", "value"), [("MAX_SECONDS", 1e-6), ("MAX_OUTPUT_BYTES", 50)])
def test_a_render_is_bounded(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(charts, limit, value)
    assert any(" over " in item.problem for item in read(tmp_path).unread)


@needs_helm
def test_a_pod_that_is_switched_off_stays_unread(tmp_path):
    canary = "{{- if .Values.canary }}\n" + CHART["templates/pod.yaml"] + "{{- end }}\n"
    [item] = read(tmp_path, {"templates/canary.yaml": canary}).unread
    assert item.at.file.endswith("canary.yaml")


def test_without_helm_a_template_is_unread(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert any("unrendered" in item.problem for item in read(tmp_path).unread)
