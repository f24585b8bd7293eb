"""Starts vLLM as one node, or as a prefill/decode pair behind its router."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from lab import models, namespace
from lab.deployment import Deployment, log_folder
from lab.launch import START_SECONDS, check, torch_environment, wait_http
from lab.loopback import HOST, free_ports, url
from lab.supervisor import Supervisor
from lab.venv import Venv
from lab.vllm.installer import install, install_triton
from lab.vllm.nodes import Launcher
from lab.vllm.recipe import ONLY_V2

VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # if set at all, data-parallel cores may share a memory node
    "VLLM_HOST_IP": HOST,
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "TORCH_COMPILE_DISABLE": "1",  # even an eager node compiles its sampler, for seconds
}
INTERPRETED = {"TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}
NIXL_OVER_TCP = {
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST,
}


@contextmanager
def single(
    version: str,
    *,
    model: str | None = None,
    v2: bool = False,
    fork: bool = False,
    context: int = 2048,
    cache_report: bool = True,
    keys: Sequence[str] = (),
    flags: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    logs: Path | str | None = None,
    timeout: float = START_SECONDS,
) -> Iterator[Deployment]:
    """Run one node that accepts any of `keys`. `flags` and `env` override the lab's."""
    check(flags, keys, context=context)
    launcher = _prepare(version, model, v2, fork, context, cache_report, env)
    folder = log_folder(logs)
    (port,) = free_ports(1)
    with Supervisor(folder, launcher.env) as supervisor:
        argv = launcher.command(port, {}, keys)
        wait_http(supervisor, supervisor.start("engine", [*argv, *flags]), port, "/health", timeout)
        yield Deployment(url(port), {"engine": url(port)}, folder, launcher.model.name)


@contextmanager
def pair(
    version: str,
    *,
    model: str | None = None,
    v2: bool = False,
    fork: bool = False,
    context: int = 2048,
    cache_report: bool = True,
    with_router: bool = True,
    flags: Sequence[str] = (),
    prefill_flags: Sequence[str] = (),
    decode_flags: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    logs: Path | str | None = None,
    timeout: float = START_SECONDS,
) -> Iterator[Deployment]:
    """Run a pair, with `flags` on both nodes. No keys: the router does not pass them on."""
    check(flags, context=context)
    check(prefill_flags)
    check(decode_flags)
    launcher = _prepare(version, model, v2, fork, context, cache_report, env)
    # Not in the environment of the imports, which a pair thus shares with a single node.
    nixl = {name: value for name, value in NIXL_OVER_TCP.items() if name not in (env or {})}
    folder = log_folder(logs)
    front, metrics, prefill, decode, prefill_channel, decode_channel = free_ports(6)
    router = [
        *(str(launcher.venv.folder / "bin/vllm-router"), "--vllm-pd-disaggregation"),
        *("--host", HOST, "--port", str(front)),
        *("--prometheus-host", HOST, "--prometheus-port", str(metrics)),
        *("--prefill", url(prefill), "--decode", url(decode)),
    ]
    with Supervisor(folder, launcher.env) as supervisor:
        loading = {}
        for name, role, port, channel, own in (
            ("prefill", "kv_producer", prefill, prefill_channel, prefill_flags),
            ("decode", "kv_consumer", decode, decode_channel, decode_flags),
        ):
            argv = launcher.command(port, {**nixl, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(channel)})
            loading[port] = supervisor.start(name, [*argv, transfer(role), *flags, *own])
        for port, node in loading.items():
            wait_http(supervisor, node, port, "/health", timeout)
        if with_router:
            wait_http(supervisor, supervisor.start("router", router), front, "/health", timeout)
        yield Deployment(
            url(front if with_router else decode),
            {"prefill": url(prefill), "decode": url(decode)},
            folder,
            launcher.model.name,
        )


def _prepare(
    version: str,
    model: str | None,
    v2: bool,
    fork: bool,
    context: int,
    cache_report: bool,
    env: Mapping[str, str] | None,
) -> Launcher:
    namespace.require_isolation()
    served, venv = models.fetch(model), Venv(install(version))
    triton = install_triton(version) if v2 or version in ONLY_V2 else None
    # vLLM saves what it learns of a model's class, and two releases would overwrite each other's.
    own = {"VLLM_CACHE_ROOT": str(venv.folder / "cache"), **(INTERPRETED if triton else {})}
    variables = torch_environment(VARIABLES | own, env)
    return Launcher(version, venv, served, fork, context, cache_report, variables, triton)


def transfer(role: str) -> str:
    config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    return f"--kv-transfer-config={json.dumps(config)}"
