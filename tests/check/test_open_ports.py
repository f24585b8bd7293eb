"""A script does not show who can reach the ports that it opens."""

import pytest

from tests.check.test_command import log
from tests.check.test_deployments import (
    CACHE,
    POOL,
    ROUTE,
    VLLM,
    check,  # noqa: F401 (a fixture)
    compose,
    container,
    gateway,
    router,
    service,
    verdicts,
    workload,
)

SGLANG = "sglang serve org/m --port 30001 &\n"
TO_IT = "--worker-urls http://127.0.0.1:30001 --port 8000"
SGLANG_ROUTER = f"{SGLANG}python -m sglang_router.launch_router {TO_IT}"
SMG = f"{SGLANG}smg launch {TO_IT}"
VLLM_ROUTER = f"vllm serve org/m --host 127.0.0.1 --port 30001 &\nvllm-router {TO_IT}"
FRONT_END = "python -m dynamo.vllm --model org/m &\npython -m dynamo.frontend"
LOCAL = gateway("http://127.0.0.1:8000")


@pytest.fixture
def judge(request):
    def run(files, rules=(ROUTE, CACHE)):
        report = request.getfixturevalue("check")(files)
        return [verdict for rule in rules for _, verdict in verdicts(report, rule)]

    return run


@pytest.mark.parametrize(
    "script",
    [
        FRONT_END,
        f"{FRONT_END} --http-host 0.0.0.0",
        f"export DYN_HTTP_HOST=127.0.0.1\n{FRONT_END} --http-host ::",
        SGLANG_ROUTER,
        SMG,
        f"{SMG} --host 10.0.0.5",
        f'{SMG} --host "$HOST"',
        f'{VLLM_ROUTER} "$@"',
        f'{VLLM_ROUTER} --host 0.0.0.0 --api-key "$KEY"',
        "vllm serve org/m",
        'vllm serve org/m --api-key "$KEY"',
        "sglang serve org/m --host 0.0.0.0 --port 8000",
        f"{SGLANG}docker run --network host org/own smg launch {TO_IT}",
    ],
)
def test_an_open_port_may_be_a_way_round_the_gateway(judge, script):
    assert judge({"run.sh": f"#!/bin/bash\n{script}\n", "g.toml": LOCAL}) == ["inconclusive"] * 2


@pytest.mark.parametrize(
    "script",
    [
        f"{FRONT_END} --http-host 127.0.0.1",
        f"export DYN_HTTP_HOST=127.0.0.1\n{FRONT_END}",
        f"{SGLANG_ROUTER} --host localhost",
        f"{SMG} --host ::1",
        f'{SMG} --api-key "$KEY"',
        VLLM_ROUTER,
        "sglang serve org/m --port 8000",
        "docker run -p 127.0.0.1:8000:8000 vllm/vllm-openai:v0.33.0 vllm serve org/m",
    ],
)
def test_loopback_or_a_key_leaves_no_way_round(judge, script):
    assert judge({"run.sh": f"#!/bin/bash\n{script}\n", "g.toml": LOCAL}) == ["pass"] * 2


@pytest.mark.parametrize(("host", "verdict"), [("0.0.0.0", "inconclusive"), ("127.0.0.1", "pass")])
def test_with_no_gateway(judge, host, verdict):
    assert judge({"run.sh": f"#!/bin/bash\n{SMG} --host {host}\n"}, [ROUTE]) == [verdict]


IMAGE, OPEN = "vllm/vllm-openai:v0.33.0", "vllm serve org/m --host 0.0.0.0"


@pytest.mark.parametrize(
    "manifest",
    [
        workload("e", "prod", container(IMAGE, OPEN)) + service("e", "e"),
        compose(e={"image": IMAGE, "entrypoint": ["sh", "-c", OPEN]}),
    ],
)
def test_a_container_that_publishes_nothing_is_private(judge, manifest):
    assert judge({"a.yaml": manifest, "g.toml": gateway("http://e:8000")}) == ["pass"] * 2


CREDITING = {
    POOL: "prefill",
    "decode-reserve": "decode",
    "salt-dropped": "prefill",
    CACHE: "prefill",
}
LIMIT = "max_input_tokens = 1000\n"
HALVES = ("prefill", "decode")


def half(role, host="127.0.0.1"):
    port = 30001 + HALVES.index(role)
    return f"sglang serve org/model --disaggregation-mode {role} --host {host} --port {port}"


def scripted(router_host="127.0.0.1", decode_host="127.0.0.1"):
    script = f"""#!/bin/sh
pip install sglang==0.5.23 sglang-router==0.3.2
{half("prefill")} &
{half("decode", decode_host)} &
sglang-router --host {router_host} --port 8000 --pd-disaggregation \\
  --prefill http://127.0.0.1:30001 --decode http://127.0.0.1:30002
"""
    return {"run.sh": script, "g.toml": LOCAL + LIMIT}


