"""Engines in unusual parts of a pod, and public paths that are easy to miss."""

import json

import pytest

from tests.check.test_deployments import (
    CACHE,
    POOL,
    ROUTE,
    VLLM,
    check,  # noqa: F401 (a fixture)
    container,
    gateway,
    obj,
    router,
    service,
    verdicts,
    workload,
)

IDLE = container("busybox", "sleep 1")
ON_8000 = container(VLLM["image"], "vllm serve org/m --port 8000")
ENGINE = workload("e", "prod", VLLM) + service("e", "e")
HOOK = {"postStart": {"exec": {"command": ["sh", "-c", "vllm serve org/m &"]}}}


@pytest.fixture
def judge(request):
    def run(text, rule=ROUTE, **files):
        report = request.getfixturevalue("check")({"a.yaml": text, **files})
        return [verdict for _, verdict in verdicts(report, rule)]

    return run


def pod(**spec):
    return obj("Pod", "e", "prod", spec=spec)


def public(app, target=8000):
    return service("pub", app, type="LoadBalancer", ports=[{"port": 80, "targetPort": target}])


def route(kind, **spec):
    return obj(kind, "way", "prod", spec=spec)


@pytest.mark.parametrize(
    ("spec", "engines"),
    [
        ({"initContainers": [VLLM]}, 1),
        ({"initContainers": [{"image": VLLM["image"], "args": ["org/m"]}]}, 1),
        ({"ephemeralContainers": [VLLM]}, 1),
        ({"containers": [IDLE | {"lifecycle": HOOK}]}, 1),
        ({"initContainers": [container(VLLM["image"], "cp -r /a /b")]}, 0),
    ],
)
def test_an_engine_is_found_in_any_part_of_a_pod(judge, spec, engines):
    found = judge(workload("x", "prod", VLLM) + pod(**{"containers": [IDLE]} | spec), CACHE)
    assert found == ["fail"] * (1 + engines)


@pytest.mark.parametrize(
    "text",
    [
        pod(containers=[VLLM], hostNetwork=True).replace("true", "True"),
        pod(containers=[VLLM], hostNetwork=True).replace("true", "yes"),
        ENGINE + obj("Template", "t", None, objects=[json.loads(public("e")[4:])]),
        ENGINE + route("Mapping", service="http://e.prod:8000"),
        ENGINE + route("ApisixRoute", http=[{"backends": [{"serviceName": "e"}]}]),
        ENGINE + route("VirtualServer", upstreams=[{"service": "e"}]),
        ENGINE + route("TargetGroupBinding", serviceRef={"name": "e"}),
        json.dumps({"containerDefinitions": [VLLM | {"portMappings": [{"hostPort": 80}]}]}),
        workload("e", "prod", VLLM, IDLE | {"ports": [{"containerPort": 8000}]}) + public("e"),
    ],
)
def test_a_public_engine_fails(judge, text):
    assert judge(text) == ["fail"]


@pytest.mark.parametrize(
    "text",
    [
        ENGINE
        + router("r", "--selector app=e", "edge")
        + service("r", "r", "edge", type="NodePort"),
        ENGINE + public("a-router-that-is-not-given"),
        workload("e", "prod", VLLM) + service("e", "e", type="${TYPE}"),
        ENGINE + route("Ingress", defaultBackend={"service": {"name": "hotel-chat"}}),
        workload("e", "prod", ON_8000, container("me/shim", "shim")) + public("e", 80),
        obj("Service", "e", "prod", spec={"template": {"spec": {"containers": [VLLM]}}}),
        obj("InferenceService", "e", "prod", spec={"predictor": {"containers": [VLLM]}}),
        ENGINE + workload("ui", "prod", container("me/ui", "ui e.prod.svc")) + public("ui"),
        "resources:\n  ports: 8000\nrun: |\n  vllm serve org/m --port 8000\n",
    ],
)
def test_a_path_that_may_be_public_is_inconclusive(judge, text):
    assert judge(text) == ["inconclusive"]


@pytest.mark.parametrize(
    "text",
    [
        ENGINE + workload("db", "prod", container("postgres", "postgres")) + public("db", 5432),
        ENGINE + route("Ingress", defaultBackend={"service": {"name": "otel-collector"}}),
        workload("e", "prod", ON_8000, container("me/dcgm-exporter", "x")) + public("e", 9400),
        pod(containers=[container(VLLM["image"], "vllm serve m --host ::1")], hostNetwork=True),
    ],
)
def test_another_programs_way_in_leaves_the_engine_private(judge, text):
    assert judge(text) == ["pass"]


@pytest.mark.parametrize("target", [8080, "front"])
def test_a_gateway_sidecars_port_does_not_publish_its_engine(judge, target):
    sidecar = container("me/kvfence", "kvfence gateway g.toml")
    sidecar["ports"] = [{"name": "front", "containerPort": 8080}]
    text = workload("e", "prod", VLLM, sidecar) + public("e", target)
    assert judge(text, CACHE, **{"g.toml": gateway("http://127.0.0.1:8000")}) == ["pass"]


@pytest.mark.parametrize(("port", "verdict"), [(8000, "pass"), (11434, "fail")])
def test_a_gateway_protects_only_what_listens_on_its_upstreams_port(judge, port, verdict):
    text = workload("e", "prod", ON_8000, container("ollama/ollama", "ollama serve"))
    text += service("e", "e", ports=[{"port": port}])
    assert judge(text, CACHE, **{"g.toml": gateway(f"http://e.prod.svc:{port}")}) == [verdict]


@pytest.mark.parametrize(
    "spec", [{"selector": {"app": "ollama"}}, {"type": "ExternalName", "externalName": "x.example"}]
)
def test_a_gateway_does_not_protect_the_namesake_of_a_service(judge, spec):
    text = workload("e", "prod", VLLM) + obj("Service", "e", "prod", spec=spec)
    assert judge(text, CACHE, **{"g.toml": gateway("http://e.prod.svc:8000")}) == ["fail"]


def test_an_upstream_with_no_port_leads_to_one_engine_of_a_pod(judge):
    second = container(VLLM["image"], "vllm serve org/n --port 8001")
    text = workload("e", "prod", ON_8000, second)
    text += service("e", "e", ports=[{"port": 80, "targetPort": 8000}])
    assert judge(text, CACHE, **{"g.toml": gateway("http://e.prod.svc")}) == ["pass", "fail"]


@pytest.mark.parametrize(("role", "fails"), [("decode", True), ("prefill", False)])
def test_a_worker_of_the_other_role_is_compared_with_its_leader(judge, role, fails):
    def template(role, context):
        command = f"sglang serve m --disaggregation-mode {role} --context-length {context}"
        return {"spec": {"containers": [container("lmsysorg/sglang:v0.5.23", command)]}}

    group = {"leaderTemplate": template("prefill", 8192), "workerTemplate": template(role, 65536)}
    text = obj("LeaderWorkerSet", "e", "prod", spec={"leaderWorkerTemplate": group})
    assert ("fail" in judge(text, POOL)) == fails


@pytest.mark.parametrize(("flags", "engines"), [("--max-model-len 4096", 1), ("--port 80", 0)])
def test_an_engines_flags_outweigh_its_images_name(judge, flags, engines):
    own = container("acme/llm-gateway:1", f"/start {flags}")
    assert len(judge(ENGINE + pod(containers=[own]), CACHE)) == 1 + engines
