"""Which nodes make up a deployment, what leads to them, and how several are reported."""

import json

import pytest
from rich.console import Console

from kvfence.check.run import CheckOptions, run_check
from kvfence.cli.output import show
from kvfence.report import html, junit, markdown, terminal
from kvfence.report.saved import Run
from tests.check.test_command import log

POOL, ROUTE, CACHE = "pool-below-context", "exposed-route", "unscoped-prefix-cache"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return run_check(CheckOptions(["."]))

    return run


def verdicts(report, rule):
    """By node, without the place that tells namesakes apart."""
    found = [(n, f.verdict.value) for f in report.findings if f.id == rule for n in f.names]
    return sorted((name.partition(" (")[0], verdict) for name, verdict in found)


def members(report):
    rows = report.target["deployments"]
    return sorted(sorted(name.partition(" (")[0] for name in row["nodes"]) for row in rows)


def obj(kind, name, namespace, **fields):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return (
        f"---\n{json.dumps({'apiVersion': 'v1', 'kind': kind, 'metadata': metadata, **fields})}\n"
    )


def container(image, command):
    return {"name": image.split("/")[-1][:8], "image": image, "command": command.split()}


def workload(name, namespace, *containers):
    template = {"metadata": {"labels": {"app": name}}, "spec": {"containers": containers}}
    return obj("Deployment", name, namespace, spec={"template": template})


VLLM = container("vllm/vllm-openai:v0.33.0", "vllm serve org/m")


def half(name, role, context, namespace=None, model="org/m"):
    command = f"sglang serve {model} --disaggregation-mode {role} --context-length {context}"
    return workload(name, namespace, container("lmsysorg/sglang:v0.5.23", command))


def pair(context, namespace=None, prefix=""):
    return "".join(half(prefix + r, r, context, namespace) for r in ("prefill", "decode"))


def router(name, flags, namespace="prod"):
    return workload(name, namespace, container("lightseekorg/smg:1.13.0", f"smg launch {flags}"))


def service(name, app, namespace="prod", **spec):
    spec = {"selector": {"app": app}, "ports": [{"port": 8000}], **spec}
    return obj("Service", name, namespace, spec=spec)


def gateway(url):
    return f'secret_env = "S"\n[[upstream]]\nurl = "{url}"\n'


def compose(**services):
    return json.dumps({"services": services}, indent=1)


def overlay(base):
    return (
        f"apiVersion: kustomize.config.k8s.io/v1beta1\nkind: Kustomization\nresources: [{base}]\n"
    )


@pytest.mark.parametrize(
    "files",
    [
        {"a.yaml": pair(8192, "staging") + pair(65536, "prod")},
        {"a.yaml": pair(8192), "b.yaml": pair(65536)},
        {"a.yaml": pair(8192, "default"), "b.yaml": pair(65536, "default")},
        {"a.yaml": pair(8192, prefix="small-") + pair(65536, prefix="large-")},
        {
            f"{folder}/{role}.yaml": half(role, role, context)
            for folder, context in (("a", 8192), ("b", 65536))
            for role in ("prefill", "decode")
        },
        {
            "a/kustomization.yaml": overlay("p.yaml"),
            "a/p.yaml": pair(8192),
            "b/kustomization.yaml": overlay("p.yaml"),
            "b/p.yaml": pair(65536),
        },
        {
            "a.yaml": half("p1", "prefill", 8192, "prod")
            + half("p2", "prefill", 65536, "prod")
            + half("d1", "decode", 8192, "prod")
            + half("d2", "decode", 65536, "prod")
            + router("r1", "--prefill http://p1:30000 8998 --decode http://d1.prod:30000")
            + router("r2", "--prefill-selector app=p2 --decode-selector app=d2")
        },
    ],
)
def test_unrelated_pairs_are_not_compared(check, files):
    report = check(files)
    assert len(members(report)) == 2
    assert "fail" not in dict(verdicts(report, POOL)).values()


@pytest.mark.parametrize(
    "files",
    [
        {"p.yaml": half("p", "prefill", 8192), "d.yaml": half("d", "decode", 65536)},
        {"p/x.yaml": half("p", "prefill", 8192), "d/x.yaml": half("d", "decode", 65536, "prod")},
        {"p.yaml": half("p", "prefill", 8192, model="/w"), "d.yaml": half("d", "decode", 65536)},
        {"pair.yaml": pair(65536), "more.yaml": half("p", "prefill", 8192)},
        {"a/p.log": log("prefill", 99_000, 8192), "b/d.log": log("decode", 99_000, 65536)},
        {
            "a.yaml": half("p", "prefill", 8192, "one")
            + half("d", "decode", 65536, "two")
            + router("r", "--prefill http://p.one.svc:30000 --decode http://d.two.svc:30000")
        },
    ],
)
def test_halves_that_lie_apart_are_compared(check, files):
    assert ("p", "fail") in verdicts(check(files), POOL)


