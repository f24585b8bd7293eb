"""Starts SGLang as one node, or as a node or a prefill/decode pair behind its router."""

import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

from lab import models, namespace
from lab.deployment import Deployment, log_folder
from lab.launch import START_SECONDS, check, torch_environment, wait_http
from lab.loopback import HOST, free_ports, url
from lab.sglang.installer import install
from lab.sglang.modes import select
from lab.sglang.nodes import Launcher
from lab.supervisor import Node, Supervisor
from lab.venv import Venv

# Logged after the warm-up request. Polling /health instead would put requests through the pool.
WARMED_UP = "fired up"

# `-m sglang_router.launch_router`, without the seconds that it spends importing SGLang in search
# of a tracing module which none of these releases has.
ROUTER = (
    "import runpy, sys; sys.modules['sglang'] = None; "
    "runpy.run_module('sglang_router.launch_router', run_name='__main__')"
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
        modes: Sequence[str] = (),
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
        launcher = _prepare(version, model, fork, context, cache_report, env)
        front, metrics, port = free_ports(3)
        node = [*launcher.command(port, pool, (), select(version, launcher.model, modes)), *flags]
        router = [*_router(launcher, front, metrics), "--worker-urls", url(port)]
        nodes = {"engine": (port, node)}
        yield from _run(nodes, (front, router) if behind_router else None, launcher, logs, timeout)

    layout.__name__ = name
    return contextmanager(layout)


single = _one_node("single", behind_router=False)
routed = _one_node("routed", behind_router=True)


@contextmanager
def pair(
    version: str,
    *,
    model: str | None = None,
    modes: Sequence[str] = (),
    prefill_modes: Sequence[str] = (),
    decode_modes: Sequence[str] = (),
    fork: bool = False,
    context: int = 2048,
    prefill_pool: int = 512,
    decode_pool: int = 2048,
    second_prefill: bool = False,
    with_router: bool = True,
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
    launcher = _prepare(version, model, fork, context, cache_report, env)
    both = select(version, launcher.model, modes)
    on_prefill = [*both, *select(version, launcher.model, prefill_modes)]
    on_decode = [mode for mode in both if not mode.prefill_only]
    on_decode += select(version, launcher.model, decode_modes)
    front, metrics, *ports = free_ports(8)
    router = [*_router(launcher, front, metrics), "--pd-disaggregation"]
    nodes: dict[str, Server] = {}
    for name in ("prefill", *(["prefill2"] if second_prefill else []), "decode"):
        port, bootstrap = ports.pop(), ports.pop()
        if name == "decode":
            argv = [*launcher.command(port, decode_pool, DECODE, on_decode), *flags, *decode_flags]
            router += ["--decode", url(port)]
        else:
            argv = launcher.command(port, prefill_pool, PREFILL, on_prefill)
            argv += [*flags, *prefill_flags]
            router += ["--prefill", url(port), str(bootstrap)]
        nodes[name] = port, [*argv, f"--disaggregation-bootstrap-port={bootstrap}"]
    yield from _run(nodes, (front, router) if with_router else None, launcher, logs, timeout)


def _run(
    nodes: Mapping[str, Server],
    router: Server | None,
    launcher: Launcher,
    wanted_logs: Path | str | None,
    timeout: float,
) -> Iterator[Cluster]:
    urls = {name: url(port) for name, (port, _) in nodes.items()}
    logs, model = log_folder(wanted_logs), launcher.model
    with Supervisor(logs, launcher.env) as supervisor:
        started = {name: supervisor.start(name, argv) for name, (_, argv) in nodes.items()}
        for node in started.values():
            supervisor.wait(node, partial(node.has_logged, WARMED_UP), timeout)
        if router:
            front, argv = router
            started["router"] = supervisor.start("router", argv)
            wait_http(supervisor, started["router"], front, "/readiness", timeout)
        yield Cluster(
            url(front) if router else [*urls.values()][-1], urls, logs, model.name, started
        )


def _prepare(
    version: str,
    model: str | None,
    fork: bool,
    context: int,
    cache_report: bool,
    env: Mapping[str, str] | None,
) -> Launcher:
    namespace.require_isolation()
    served, variables = models.fetch(model), torch_environment(VARIABLES, env)
    return Launcher(version, Venv(install(version)), served, fork, context, cache_report, variables)


def _router(launcher: Launcher, port: int, metrics: int) -> list[str]:
    return [
        *(str(launcher.venv.python), "-c", ROUTER, "--host", HOST, "--port", str(port)),
        *("--prometheus-host", HOST, "--prometheus-port", str(metrics)),
    ]
