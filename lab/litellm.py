"""LiteLLM's proxy in front of an endpoint, with or without its cache of replies."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lab import loopback, namespace
from lab.supervisor import Supervisor
from lab.venv import Venv, add_on, cached_venv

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
    return UserAPIKeyAuth(api_key=api_key, **%r[api_key])
"""
_SOURCE = Path(__file__).parents[1] / "src"


def install() -> Path:
    def build(venv: Venv) -> None:
        venv.create(["uv"])
        venv.add("install", _NEEDS)

    _callback_needs()
    return cached_venv(f"litellm-{VERSION}", _NEEDS, build, "python -m lab install litellm")


def _callback_needs() -> Path:
    return add_on("litellm-msgspec", ["msgspec==0.23.0"], "python -m lab install litellm")


def environment() -> dict[str, str]:
    """The variables with which LiteLLM downloads nothing, and finds this checkout's kvfence."""
    return {"PYTHONPATH": f"{_SOURCE}:{_callback_needs()}", **_SETTINGS}


@contextmanager
def proxy(
    upstream: str, model: str, *, keys: Sequence[str], cache: bool, logs: Path
) -> Iterator[str]:
    """Serve `upstream`'s model as `MODEL`, with a user and a team for each key. Yields the URL."""
    params = {"model": f"openai/{model}", "api_base": f"{upstream}/v1", "api_key": "none"}
    settings = {
        "model_list": [{"model_name": MODEL, "litellm_params": params}],
        "litellm_settings": {"telemetry": False, "cache": cache, "cache_params": {"type": "local"}},
    }
    names = {key: f"customer-{index}" for index, key in enumerate(keys)}
    owners = {key: {"user_id": name, "team_id": name} for key, name in names.items()}
    with configured(settings, owners, logs) as url:
        yield url


@contextmanager
def configured(
    settings: Mapping[str, Any],
    owners: Mapping[str, Mapping[str, str]],
    logs: Path,
    env: Mapping[str, str] | None = None,
) -> Iterator[str]:
    """Run LiteLLM on `settings`, with this checkout's kvfence. `owners` has each key's ids."""
    program = str(install() / "bin/litellm")
    namespace.require_isolation()
    auth = {"custom_auth": "lab_keys.check", "master_key": "sk-lab-master"}
    settings = {**settings, "general_settings": {**settings.get("general_settings", {}), **auth}}
    (logs / "lab_keys.py").write_text(_AUTH % dict(owners))
    (logs / "litellm.yaml").write_text(json.dumps(settings))
    (port,) = loopback.free_ports(1)
    argv = [program, "--config", str(logs / "litellm.yaml"), "--host", loopback.HOST]
    with Supervisor(
        logs, {"PATH": os.environ["PATH"], **environment(), **(env or {})}
    ) as supervisor:
        node = supervisor.start("litellm", [*argv, "--port", str(port)])
        supervisor.wait(node, lambda: loopback.answers(port, "/health/liveliness"), 300)
        yield loopback.url(port)
