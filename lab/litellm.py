"""LiteLLM's proxy in front of an endpoint, with or without its cache of replies."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lab import loopback, namespace
from lab.supervisor import Supervisor
from lab.venv import Venv, cached_venv

VERSION = "1.108.22"
MODEL = "model"
_NEEDS = [f"litellm[proxy]=={VERSION}"]
_SETTINGS = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",
}
# LiteLLM's own keys need a database. Its hook for other kinds of key does not.
_AUTH = """\
from litellm.proxy._types import UserAPIKeyAuth

async def check(request, api_key):
    name = f"customer-{%r.index(api_key)}"
    return UserAPIKeyAuth(api_key=api_key, user_id=name, team_id=name)
"""


def install() -> Path:
    def build(venv: Venv) -> None:
        venv.create(["uv"])
        venv.add("install", _NEEDS)

    return cached_venv(f"litellm-{VERSION}", _NEEDS, build, "python -m lab install litellm")


@contextmanager
def proxy(
    upstream: str, model: str, *, keys: Sequence[str], cache: bool, logs: Path
) -> Iterator[str]:
    """Serve `upstream`'s model as `MODEL`, with a user and a team for each key. Yields the URL."""
    program = str(install() / "bin/litellm")
    namespace.require_isolation()
    params = {"model": f"openai/{model}", "api_base": f"{upstream}/v1", "api_key": "none"}
    settings = {
        "model_list": [{"model_name": MODEL, "litellm_params": params}],
        "litellm_settings": {"telemetry": False, "cache": cache, "cache_params": {"type": "local"}},
        "general_settings": {"custom_auth": "lab_keys.check", "master_key": "sk-lab-master"},
    }
    (logs / "lab_keys.py").write_text(_AUTH % list(keys))
    (logs / "litellm.yaml").write_text(json.dumps(settings))
    (port,) = loopback.free_ports(1)
    argv = [program, "--config", str(logs / "litellm.yaml"), "--host", loopback.HOST]
    with Supervisor(logs, {"PATH": os.environ["PATH"], **_SETTINGS}) as supervisor:
        node = supervisor.start("litellm", [*argv, "--port", str(port)])
        supervisor.wait(node, lambda: loopback.answers(port, "/health/liveliness"), 300)
        yield loopback.url(port)
