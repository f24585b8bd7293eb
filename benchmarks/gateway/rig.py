"""Starts the mock and the proxies on loopback, and reads what their processes use."""

import contextlib
import hashlib
import json
import os
import secrets
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.gateway import client, mock, peers
from lab.loopback import HOST, answers, free_ports, url
from lab.supervisor import Argv, Node, Supervisor

START_SECONDS = 180

_SETTINGS = {
    "PYTHONPATH": os.pathsep.join(str(Path(__file__).parents[2] / part) for part in ("", "src")),
    "TOKIO_WORKER_THREADS": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOG": "ERROR",
    "LITELLM_MODE": "PRODUCTION",
}


@dataclass(frozen=True)
class Proxy:
    name: str
    port: int
    members: list[int]  # its processes, once it was ready
    salted: bool

    def cpu_seconds(self) -> float:
        # Each process's own CPU clock, as clock_getcpuclockid(3) names it: all threads, user and
        # system. /proc has the same sum, but in steps of 10 ms.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.members)

    def megabytes(self, field: str = "VmRSS") -> float:
        lines = (
            line
            for pid in self.members
            for line in Path(f"/proc/{pid}/status").read_text().splitlines()
        )
        return sum(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6

    def session_megabytes(self) -> float:
        """With any process that it has started since it was ready."""
        total = 0.0
        for pid in _session(os.getsid(self.members[0])):
            with contextlib.suppress(OSError):
                total += replace(self, members=[pid]).megabytes()
        return total

    def open_files(self) -> int:
        return sum(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in self.members)

    def is_whole(self) -> bool:
        """Whether no process has come or gone, whose use would have been missed."""
        return _session(os.getsid(self.members[0])) == self.members


def _session(leader: int) -> list[int]:
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(entry.name)) == leader:
                found.append(int(entry.name))
    return sorted(found)


class Rig:
    def __init__(self, supervisor: Supervisor, folder: Path) -> None:
        self._supervisor = supervisor
        self._folder = folder
        self.mock_port, self.ack_port = free_ports(2)
        self._upstream = url(self.mock_port)
        self.start_mock()

    def _start(self, name: str, argv: Argv, port: int, ready: str) -> Node:
        node = self._supervisor.start(name.replace("/", ""), argv)
        self._supervisor.wait(node, lambda: answers(port, ready), START_SECONDS)
        return node

    def _proxy(self, name: str, argv: Argv, port: int, ready: str, salted: bool = False) -> Proxy:
        return Proxy(name, port, _session(self._start(name, argv, port, ready).process.pid), salted)

    def start_mock(self) -> None:
        # Under a supervisor of its own, so that stopping it is not taken for a crash.
        self._mock = Supervisor(self._folder)
        argv = [sys.executable, "-m", mock.__name__, str(self.mock_port), str(self.ack_port)]
        node = self._mock.start("mock", argv)
        self._mock.wait(node, lambda: answers(self.mock_port, "/health"), START_SECONDS)

    def stop_mock(self) -> None:
        self._mock.__exit__()

    def mock_count(self, what: str) -> int:
        """`streams` that are open now, or calls to `tokenize` so far."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self._upstream}/health", timeout=30) as reply:
            return int(json.load(reply)[what])

    def kvfence(
        self,
        name: str = "kvfence",
        files: int | None = None,
        scope: str = "tenant",
        **upstream: object,
    ) -> Proxy:
        """`upstream` adds to the settings of its one upstream. `files` caps its open files."""
        (port,) = free_ports(1)
        upstream = {
            "url": self._upstream,
            "models": [mock.MODEL],
            "verify_salt": False,
            "max_input_tokens": mock.LIMIT,
            **upstream,
        }
        lines = [f'listen = "{HOST}:{port}"', 'secret_env = "KVFENCE_SECRET"']
        lines += [f'scope = "{scope}"']
        lines += ["[limits]", "aborts_per_minute = 1000000", "[[upstream]]"]
        lines += [f"{setting} = {json.dumps(value)}" for setting, value in upstream.items()]
        for tenant in range(client.TENANTS):
            digest = hashlib.sha256(client.key(tenant).encode()).hexdigest()
            lines += ["[[tenant]]", f'id = "tenant-{tenant}"', f'key_sha256 = ["{digest}"]']
        config = self._folder / f"{port}.toml"
        config.write_text("\n".join(lines))
        argv: Argv = [sys.executable, "-m", "kvfence", "gateway", "--config", config]
        if files:
            argv = ["prlimit", f"--nofile={files}", *argv]
        return self._proxy(name, argv, port, "/readyz", salted=True)

    def router(self) -> Proxy:
        port, metrics = free_ports(2)
        argv = [str(peers.proxies() / "vllm-router"), "--host", HOST, "--port", str(port)]
        argv += ["--prometheus-host", HOST, "--prometheus-port", str(metrics)]
        # Its cheapest policy: the default one also keeps a tree of prompts.
        argv += ["--worker-urls", self._upstream, "--policy", "round_robin", "--log-level", "error"]
        return self._proxy("vllm-router", argv, port, "/health")

    def litellm(self) -> Proxy:
        (port,) = free_ports(1)
        upstream = {"model": "openai/m", "api_base": f"{self._upstream}/v1", "api_key": "none"}
        settings = {
            "model_list": [{"model_name": mock.MODEL, "litellm_params": upstream}],
            "litellm_settings": {"telemetry": False},
            "general_settings": {"master_key": client.key(0), "disable_spend_logs": True},
        }
        config = self._folder / "litellm.yaml"
        config.write_text(json.dumps(settings))
        argv = [str(peers.proxies() / "litellm"), "--config", str(config), "--num_workers", "1"]
        # When it is busy, the default of 5 s closes connections that hold an unread request.
        argv += ["--host", HOST, "--port", str(port), "--keepalive_timeout", "600"]
        return self._proxy("LiteLLM", argv, port, "/health/liveliness")

    def stack(self, name: str, module: str, python: Path | None = None) -> Proxy:
        (port,) = free_ports(1)
        argv = [str(python or sys.executable), "-m", f"benchmarks.gateway.stacks.{module}"]
        return self._proxy(name, [*argv, str(port), self._upstream], port, "/health")


@contextlib.contextmanager
def started() -> Iterator[Rig]:
    # Nothing else is inherited: a proxy setting or a provider's key would change what peers do.
    inherited = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    env = {**inherited, **_SETTINGS, "KVFENCE_SECRET": secrets.token_hex(32)}
    with tempfile.TemporaryDirectory() as folder, Supervisor(Path(folder), env) as supervisor:
        rig = Rig(supervisor, Path(folder))
        try:
            yield rig
        finally:
            rig.stop_mock()