def test_a_half_left_alone_is_inconclusive(check):
    report = check(
        {
            "a.yaml": half("p", "prefill", 8192, "one", "org/model")
            + half("d", "decode", 65536, "two", "org/model"),
            "one/p.log": log("prefill", 99_000, 8192),
            "two/d.log": log("decode", 99_000, 65536),
        }
    )
    assert verdicts(report, POOL) == [("d", "inconclusive"), ("p", "inconclusive")]


@pytest.mark.parametrize("name", ["staging/prefill-7d9f.log", "prefill-7d9f_staging_main.log"])
def test_a_log_is_joined_only_within_its_namespace(check, name):
    files = {
        "a.yaml": half("prefill", "prefill", 2048, "prod", "org/model"),
        "b.yaml": half("other", "decode", 2048, "staging", "org/model"),
        name: log("prefill", 9000, 2048),
    }
    assert [len(node["sources"]) for node in check(files).target["nodes"]] == [1, 1, 1]


@pytest.mark.parametrize(
    ("host", "cleared"),
    [
        ("api.staging", True),
        ("api.staging.svc", True),
        ("API.staging.svc.cluster.local.", True),
        ("one-0.api.staging.svc", True),
        ("one", True),
        ("front.staging.svc", True),
        ("api", False),  # both namespaces have one
        ("api.test.svc", False),
        ("api.example.com", False),
        ("127.0.0.1", False),
    ],
)
def test_a_gateway_protects_only_what_its_upstream_leads_to(check, host, cleared):
    staging = workload("one", "staging", VLLM) + service("api", "one", "staging")
    staging += router("front", "--worker-urls http://api:8000", "staging")
    prod = workload("two", "prod", VLLM) + service("api", "two")
    report = check({"s.yaml": staging, "p.yaml": prod, "g.toml": gateway(f"http://{host}:8000")})
    assert verdicts(report, CACHE) == [("one", "pass" if cleared else "fail"), ("two", "fail")]


def test_a_gateway_does_not_clear_a_namesake_in_another_folder(check):
    files = {f"{folder}/e.yaml": workload("llm", None, VLLM) for folder in ("staging", "prod")}
    report = check(files | {"staging/g.toml": gateway("http://llm:8000")})
    (failed,) = (f for f in report.findings if f.id == CACHE and f.is_open)
    assert "prod" in failed.subject
    assert "staging" not in failed.subject


@pytest.mark.parametrize(("port", "cleared"), [(8000, 1), (8001, 1), (9000, 0)])
def test_a_gateway_on_loopback_goes_by_port(check, port, cleared):
    script = "vllm serve m --host 127.0.0.1 &\nvllm serve m --host 127.0.0.1 --port 8001\n"
    report = check({"run.sh": script, "g.toml": gateway(f"http://127.0.0.1:{port}")})
    passed = [f for f in report.findings if f.id == CACHE and not f.is_open]
    assert sum(len(f.names) for f in passed) == cleared


@pytest.mark.parametrize("url", ["http://127.0.0.1:30000", "http://192.0.2.1:1", "http://llm"])
@pytest.mark.parametrize(("names", "verdict"), [(["a"], "pass"), (["staging", "prod"], "fail")])
def test_one_upstream_does_not_clear_two_logs(check, url, names, verdict):
    logs = {f"{name}.log": log("null", 9000, 2048, port=30000) for name in names}
    assert set(dict(verdicts(check(logs | {"g.toml": gateway(url)}), CACHE)).values()) == {verdict}


def test_a_gateways_container_reads_its_config_map(check):
    mounts = {"volumeMounts": [{"name": "c", "mountPath": "/etc/k"}]}
    box = container("kvfence", "kvfence gateway --config /etc/k/g.toml --port 80") | mounts
    pod = {"containers": [VLLM, box], "volumes": [{"name": "c", "configMap": {"name": "c"}}]}
    text = obj("Deployment", "llm", "prod", spec={"template": {"spec": pod}})
    text += obj("ConfigMap", "c", "prod", data={"g.toml": gateway("http://localhost:8000")})
    report = check({"a.yaml": text + workload("bare", "prod", VLLM)})
    assert verdicts(report, CACHE) == [("bare", "fail"), ("llm", "pass")]


PUBLIC = service("in", "front", type="LoadBalancer")
INNER = service("in", "front")
FRONT = router("front", "--worker-urls http://api:8000")
KEYED_VLLM_ROUTER = container("r", "vllm-router --worker-urls http://api --api-key k3y-k3y")
NGINX = container("nginx:1.27", "nginx")


def route(kind, **spec):
    return obj(kind, "r", "prod", spec=spec)


