"""Dynamo's front end and its vLLM workers. They run on the packages of the lab's vLLM."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from lab import forking, models, namespace, vllm
from lab.deployment import Deployment, log_folder
from lab.launch import START_SECONDS, check, torch_environment, wait_http
from lab.loopback import HOST, free_ports, url
from lab.supervisor import Supervisor
from lab.venv import Venv, add_on
from lab.vllm.layouts import NIXL_OVER_TCP, VARIABLES, transfer
from lab.vllm.nodes import ON_A_CPU, PRELOADED

VERSION = "1.6.1"
VLLM = "0.31.0"  # the release that it pins
# Its extra for vLLM brings CUDA's packages. Beyond vLLM's own, it imports only these.
_NEEDS = (
    f"ai-dynamo=={VERSION}",
    f"ai-dynamo-runtime=={VERSION}",
    "redis==8.2.1",
    "torchvision==0.28.0",
)
# With discovery through a folder, and TCP and ZeroMQ for the rest, it needs no etcd and no NATS.
_ON_ONE_MACHINE = {
    "DYN_DISCOVERY_BACKEND": "file",
    "DYN_REQUEST_PLANE": "tcp",
    "DYN_EVENT_PLANE": "zmq",
    "DYN_EVENT_PLANE_HOST": HOST,
    "DYN_SYSTEM_HOST": HOST,
    "DYN_TCP_RPC_HOST": HOST,
    "DYN_TCP_RESPONSE_STREAM_HOST": HOST,
}


class Worker(NamedTuple):
    """What sets one worker apart from the others."""

    env: Mapping[str, str]
    flags: Sequence[str]


def install() -> Path:
    """Install the vLLM that Dynamo pins, and return a folder for PYTHONPATH that holds Dynamo."""
    vllm.install(VLLM)
    folder = add_on("dynamo", _NEEDS, "python -m lab install dynamo")
    # torchvision's compiled operators do not load beside CPU torch, so do not register them.
    registrations = folder / "torchvision/_meta_registrations.py"
    if registrations.stat().st_size:
        registrations.write_bytes(b"")
    return folder


def single(
    *,
    model: str | None = None,
    fork: bool = False,
    context: int = 2048,
    flags: Sequence[str] = (),
    frontend_flags: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    logs: Path | str | None = None,
    timeout: float = START_SECONDS,
) -> AbstractContextManager[Deployment]:
    """Run one worker with `flags`, behind the front end. A worker serves no API of its own."""
    workers = {"engine": Worker({}, [])}
    return _serve(workers, model, fork, context, flags, frontend_flags, env, logs, timeout)


def pair(
    *,
    model: str | None = None,
    fork: bool = False,
    context: int = 2048,
    flags: Sequence[str] = (),
    frontend_flags: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    prefill_env: Mapping[str, str] | None = None,
    decode_env: Mapping[str, str] | None = None,
    logs: Path | str | None = None,
    timeout: float = START_SECONDS,
) -> AbstractContextManager[Deployment]:
    """Run a prefill and a decode worker, with `flags` on both, that move pages with NIXL."""
    workers = {
        name: Worker(
            {**NIXL_OVER_TCP, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(channel), **(own or {})},
            [f"--disaggregation-mode={name}", transfer("kv_both")],
        )
        for name, channel, own in zip(
            ("prefill", "decode"), free_ports(2), (prefill_env, decode_env), strict=True
        )
    }
    return _serve(workers, model, fork, context, flags, frontend_flags, env, logs, timeout)


@contextmanager
def _serve(
    workers: Mapping[str, Worker],
    model: str | None,
    fork: bool,
    context: int,
    flags: Sequence[str],
    frontend_flags: Sequence[str],
    env: Mapping[str, str] | None,
    logs: Path | str | None,
    timeout: float,
) -> Iterator[Deployment]:
    check(flags, context=context)
    check(frontend_flags)
    namespace.require_isolation()
    served, venv, folder = models.fetch(model), Venv(vllm.install(VLLM)), log_folder(logs)
    own = {"VLLM_CACHE_ROOT": str(venv.folder / "cache"), **VARIABLES, **_ON_ONE_MACHINE}
    variables, dynamo = torch_environment(own, env), str(install())
    path = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), dynamo]))
    program = ["-m"]
    if fork:  # plugins join the path after the fork
        program = forking.launcher(venv.python, {**variables, "PYTHONPATH": dynamo}, PRELOADED)
    (port,) = free_ports(1)
    frontend = [
        *(str(venv.python), "-m", "dynamo.frontend", *frontend_flags),
        *("--http-host", HOST, "--http-port", str(port)),
    ]
    common = [
        *(str(venv.python), *program, "dynamo.vllm"),
        *("--model", str(served.folder), "--served-model-name", served.name),
        *("--max-model-len", str(context), *ON_A_CPU),
    ]
    with (
        tempfile.TemporaryDirectory(prefix="kvfence-dynamo-") as store,
        Supervisor(folder, {**variables, "PYTHONPATH": path, "DYN_FILE_KV": store}) as supervisor,
    ):
        supervisor.start("router", frontend)
        for name, worker in workers.items():
            settings = (f"{variable}={value}" for variable, value in worker.env.items())
            node = supervisor.start(name, ["env", *settings, *common, *worker.flags, *flags])
        # The front end lists a model once it has a worker of each role.
        wait_http(supervisor, node, port, f"/v1/models/{served.name}", timeout)
        yield Deployment(url(port), {}, folder, served.name)
