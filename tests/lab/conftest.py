import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import pytest

from lab import llamacpp, namespace, sglang, vllm
from lab.engines import ENGINES

STAND_IN = """
import http.server, os, sys
print(*sys.argv[1:], flush=True)
for name in ("MARK", "TRITON_INTERPRET", "VLLM_NIXL_SIDE_CHANNEL_PORT"):
    print(f"{name}={os.environ.get(name)}", flush=True)
if "--crash" in sys.argv:
    sys.exit("unrecognized arguments")

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

port = int(sys.argv[sys.argv.index("--port") + 1])
server = http.server.HTTPServer(("127.0.0.1", port), Handler)
print("The server is fired up", flush=True)
server.serve_forever()
"""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("KVFENCE_LAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("KVFENCE_LAB_MODEL", raising=False)
    monkeypatch.delenv("KVFENCE_LAB_NO_ISOLATION", raising=False)
    monkeypatch.delenv("KVFENCE_LAB_ENTERED", raising=False)
    # The lab is not installed: child processes import it from the repository's root.
    monkeypatch.chdir(Path(__file__).parents[2])


@pytest.fixture
def wait_gone() -> Callable[[int], None]:
    def wait(pid: int) -> None:
        for _ in range(1200):
            try:
                stat = Path(f"/proc/{pid}/stat").read_text()
            except (FileNotFoundError, ProcessLookupError):
                return
            if stat.rpartition(") ")[2].startswith("Z"):  # a container's init may never reap it
                return
            time.sleep(0.05)
        pytest.fail(f"process {pid} was left running")

    return wait


@pytest.fixture
def stand_in(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Replaces every engine's programs with a server that logs how it was started."""
    (tmp_path / "engine.py").write_text(STAND_IN)
    (tmp_path / "bin").mkdir()
    for name in ("python", "vllm", "vllm-router", "llama-server"):
        program = tmp_path / "bin" / name
        program.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{tmp_path}/engine.py" "$@"\n')
        program.chmod(0o755)
    for engine in (sglang, vllm, llamacpp):
        monkeypatch.setattr(engine.layouts, "install", lambda *_: tmp_path)
    for name, entry in ENGINES.items():
        monkeypatch.setitem(ENGINES, name, replace(entry, install=lambda *_: tmp_path))
    monkeypatch.setattr(llamacpp.layouts, "to_gguf", lambda folder: folder / "model.gguf")
    monkeypatch.setenv("KVFENCE_LAB_MODEL", "tiny-llama")
    monkeypatch.setattr(namespace, "is_isolated", lambda: True)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)
