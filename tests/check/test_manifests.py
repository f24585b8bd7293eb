import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfence.check.facts import Unresolved
from kvfence.check.sources.manifest import read_manifests

FIXTURES = {
    path.stem: path.read_text()
    for path in sorted((Path(__file__).parents[1] / "fixtures/check/manifests").iterdir())
}
ENGINE = {"name": "main", "image": "vllm/vllm-openai:v0.11.0", "args": ["--model=m"]}


def read(files, beside=None):
    def neighbour(path):
        return (path, beside[path]) if path in (beside or {}) else None

    texts = [(name, t if isinstance(t, str) else json.dumps(t)) for name, t in files.items()]
    return read_manifests(texts, lambda _: neighbour)


def one(text, beside=None):
    return read({"f.yaml": text}, beside)["f.yaml"]


def named(*readings):
    return {node.name: node for reading in readings for node in reading.nodes}


def summary(reading):
    return [(n.name, n.role and n.role.value, n.replicas) for n in reading.nodes]


def deployment(name="engine", **container):
    template = {"spec": {"containers": [ENGINE | container]}}
    return {"kind": "Deployment", "metadata": {"name": name}, "spec": {"template": template}}


def test_compose():
    reading = one(FIXTURES["compose"])
    assert summary(reading) == [("first", "prefill", 2), ("second", "decode", 2)]
    first, second = reading.nodes
    assert (first.version.value, first.device.value) == ("0.5.19", "cuda")
    assert first.flags["disaggregation_mode"].at.line == 14
    assert isinstance(first.flags["context_length"].value, Unresolved)
    assert isinstance(first.env["INHERITED"].value, Unresolved)
    assert first.env["PRICE"].value == "$5"
    assert (bool(first.published), bool(second.published)) == (True, False)
    assert (first.all_env, second.all_env) == (True, False)
    assert reading.secrets == {"hf_abcdefgh"}


def test_compose_reads_the_files_beside_it():
    beside = {".env": "TAG=v0.5.23\nCONTEXT='8'\n", "decode.env": "A=b # note\nAPI_KEY=sk-beside"}
    reading = one(FIXTURES["compose"], beside)
    first, second = reading.nodes
    assert (first.version.value, first.flags["context_length"].value) == ("0.5.23", "8")
    assert (second.all_env, second.env["A"].value) == (True, "b")
    assert "sk-beside" in reading.secrets


def test_compose_overrides_and_ranks():
    def rank(number):
        command = f"--model-path m --disaggregation-mode prefill --nnodes 2 --node-rank {number}"
        return {"image": "lmsysorg/sglang:${TAG:-v0.5.19}", "command": command}

    override = {"services": {"second": {"network_mode": "host"}, "rank1": rank(1)}}
    override["services"]["first"] = {"command": rank(0)["command"]}
    readings = read({"compose.yaml": FIXTURES["compose"], "compose.override.yaml": override})
    nodes = named(*readings.values())
    assert list(nodes) == ["first", "second"]
    assert nodes["second"].published
    assert readings["compose.override.yaml"].supporting


def test_config_maps_secrets_and_sidecars():
    reading = one(FIXTURES["cluster"])
    assert summary(reading) == [
        ("scripted", "single", 1),
        ("paired", "decode", 3),
        ("paired/proxy", "router", 3),
    ]
    assert not reading.unread
    scripted, paired, _ = reading.nodes
    at = scripted.flags["max_total_tokens"].at
    assert (at.file, at.line, "512" in at.text[at.start : at.end]) == ("f.yaml", 10, True)
    assert (scripted.flags["context_length"].value, scripted.device.value) == ("4096", "rocm")
    assert isinstance(scripted.flags["host"].value, Unresolved)
    assert paired.flags["kv_transfer_config"].value["kv_connector"] == "NixlConnector"
    assert (paired.all_env, paired.env["VLLM_API_KEY"].value) == (True, "sk-very-secret")
    assert reading.secrets == {"sk-very-secret", "c2stdmVyeS1zZWNyZXQ="}


def test_what_is_not_among_the_inputs_stays_open():
    nodes = named(one(FIXTURES["cluster"].split("---", 2)[2]))
    assert (nodes["scripted"].program, nodes["scripted"].all_flags) == ("sglang", False)
    assert isinstance(nodes["scripted"].env["LIMIT"].value, Unresolved)
    assert not nodes["paired"].all_env


@pytest.mark.parametrize(
    ("spec", "routed", "published"),
    [
        ({"type": "NodePort"}, False, True),
        ({}, True, True),
        ({}, False, False),
        ({"type": "NodePort", "selector": {"app": "other"}}, False, False),
        ({"type": "LoadBalancer", "ports": [{"port": 9090}]}, False, False),
    ],
)
def test_published(spec, routed, published):
    spec = {"selector": {"app": "paired"}, "ports": [{"port": 80, "targetPort": 8200}]} | spec
    service = {"kind": "Service", "metadata": {"name": "front"}, "spec": spec}
    route = {"kind": "HTTPRoute", "spec": {"rules": [{"backendRefs": [{"name": "front"}]}]}}
    readings = read({"a": FIXTURES["cluster"], "b": [service, *[route] * routed]})
    assert bool(named(readings["a"])["paired"].published) == published
    assert readings["b"].supporting


