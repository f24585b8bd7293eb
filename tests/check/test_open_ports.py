"""A script does not show who can reach the ports that it opens."""

import pytest

from tests.check.test_deployments import (
    CACHE,
    ROUTE,
    check,  # noqa: F401 (a fixture)
    compose,
    container,
    gateway,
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