@pytest.mark.parametrize(
    ("front", "verdict"),
    [
        (FRONT + PUBLIC, "fail"),
        (FRONT + service("in", "front", externalIPs=["192.0.2.1"]), "fail"),
        (FRONT + INNER + route("Ingress", defaultBackend={"service": {"name": "in"}}), "fail"),
        (FRONT + INNER + route("Route", to={"kind": "Service", "name": "in"}), "fail"),
        (
            FRONT
            + INNER
            + obj(
                "HTTPRoute",
                "r",
                "edge",
                spec={"backendRefs": [{"name": "in", "namespace": "prod"}]},
            ),
            "fail",
        ),
        (
            obj("InferencePool", "p", "prod", spec={"selector": {"matchLabels": {"app": "llm"}}})
            + route("HTTPRoute", rules=[{"backendRefs": [{"kind": "InferencePool", "name": "p"}]}]),
            "fail",
        ),
        (route("VirtualService", gateways=["g"], http=[{"destination": {"host": "api"}}]), "fail"),
        (route("VirtualService", http=[{"destination": {"host": "api"}}]), "pass"),
        (router("front", "--service-discovery --selector app=llm") + PUBLIC, "fail"),
        (
            router("front", "--worker-urls http://mid")
            + router("mid", "--worker-urls http://api http://front")
            + PUBLIC,
            "fail",
        ),
        (FRONT + INNER, "pass"),
        (FRONT + service("in", "front", "staging", type="NodePort"), "pass"),
        (router("front", "--worker-urls http://api:8000 --api-key k3y-k3y") + PUBLIC, "pass"),
        (router("front", "--worker-urls http://api.staging.svc:8000") + PUBLIC, "pass"),
        (router("front", "--worker-urls http://gone:8000") + PUBLIC, "inconclusive"),
        (router("front", "--worker-urls $(WORKERS)") + PUBLIC, "inconclusive"),
        (workload("front", "prod", KEYED_VLLM_ROUTER) + PUBLIC, "inconclusive"),
        (workload("front", "prod", NGINX) + PUBLIC, "inconclusive"),
        (workload("front", "prod", NGINX) + INNER, "pass"),
        (
            workload("front", "prod", container("app", "app http://api:8000")) + PUBLIC,
            "inconclusive",
        ),
        (workload("front", "prod", container("app", "app redis:6379")) + PUBLIC, "pass"),
        (route("Ingress", defaultBackend={"service": {"name": "gone"}}), "inconclusive"),
    ],
)
def test_a_public_path_is_followed_to_the_engine(check, front, verdict):
    report = check(
        {"a.yaml": workload("llm", "prod", VLLM) + service("api", "llm"), "b.yaml": front}
    )
    assert verdicts(report, ROUTE) == [("llm", verdict)]


def test_a_public_router_is_a_way_round_a_gateway(check):
    text = workload("llm", "prod", VLLM) + service("api", "llm") + FRONT + PUBLIC
    report = check({"a.yaml": text, "g.toml": gateway("http://api.prod.svc:8000")})
    assert verdicts(report, ROUTE) == verdicts(report, CACHE) == [("llm", "fail")]


def test_a_published_port_exposes_only_its_own_project(check):
    def project(port):
        front = {"image": "r", "command": "vllm-router --worker-urls http://llm:8000"}
        return compose(
            llm={"image": VLLM["image"], "command": "org/m"}, r=front | {"ports": [port]}
        )

    report = check({"a.yaml": project("80:30000"), "b.yaml": project("127.0.0.1:80:30000")})
    assert verdicts(report, ROUTE) == [("llm", "fail"), ("llm", "pass")]


def test_a_report_opens_with_each_deployment_and_gives_a_cause_once(check):
    text = pair(4096, "sound")
    for space, context in (("one", 1000), ("two", 2000)):
        text += half("p", "prefill", context, space) + half("d", "decode", 4096, space)
    report = check({"a.yaml": text})
    assert [row["name"] for row in report.target["deployments"]] == [
        "one/p",
        "two/p",
        "sound/prefill",
    ]
    failed = [f for f in report.findings if f.id == POOL and f.verdict == "fail"]
    assert [f.evidence["deployments"] for f in failed] == [["one/p"], ["two/p"]]
    console = Console(width=400)
    with console.capture() as shown:
        console.print(terminal.render(report))
    assert shown.get().split()[:2] == ["high", "one/p:"]
    assert shown.get().count("Prefill admits") == 1
    assert junit.render(report).count('message="Prefill admits') == 1
    for page in (markdown.page([Run("check", report)]), html.render(report)):
        assert page.index("one/p") < page.index("sound/prefill") < page.index("Prefill admits")
        assert "2,000" not in page


def test_a_deployment_keeps_to_one_line_however_long_its_name(check, capsys):
    spaces = ("a" * 63, "b" * 63)
    show(terminal.render(check({"a.yaml": "".join(pair(4096, space) for space in spaces)})))
    *lines, gap = capsys.readouterr().out.splitlines()[:3]
    assert [line.split()[1] for line in lines] == [f"{space}/prefill:" for space in spaces]
    assert not gap
