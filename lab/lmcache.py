"""LMCache's server, for vLLM's `LMCacheMPConnector`. It runs on the packages of the lab's vLLM."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lab import loopback, namespace, vllm
from lab.cache import cached
from lab.launch import torch_environment
from lab.supervisor import Supervisor, run_step

VERSION = "0.5.7.post1"
VLLM = "0.33.0"
CHUNK = 128  # tokens, as in a block of vLLM's on a CPU
# Its declared dependencies bring CUDA's. Beyond vLLM's own, its CPU path imports only these.
_NEEDS = (
    f"lmcache=={VERSION}",
    "aiofile==3.14.0",
    "aiofiles==25.1.0",
    "caio==1.0.1",
    "nvtx==0.2.17",
    "opentelemetry-exporter-prometheus==0.67b1",
    "redis==8.2.1",
    "sortedcontainers==2.4.0",
)


def install() -> Path:
    """Return a folder for PYTHONPATH that holds LMCache."""

    def build(folder: Path) -> None:
        namespace.require_network("python -m lab install lmcache")
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
        run_step("pip", [*pip, f"--target={folder}", *_NEEDS], folder)

    recipe = [_NEEDS, sysconfig.get_python_version(), sysconfig.get_platform()]
    return cached("lmcache", recipe, build)


def environment(env: dict[str, str]) -> dict[str, str]:
    """A node's variables, with LMCache on its path."""
    path = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(install())]))
    return {**env, "PYTHONPATH": path, "LMCACHE_TRACK_USAGE": "false"}


@contextmanager
def server(logs: Path) -> Iterator[dict[str, object]]:
    """Yields the `--kv-transfer-config` of a node that uses it. Its store is in its memory."""
    namespace.require_isolation()
    (port,) = loopback.free_ports(1)
    argv = [
        *(str(vllm.install(VLLM) / "bin/python"), "-m", "lmcache.v1.multiprocess.server"),
        *("--host", loopback.HOST, "--port", str(port), "--chunk-size", str(CHUNK)),
        *("--l1-size-gb=0.1", "--no-l1-use-lazy", "--eviction-policy=LRU"),
        *("--supported-transfer-mode=engine_driven", "--disable-observability"),
    ]
    logs.mkdir(parents=True, exist_ok=True)
    with Supervisor(logs, torch_environment(environment({}), None)) as supervisor:
        node = supervisor.start("lmcache", argv)
        supervisor.wait(node, lambda: node.has_logged("cache server is running"), 300)
        yield {
            "kv_connector": "LMCacheMPConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {
                "lmcache.mp.host": f"tcp://{loopback.HOST}",
                "lmcache.mp.port": port,
            },
        }
