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
from lab.vllm.installer import install

ON_A_CPU = (
    "--dtype=float32",
    "--enforce-eager",
    f"--kv-cache-memory-bytes={512 * 2**20}",
    # On a CPU this is the share of RAM that must be free at the start.
    "--gpu-memory-utilization=0.1",
)
VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": HOST,
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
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
    programs, served, variables = _prepare(version, model, VARIABLES, env)
    folder = log_folder(logs)
    (port,) = free_ports(1)
    with Supervisor(folder, variables) as supervisor:
        argv = _node(programs, served, port, context, cache_report, keys)
        wait_http(supervisor, supervisor.start("engine", [*argv, *flags]), port, "/health", timeout)
        yield Deployment(url(port), {"engine": url(port)}, folder, served.name)


@contextmanager
def pair(
    version: str,
    *,
    model: str | None = None,
    context: int = 2048,
    cache_report: bool = True,
    flags: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    logs: Path | str | None = None,
    timeout: float = START_SECONDS,
) -> Iterator[Deployment]:
    """Run a pair, with `flags` on both nodes. No keys: the router does not pass them on."""
    check(flags, context=context)
    programs, served, variables = _prepare(version, model, VARIABLES | NIXL_OVER_TCP, env)
    folder = log_folder(logs)
    front, metrics, prefill, decode, prefill_channel, decode_channel = free_ports(6)
    router = [
        *(str(programs / "vllm-router"), "--vllm-pd-disaggregation"),
        *("--host", HOST, "--port", str(front)),
        *("--prometheus-host", HOST, "--prometheus-port", str(metrics)),
        *("--prefill", url(prefill), "--decode", url(decode)),
    ]
    with Supervisor(folder, variables) as supervisor:
        loading = {}
        for name, role, port, channel in (
            ("prefill", "kv_producer", prefill, prefill_channel),
            ("decode", "kv_consumer", decode, decode_channel),
        ):
            argv = ["env", f"VLLM_NIXL_SIDE_CHANNEL_PORT={channel}"]
            argv += _node(programs, served, port, context, cache_report, keys=())
            loading[port] = supervisor.start(name, [*argv, _transfer(role), *flags])
        for port, node in loading.items():
            wait_http(supervisor, node, port, "/health", timeout)
        wait_http(supervisor, supervisor.start("router", router), front, "/health", timeout)
        yield Deployment(
            url(front), {"prefill": url(prefill), "decode": url(decode)}, folder, served.name
        )


def _prepare(
    version: str, model: str | None, variables: Mapping[str, str], extra: Mapping[str, str] | None
) -> tuple[Path, models.Model, dict[str, str]]:
    namespace.require_isolation()
    served = models.fetch(model)
    return install(version) / "bin", served, torch_environment(variables, extra)


def _node(
    programs: Path,
    model: models.Model,
    port: int,
    context: int,
    cache_report: bool,
    keys: Sequence[str],
) -> list[str]:
    return [
        *(str(programs / "vllm"), "serve", str(model.folder), "--served-model-name", model.name),
        *(["--api-key", *keys] if keys else []),
        *("--host", HOST, "--port", str(port), "--max-model-len", str(context), *ON_A_CPU),
        "--enable-prefix-caching",
        *(["--enable-prompt-tokens-details"] if cache_report else []),
    ]


def _transfer(role: str) -> str:
    config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    return f"--kv-transfer-config={json.dumps(config)}"
