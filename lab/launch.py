"""What starting any engine takes: checked settings, an environment, and a wait."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lab.errors import LabError
from lab.loopback import answers
from lab.models import Model
from lab.supervisor import Node, Supervisor
from lab.venv import Venv

START_SECONDS = 600.0

PROXIES = {"http_proxy", "https_proxy", "all_proxy"}

# llama.cpp splits a key at commas, and vLLM reads a leading dash as the next option.
KEY = re.compile(r"\w[\w.~+/=-]*", re.ASCII)


@dataclass(frozen=True)
class NodeSettings:
    """What the nodes of one deployment have in common."""

    version: str
    venv: Venv
    model: Model
    fork: bool
    context: int
    cache_report: bool
    env: Mapping[str, str]
    """The variables that every process inherits."""


def check(flags: Sequence[str], keys: Sequence[str] = (), **sizes: int) -> None:
    if isinstance(flags, str):
        raise LabError(f"flags must be a sequence of arguments, such as [{flags!r}]")
    if isinstance(keys, str):
        raise LabError("keys must be a sequence of keys, not one string")
    if not all(map(KEY.fullmatch, keys)):
        raise LabError("a key must be letters, digits and _, with any of .~+/=- after the first")
    for name, tokens in sizes.items():
        if tokens <= 0:
            raise LabError(f"{name} must be a positive number of tokens, not {tokens}")


def inherited() -> dict[str, str]:
    # Nodes call themselves and each other over HTTP, and no proxy can be reached from here.
    return {name: value for name, value in os.environ.items() if name.lower() not in PROXIES}


def torch_environment(engine: Mapping[str, str], extra: Mapping[str, str] | None) -> dict[str, str]:
    """The variables of an engine built on torch. The caller's `extra` overrides all others."""
    for name in extra or {}:
        if not name or "=" in name:
            raise LabError("an environment variable's name cannot be empty or hold `=`")
    return {
        "OMP_NUM_THREADS": "1",
        **inherited(),
        # Without saved bytecode, each of an engine's processes compiles its imports afresh.
        "PYTHONDONTWRITEBYTECODE": "",
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",  # a CUDA build of torch must take the CPU path too
        "GLOO_SOCKET_IFNAME": "lo",
        **engine,
        **(extra or {}),
    }


def wait_http(supervisor: Supervisor, node: Node, port: int, path: str, timeout: float) -> None:
    supervisor.wait(node, lambda: answers(port, path), timeout)