ROUTED = "--pd-disaggregation --prefill http://prefill:30001 --decode http://decode:30002"
ENGINE_IMAGE = "lmsysorg/sglang:v0.5.23"


def in_cluster(more=""):
    pods = (workload(r, "prod", container(ENGINE_IMAGE, half(r, "0.0.0.0"))) for r in HALVES)
    text = "".join(pods) + router("r", ROUTED) + service("r", "r") + more
    return {"a.yaml": text, "g.toml": gateway("http://r.prod.svc:8000") + LIMIT}


def composed(**more):
    services = {r: {"image": ENGINE_IMAGE, "command": half(r, "0.0.0.0")} for r in HALVES}
    services["r"] = {"image": "lightseekorg/smg:1.13.0", "command": f"smg launch {ROUTED}"}
    return {"a.yaml": compose(**services, **more), "g.toml": gateway("http://r:8000") + LIMIT}


def litellm(port, host="127.0.0.1", more=""):
    params = f"{{model: hosted_vllm/m, api_base: 'http://{host}:{port}/v1'}}"
    return {"config.yaml": f"model_list:\n  - litellm_params: {params}\n{more}"}


def behind_litellm(more=""):
    mount = {"command": "--config /app/c.yaml", "volumes": ["./config.yaml:/app/c.yaml"]}
    proxy = {"image": "ghcr.io/berriai/litellm", "ports": ["4000:4000"], **mount}
    own = {"image": "acme/kvfence", "command": "kvfence gateway"}
    return composed(proxy=proxy, gw=own) | litellm(8080, "gw", more)


@pytest.fixture
def on_pair(request):
    """The verdicts on a pair whose pools hold only what the gateway lets through."""

    def run(files, pool=2048):
        logs = {
            f"{role}.log": log(role, pool, 4096, page_size=1, port=port)
            for port, role in enumerate(HALVES, 30001)
        }
        report = request.getfixturevalue("check")(files | logs)
        return [dict(verdicts(report, rule))[node] for rule, node in CREDITING.items()]

    return run


@pytest.mark.parametrize(
    "files",
    [
        scripted(router_host="0.0.0.0"),
        scripted(decode_host="0.0.0.0"),
        scripted() | litellm(8000),
        scripted() | litellm(8000, "localhost"),
        scripted() | litellm(30002),
        in_cluster() | litellm(8000, "r.prod.svc.cluster.local"),
        behind_litellm("  - litellm_params: {api_base: os.environ/OTHER}"),
        in_cluster(service("public", "a-pod-that-is-not-given", type="LoadBalancer")),
        composed(front={"image": "nginx", "ports": ["80:80"]}),
    ],
)
def test_no_rule_passes_on_a_gateway_that_callers_may_go_round(on_pair, files):
    assert on_pair(files) == ["inconclusive"] * 4


@pytest.mark.parametrize(
    "files",
    [
        scripted(),
        scripted() | litellm(8080),
        in_cluster(),
        in_cluster() | litellm(8000, "r.staging.svc"),
        composed(),
        behind_litellm(),
    ],
)
def test_a_gateway_that_is_the_only_way_in_is_credited(on_pair, files):
    assert on_pair(files) == ["pass"] * 4


def test_litellm_goes_round_only_the_gateway_of_its_own_environment(check):  # noqa: F811
    def stack(name, host):
        files = {"a.yaml": workload(name, name, VLLM) + service("llm", name, name)}
        files |= {"g.toml": gateway("http://llm:8000")} | litellm(8000, host)
        return {f"{name}/{file}": text for file, text in files.items()}

    report = check(stack("prod", "gw") | stack("staging", "llm"))
    assert verdicts(report, CACHE) == [("prod", "pass"), ("staging", "inconclusive")]


@pytest.mark.parametrize(
    ("words", "unread"),
    [("init --upstream http://127.0.0.1:8000 --tenant a", False), ("validate", False), ("x", True)],
)
def test_a_script_may_prepare_the_gateway(check, words, unread):  # noqa: F811
    report = check(scripted() | {"set-up.sh": f"#!/bin/sh\nkvfence gateway {words}\n"})
    assert bool(verdicts(report, "unread-input")) is unread


def test_a_published_router_cancels_the_gateway(on_pair):
    assert on_pair(in_cluster(service("public", "r", type="NodePort"))) == ["fail"] * 4


def test_an_open_port_leaves_a_verdict_that_needs_no_gateway(on_pair):
    assert on_pair(scripted("0.0.0.0"), pool=8192)[:2] == ["pass"] * 2
    assert on_pair(scripted("0.0.0.0"), pool=512)[:2] == ["fail"] * 2
