"""Starts SGLang as one node, or as a node or a prefill/decode pair behind its router."""

import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

from lab import models, namespace, tiny
from lab.deployment import Deployment, log_folder
from lab.launch import START_SECONDS, check, torch_environment, wait_http
from lab.loopback import HOST, free_ports, url
from lab.sglang.installer import install
from lab.supervisor import Node, Supervisor
from lab.venv import Venv

# Logged after the warm-up request. Polling /health instead would put requests through the pool.
WARMED_UP = "fired up"

LAUNCHER = ("-m", "sglang.launch_server")
# -P keeps this folder's modules off the engine's path.
FORKING_LAUNCHER = ("-P", str(Path(__file__).with_name("forking.py")))
# `-m sglang_router.launch_router`, without the seconds that it spends importing SGLang in search
# of a tracing module which none of these releases has.
ROUTER = (
    "import runpy, sys; sys.modules['sglang'] = None; "
    "runpy.run_module('sglang_router.launch_router', run_name='__main__')"
)
ON_A_CPU = (
    "--device=cpu",
    "--attention-backend=torch_native",
    "--dtype=float32",
    "--disable-overlap-schedule",
    "--sleep-on-idle",
    "--max-running-requests=8",
)
TRANSFER = "--disaggregation-transfer-backend=mooncake_tcp"
PREFILL = ("--disaggregation-mode=prefill", TRANSFER)
DECODE = (
    "--disaggregation-mode=decode",
    "--disaggregation-decode-retraction-backup=cpu_tensor",
    TRANSFER,
)
VARIABLES = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_HOST_IP": HOST,
    "MC_TCP_BIND_ADDRESS": HOST,
    # A prompt in scattered slots is more pieces than the default queues take, and its write fails.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
}

Server: TypeAlias = tuple[int, list[str]]  # its port and its command


@dataclass(frozen=True)
class Cluster(Deployment):
    """A deployment whose processes a test can end and watch, by the names of their logs."""

    processes: Mapping[str, Node]

    def kill(self, name: str) -> None:
        """As if its machine had failed: no process of the node gets to say goodbye."""
        os.killpg(self.processes[name].process.pid, signal.SIGKILL)

    def exit_status(self, name: str) -> int | None:
        """None while it runs, and negative after a signal."""
        # Not reaped, so that its id cannot be reused before the supervisor stops its group.
        pid = self.processes[name].process.pid
        if (end := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is None:
            return None
        return end.si_status if end.si_code == os.CLD_EXITED else -end.si_status


def _one_node(name: str, *, behind_router: bool) -> Callable[..., AbstractContextManager[Cluster]]:
    def layout(
        version: str,
        *,
        model: str | None = None,
        fork: bool = False,
        context: int = 2048,
        pool: int = 8192,
        flags: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        cache_report: bool = True,
        logs: Path | str | None = None,
        timeout: float = START_SECONDS,
    ) -> Iterator[Cluster]:
        """Run one node. Sizes are in tokens; `flags` and `env` override the lab's."""
        check(flags, context=context, pool=pool)
        python, served, variables = _prepare(version, model, fork, env)
        front, metrics, port = free_ports(3)
        node = [*_node(python, served, fork, port, context, pool, cache_report), *flags]
        router = [*_router(python, front, metrics), "--worker-urls", url(port)]
        yield from _run(
            {"engine": (port, node)},
            (front, router) if behind_router else None,
            served,
            variables,
            log_folder(logs),
            timeout,
        )

    layout.__name__ = name
    return contextmanager(layout)


single = _one_node("single", behind_router=False)
routed = _one_node("routed", behind_router=True)


@contextmanager
def pair(
    version: str,
    *,
    model: str | None = None,
    fork: bool = False,
    context: int = 2048,
    prefill_pool: int = 512,
    decode_pool: int = 2048,
    second_prefill: bool = False,
    flags: Sequence[str] = (),
    prefill_flags: Sequence[str] = (),
    decode_flags: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    cache_report: bool = True,
    logs: Path | str | None = None,
    timeout: float = START_SECONDS,
) -> Iterator[Cluster]:
    """Run a pair, with `flags` on every node. By default the prefill pool is below the context."""
    check(flags, context=context, prefill_pool=prefill_pool, decode_pool=decode_pool)
    check(prefill_flags)
    check(decode_flags)
    python, served, variables = _prepare(version, model, fork, env)
    front, metrics, *ports = free_ports(8)
    router = [*_router(python, front, metrics), "--pd-disaggregation"]
    nodes: dict[str, Server] = {}
    for name in ("prefill", *(["prefill2"] if second_prefill else []), "decode"):
        port, bootstrap = ports.pop(), ports.pop()
        if name == "decode":
            pool, own = decode_pool, [*DECODE, *flags, *decode_flags]
            router += ["--decode", url(port)]
        else:
            pool, own = prefill_pool, [*PREFILL, *flags, *prefill_flags]
            router += ["--prefill", url(port), str(bootstrap)]
        argv = _node(python, served, fork, port, context, pool, cache_report)
        nodes[name] = port, [*argv, f"--disaggregation-bootstrap-port={bootstrap}", *own]
    yield from _run(nodes, (front, router), served, variables, log_folder(logs), timeout)


def _run(
    nodes: Mapping[str, Server],
    router: Server | None,
    model: models.Model,
    variables: Mapping[str, str],
    logs: Path,
    timeout: float,
) -> Iterator[Cluster]:
    urls = {name: url(port) for name, (port, _) in nodes.items()}
    with Supervisor(logs, variables) as supervisor:
        started = {name: supervisor.start(name, argv) for name, (_, argv) in nodes.items()}
        for node in started.values():
            supervisor.wait(node, partial(node.has_logged, WARMED_UP), timeout)
        if router:
            front, argv = router
            started["router"] = supervisor.start("router", argv)
            wait_http(supervisor, started["router"], front, "/readiness", timeout)
        yield Cluster(url(front) if router else urls["engine"], urls, logs, model.name, started)


def _prepare(
    version: str, model: str | None, fork: bool, extra: Mapping[str, str] | None
) -> tuple[str, models.Model, dict[str, str]]:
    namespace.require_isolation()
    served = models.fetch(model)
    venv, variables = Venv(install(version)), dict(VARIABLES)
    if fork and (family := tiny.FAMILIES.get(served.name)):
        # Otherwise SGLang imports each of its two hundred models, to learn their names.
        modules = {path.stem for path in venv.site.glob("sglang/srt/models/*.py")}
        variables["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(modules - {*family.sglang_modules})
    return str(venv.python), served, torch_environment(variables, extra)


def _router(python: str, port: int, metrics: int) -> list[str]:
    return [
        *(python, "-c", ROUTER, "--host", HOST, "--port", str(port)),
        *("--prometheus-host", HOST, "--prometheus-port", str(metrics)),
    ]


def _node(
    python: str,
    model: models.Model,
    fork: bool,
    port: int,
    context: int,
    pool: int,
    cache_report: bool,
) -> list[str]:
    return [
        *(python, *(FORKING_LAUNCHER if fork else LAUNCHER), *ON_A_CPU),
        *("--model-path", str(model.folder), "--served-model-name", model.name),
        *("--host", HOST, "--port", str(port)),
        *("--context-length", str(context), "--max-total-tokens", str(pool)),
        "--enable-metrics",
        *(["--enable-cache-report"] if cache_report else []),
    ]
