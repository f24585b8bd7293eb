"""docs/recipes/routers.md: each router's command, before a real pair and two real workers."""

import shlex
from contextlib import contextmanager

import pytest

from lab import plugins, sglang, smg, vllm
from tests.engines.recipes.rig import Recipe, assert_chat_is_served
from tests.gateway.running import call

pytestmark = pytest.mark.engine

SGLANG, VLLM = "1.0.1", "0.33.0"
MODEL = "tiny-llama-copy"
NODE = {"model": MODEL, "fork": True}
GATEWAY, ROUTER, FIRST, SECOND, BOOTSTRAP = 8080, 30000, 30001, 30002, 8998
TURN = [{"role": "user", "content": "Hi"}]
REQUESTS = {
    "completions": {"prompt": "Hi", "max_tokens": 1},
    "responses": {"input": "Hi", "max_output_tokens": 16, "stream": False},
    "messages": {"messages": TURN, "max_tokens": 1},
}


@contextmanager
def sglang_pair(logs, env):
    pools = {"prefill_pool": 8192, "decode_pool": 8192}
    with sglang.pair(SGLANG, with_router=False, logs=logs, env=env, **pools, **NODE) as pair:
        prefill, decode = pair.nodes.values()
        port = call(f"{prefill}/server_info")[1]["disaggregation_bootstrap_port"]
        yield {FIRST: prefill, SECOND: decode, BOOTSTRAP: f"http://127.0.0.1:{port}"}


@contextmanager
def vllm_pair(logs, env):
    with vllm.pair(VLLM, with_router=False, logs=logs, env=env, **NODE) as pair:
        yield {FIRST: pair.nodes["prefill"], SECOND: pair.nodes["decode"]}


def workers(engine, version):
    @contextmanager
    def layout(logs, env):
        with (
            engine.single(version, logs=logs / "first", env=env, **NODE) as first,
            engine.single(version, logs=logs / "second", env=env, context=1536, **NODE) as second,
        ):
            yield {FIRST: first.url, SECOND: second.url}

    return layout


INSTALLS = {
    "python": lambda: sglang.install(SGLANG),
    "smg": smg.install,
    "vllm-router": lambda: vllm.install(VLLM),
}
SGLANG_ROUTER = "python -m sglang_router.launch_router"
# The start of the router's command, its nodes, their longest prompt, and the routes besides chat.
STACKS = {
    "sglang_router-pair": (f"{SGLANG_ROUTER} --pd", sglang_pair, 2042, {"completions"}),
    "sglang_router-workers": (
        *(f"{SGLANG_ROUTER} --worker", workers(sglang, SGLANG), 1530),
        {"completions", "responses"},
    ),
    "smg-pair": ("smg launch --pd", sglang_pair, 2042, {"completions", "messages"}),
    "smg-workers": (
        *("smg launch --worker", workers(sglang, SGLANG), 1530),
        {"completions", "messages"},
    ),
    "vllm_router-pair": ("vllm-router --vllm-pd", vllm_pair, 2047, {*REQUESTS}),
    "vllm_router-workers": ("vllm-router --worker", workers(vllm, VLLM), 1535, {*REQUESTS}),
}


def guard_variables(folder):
    """The page's settings for a node behind sglang-router, with this checkout's guard."""
    line = Recipe("routers.md", folder, {ROUTER: None}, MODEL).command("export KVFENCE_GUARD")
    settings = dict(word.split("=") for word in shlex.split(line)[1:])
    return {"PYTHONPATH": plugins.environment("enforce")["PYTHONPATH"], **settings}


@pytest.mark.parametrize("stack", STACKS)
def test_the_audit_passes_at_the_gateway_and_fails_at_the_router(stack, tmp_path):
    command, nodes, limit, routes = STACKS[stack]
    env = guard_variables(tmp_path) if command.startswith(SGLANG_ROUTER) else {}
    programs = [INSTALLS[command.split()[0]]() / "bin"]
    with (
        nodes(tmp_path / "nodes", env) as ports,
        Recipe(
            "routers.md", tmp_path, {GATEWAY: None, ROUTER: None, **ports}, MODEL, programs=programs
        ) as recipe,
    ):
        recipe.start(command, ROUTER, "/readiness")
        recipe.run("kvfence gateway init")
        recipe.edit("kvfence.toml", f':{GATEWAY}"', f':{recipe.ports[GATEWAY]}"')
        recipe.start("kvfence gateway --config", GATEWAY, "/readyz")
        recipe.run("export KEY_A")
        url, key = recipe.url(GATEWAY), recipe.env["KEY_A"]

        assert_chat_is_served(url, key, MODEL)
        assert call(f"{url}/v1/models", key=key)[1]["data"][0]["max_model_len"] == limit
        statuses = {
            route: call(f"{url}/v1/{route}", {"model": MODEL, **body}, key)[0]
            for route, body in REQUESTS.items()
        }
        assert {route for route, status in statuses.items() if status == 200} == routes, statuses
        if stack == "sglang_router-workers":  # it turns an absent `stream` into a null
            unstated = {"model": MODEL, "input": "Hi", "max_output_tokens": 16}
            assert call(f"{recipe.url(ROUTER)}/v1/responses", unstated)[0] == 400

        assert recipe.audit().status == 0
        # A node's guard stays on, but its one check acts only on a header that the gateway sends.
        control = recipe.audit("--probe=prefix-sharing", url=recipe.url(ROUTER))
        assert control.status == 1
        assert "prefix-sharing" in control.failed