def test_operators_and_charts():
    reading = one(FIXTURES["operators"])
    assert summary(reading) == [
        ("wide", "single", 2),
        ("group-p", "prefill", 3),
        ("graph-frontend", "router", 1),
        ("graph-worker", "decode", 1),
        ("graph-early", "prefill", 4),
        ("served", "decode", 1),
        ("served-prefill", "prefill", 2),
        ("classic-predictor", "single", 1),
        ("ray", None, 1),
        ("nightly", "single", 1),
        ("new-a", "single", 5),
        ("operated", "single", 2),
        ("decode", "decode", 6),
        ("stack", "prefill", 1),
        ("router", "router", 1),
    ]
    nodes = named(reading)
    limits = {
        n: v.flags["max_model_len"].value for n, v in nodes.items() if "max_model_len" in v.flags
    }
    assert limits == {"served-prefill": "99", "classic-predictor": "77", "stack": "55"}
    assert nodes["group-p"].version.value == "0.5.19"
    assert nodes["router"].published
    assert (reading.unread, reading.secrets) == ([], {"sk-from-values"})


def test_a_name_does_not_outrank_flags():
    assert summary(one(deployment("decode"))) == [("decode", "single", 1)]


def pod(suffix, **container):
    metadata = {
        "name": f"engine-abc-{suffix}",
        "labels": {"pod-template-hash": "abc"},
        "ownerReferences": [{"kind": "ReplicaSet", "name": "engine-abc"}],
    }
    return {"kind": "Pod", "metadata": metadata, "spec": {"containers": [ENGINE | container]}}


def test_a_listing_counts_each_process_once():
    owner, replica_set = deployment(), deployment("engine-abc") | {"kind": "ReplicaSet"}
    applied = json.dumps(deployment(env=[{"name": "OLD_TOKEN", "value": "since-removed"}]))
    owner["metadata"]["annotations"] = {"kubectl.kubernetes.io/last-applied-configuration": applied}
    owner["spec"]["replicas"] = 2
    replica_set["metadata"]["ownerReferences"] = [{"kind": "Deployment", "name": "engine"}]
    for items in ([owner, replica_set], [owner], []):
        reading = one({"kind": "List", "items": [pod("x"), pod("y"), *items]})
        assert summary(reading) == [("engine", "single", 2)]
        assert ("since-removed" in reading.secrets) == bool(items)


def test_a_pod_left_on_an_older_image_is_not_hidden_by_its_deployment():
    reading = one({"items": [deployment(), pod("x", image="vllm/vllm-openai:v0.8.0")]})
    assert [node.version.value for node in reading.nodes] == ["0.11.0", "0.8.0"]


PATCH = """kind: Deployment
metadata: {name: engine}
spec: {template: {spec: {containers: [{name: main, args: [--model=n, --max-model-len=9]}]}}}
"""
COMPONENT = """apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: eng.*}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --enable-prefix-caching
"""
OVERLAY = """resources: [../base]
components: [../part]
namePrefix: prod-
patches: [{path: patch.yaml}]
images: [{name: vllm/vllm-openai, newTag: v0.12.0}]
"""
TREE = {
    "base/kustomization.yaml": "resources: [engine.yaml]",
    "base/engine.yaml": deployment(),
    "part/kustomization.yaml": COMPONENT,
    "prod/kustomization.yaml": OVERLAY,
    "prod/patch.yaml": PATCH.replace("args: [--model=n, --max-model-len=9]", "env: [{name: A}]"),
}


def test_an_overlay_is_built():
    readings = read(TREE).values()
    [node] = [node for reading in readings for node in reading.nodes]
    assert (node.name, node.version.value, node.all_flags) == ("prod-engine", "0.12.0", True)
    at = node.flags["enable_prefix_caching"].at
    assert (at.file, at.line, list(node.env)) == ("part/kustomization.yaml", 8, ["A"])
    assert not any(reading.unread for reading in readings)


@pytest.mark.parametrize("base", ["resources: [missing.yaml]", "resources: [../prod]"])
def test_an_overlay_that_cannot_be_built_is_unread(base):
    assert any(r.unread for r in read(TREE | {"base/kustomization.yaml": base}).values())


@pytest.mark.parametrize("text", [PATCH, COMPONENT, COMPONENT.partition("|-\n")[2]])
def test_a_patch_is_partial_without_its_base(text):
    [node] = one(text).nodes
    assert (node.program, node.all_flags, node.all_env) == ("vllm", False, False)


def test_a_loose_patch_is_applied_to_its_namesake():
    [node] = named(*read({"a": deployment(), "b": PATCH}).values()).values()
    assert (node.model.value, node.version.value, node.all_flags) == ("n", "0.11.0", True)


