"""Whether a launch command opens a port beyond loopback."""

from kvfence.check.facts import Fact, Node, Position, Program
from kvfence.check.sources.shell.docker import is_loopback

_WORKERS = ("dynamo.vllm", "dynamo.sglang")  # only Dynamo's front end serves HTTP
_SMG = ("smg", "amg")


def open_port(node: Node, command: list[str]) -> Position | None:
    """Where it is told, or left, to take callers with no key on more than loopback.

    `command` is the words that name the program.
    """
    if node.program is Program.GATEWAY or command[-1] in _WORKERS or _asks_for_key(node, command):
        return None
    if node.program is Program.VLLM and node.all_flags and {"uds", "headless"} & node.flags.keys():
        return None
    host: Fact[object] | None = node.flags.get("host")
    if command[-1] == "dynamo.frontend":
        host = node.flags.get("http_host") or node.env.get("DYN_HTTP_HOST")
    if host:
        return None if isinstance(host.value, str) and is_loopback(host.value) else host.at
    return None if node.all_flags and _defaults_to_loopback(node, command) else node.at


def _defaults_to_loopback(node: Node, command: list[str]) -> bool:
    """As in sglang-router 0.3.2, smg 1.13.0, vllm-router 0.1.17 and Dynamo 1.6.1."""
    smg_serve = not node.is_engine and command[-1] == "serve"
    return smg_serve or node.program in (Program.SGLANG, Program.VLLM_ROUTER)


def _asks_for_key(node: Node, command: list[str]) -> bool:
    """vLLM runs the model on routes that its key misses, and vllm-router only presents its own."""
    asks = node.program in (Program.SGLANG, Program.SGLANG_ROUTER, Program.SMG)
    key = node.flags.get("api_key")
    return bool(key and key.value) and (asks or any(word in _SMG for word in command))
