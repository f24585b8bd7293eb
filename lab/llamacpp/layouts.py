"""Starts llama.cpp's server."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lab import models, namespace
from lab.deployment import Deployment, log_folder
from lab.launch import START_SECONDS, check, inherited, wait_http
from lab.llamacpp.installer import install, to_gguf
from lab.loopback import HOST, free_ports, url
from lab.supervisor import Supervisor


@contextmanager
def single(
    *,
    model: str | None = None,
    context: int = 2048,
    keys: Sequence[str] = (),
    flags: Sequence[str] = (),
    logs: Path | str | None = None,
    timeout: float = START_SECONDS,
) -> Iterator[Deployment]:
    """Run one server that accepts any of `keys`. `flags` come last, so they override the lab's."""
    check(flags, keys, context=context)
    namespace.require_isolation()
    served = models.fetch(model)
    prefix, weights = install(), to_gguf(served.folder)
    folder = log_folder(logs)
    (port,) = free_ports(1)
    argv = [
        *(str(prefix / "bin/llama-server"), "--model", str(weights), "--alias", served.name),
        *("--host", HOST, "--port", str(port), "--ctx-size", str(context)),
        # Its threads spin, so a second one crawls whenever a client needs that core.
        *("--threads", "1"),
        *(["--api-key", ",".join(keys)] if keys else []),
    ]
    with Supervisor(folder, {"OMP_NUM_THREADS": "1", **inherited()}) as supervisor:
        wait_http(supervisor, supervisor.start("engine", [*argv, *flags]), port, "/health", timeout)
        yield Deployment(url(port), {"engine": url(port)}, folder, served.name)