HELM = """{{- if .Values.enabled }}
kind: Deployment
metadata:
  name: {{ .Release.Name }}-engine
  labels:
    {{- include "labels" . | nindent 4 }}
spec:
  template:
    spec:
      containers:
        - image: "vllm/vllm-openai:v0.11.0"
          args:
            - --max-model-len={{ .Values.length }}
{{- end }}
"""


@pytest.mark.parametrize(
    "text",
    [
        HELM,
        deployment(args=["--max-model-len", "{{ length }}"]),
        deployment(args=["--max-model-len=${LENGTH}"]),
    ],
)
def test_a_template_is_unread_and_is_still_read(text):
    reading = one(text)
    [item], [node] = reading.unread, reading.nodes
    assert "run helm template" in item.remedy
    assert (node.name, node.version.value, node.all_flags) == ("engine", "0.11.0", False)
    assert isinstance(node.flags["max_model_len"].value, Unresolved)


def test_a_script_keeps_its_lines_and_its_own_variables():
    script = 'N=7\nvllm serve m --host $(POD_IP) \\\n  --max-model-len "${N}"'
    reading = one(deployment(command=["sh", "-c"], args=[script]))
    assert (reading.unread, reading.nodes[0].flags["max_model_len"].value) == ([], "7")
    assert isinstance(reading.nodes[0].flags["host"].value, Unresolved)


@pytest.mark.parametrize(
    "text",
    [
        "on: push\njobs: {a: {run: '${{ x }}'}}",
        deployment(image="nginx:1", args=["--port=1"]),
        deployment(command=["hf", "download", "m"], args=[]),
    ],
)
def test_foreign_input_gives_nothing(text):
    reading = one(text)
    assert (reading.nodes, reading.unread, reading.supporting) == ([], [], False)


def test_an_engine_image_in_an_unknown_layout_is_unread():
    assert one("image: {repository: vllm/vllm-openai, tag: v0.11.0}").unread
    assert not one("image: {repository: library/nginx, tag: v0.11.0}").unread


def test_a_broken_file_spoils_only_itself():
    readings = read({"a": "a: 1\nkey: hunter2: x", "b": deployment()})
    [item] = readings["a"].unread
    assert (item.at.line, item.at.text, len(readings["b"].nodes)) == (2, "", 1)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from([*FIXTURES.values(), HELM, COMPONENT, OVERLAY]), st.data())
def test_damage_never_raises(text, data):
    start = data.draw(st.integers(0, len(text)))
    piece = data.draw(st.sampled_from(["", "[]", "{}", "~", "'", "\\", "{{ x }}", "$(", "\n- "]))
    text = text[:start] + piece + text[start + data.draw(st.integers(0, 30)) :]
    for node in one(text).nodes:
        assert all(1 <= flag.at.line <= text.count("\n") + 1 for flag in node.flags.values())


def test_an_unknown_tag_hides_flags_only_behind_the_entry_point():
    image = "vllm/vllm-openai:${TAG}"
    own = one(deployment(image=image, command=["vllm", "serve"]))
    assert own.unread
    assert (own.nodes[0].all_flags, own.nodes[0].version) == (True, None)
    assert not one(deployment(image=image)).nodes[0].all_flags


def test_llm_d_values_imply_the_routing_proxy():
    pool = {"containers": [{"modelCommand": "vllmServe"}]}
    values = {"modelArtifacts": {"name": "org/m"}, "prefill": pool, "decode": pool}
    assert list(named(one(values))) == ["prefill", "decode", "decode/routing-proxy"]
    values["routing"] = {"proxy": {"enabled": False}}
    assert list(named(one(values))) == ["prefill", "decode"]


PAIR = [("prefill", 1), ("decode", 1)]
PUBLIC = {
    "dynamo-v1beta1-sglang-pd": ("sglang", [("router", 1), *PAIR]),
    "kserve-llmisvc-pd": ("vllm", [("decode", 1), ("prefill", 2)]),
    "llm-d-sglang-decode-hicache-component": ("sglang", [("decode", 1)]),
    "llm-d-sglang-decode-patch": ("sglang", [("decode", 2)]),
    "lws-sglang-multinode": ("sglang", [("single", 2)]),
    "production-stack-helm-values-pd": ("vllm", [("router", 1), *PAIR]),
    "rbg-sglang-pd-mooncake": ("sglang", [("router", 1), *PAIR]),
    "rbg-vllm-pd-mooncake": ("vllm", [("router", 1), *PAIR]),
}


@pytest.mark.skipif("KVFENCE_MANIFESTS" not in os.environ, reason="KVFENCE_MANIFESTS is not set")
@pytest.mark.parametrize("name", PUBLIC)
def test_public_manifests(name):
    reading = one(Path(os.environ["KVFENCE_MANIFESTS"], f"{name}.yaml").read_text())
    engine, roles = PUBLIC[name]
    assert sorted(row[1:] for row in summary(reading)) == sorted(roles)
    assert {node.program for node in reading.nodes if node.program.is_engine} == {engine}
    assert not reading.unread
