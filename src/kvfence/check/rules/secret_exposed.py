"""A key that anyone who can read the input now has."""

import re
from collections.abc import Iterator
from typing import TypedDict

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Node, Origin, Position, Program
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.litellm import keys_subject, subject
from kvfence.check.rules.helpers.settings import as_typed, has, setting
from kvfence.check.rules.rule import Fail, Pass, Result, Rule
from kvfence.check.topology.grouping import grouped
from kvfence.findings import Severity

_FLAGS = ("api_key", "admin_api_key", "tenant_api_key", "hf_token", "ssl_keyfile_password")
_VARIABLES = (
    "VLLM_API_KEY",
    "SGLANG_ADMIN_API_KEY",
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "KVFENCE_SECRET",
    "KVFENCE_GUARD_KEY",
)
_FROM_SECRET = "Rotate it, and take it from a Secret or a variable that the file only names."
_FROM_ENVIRONMENT = "Rotate it, and write os.environ/NAME, or keep the configuration in a Secret."
# With the same remedy, it would join an engine's finding, whose waiver would then lapse.
_FROM_OUTSIDE = "Rotate it, and set the variable from a Secret or from a .env file."
# A mask, a placeholder, or a reference that something else fills in.
_NOT_A_KEY = re.compile(r"\*+|<[^<>]*>|\$\w+|\$\{[^{}]*\}|\$\([^()]*\)|\{\{.*\}\}|")


class SecretEvidence(TypedDict):
    settings: list[str]


def check(inventory: Inventory) -> Iterator[Result]:
    reported: set[tuple[str, str, int]] = set()
    for node in inventory.nodes:
        found = [pair for run in node.runs for pair in _literals(run)]
        reported.update((name, at.file, at.line) for name, at in found)
        if found:
            yield _failure(node, found, _FROM_SECRET)
        elif node.flags or node.env or node.all_flags:
            untested: tuple[str, ...] = ()
            key = setting(node, "api_key")
            if _prints_keys(node) and key.at and key.unknown:
                untested = ("its log and /server_info, where SGLang before 1.0.1 prints the key",)
            yield Pass(node, "No key is written out in the input.", untested=untested)
    for config in inventory.litellm:
        if written := [(key.value, key.at) for key in config.written_keys]:
            yield _failure(subject(config), written, _FROM_ENVIRONMENT)
        elif not config.doubt:
            yield Pass(subject(config), "No key is written out in the input.")
    rest = (k for k in inventory.written_keys if (k.value, k.at.file, k.at.line) not in reported)
    for keys in grouped(rest, lambda key: key.at.file).values():
        found = [(key.value, key.at) for key in keys]
        yield _failure(keys_subject(keys[0].at), found, _FROM_OUTSIDE)


def _literals(node: Node) -> Iterator[tuple[str, Position]]:
    for name in (*_FLAGS, *_VARIABLES):
        fact = node.env.get(name) or node.flags.get(name)
        if fact is None:
            continue
        # A running process has to hold its key, so the output of `env` is no exposure.
        if Origin.ENVIRONMENT in node.origins and fact.at.text.strip() == f"{name}={fact.value}":
            continue
        values = fact.value if isinstance(fact.value, list | tuple) else [fact.value]
        if any(type(v) in (str, int) and not _NOT_A_KEY.fullmatch(str(v)) for v in values):
            yield as_typed(name), Position(fact.at.file, fact.at.line)  # without the line's text


def _prints_keys(node: Node) -> bool:
    return node.program is Program.SGLANG and not has(node, "redacted-keys")


def _failure(node: Node, found: list[tuple[str, Position]], remedy: str) -> Result:
    names = list(dict.fromkeys(name for name, _ in found))
    if _prints_keys(node) and any(name.startswith("--") for name in names):
        remedy += (
            " Before 1.0.1 SGLang prints its keys in its log and in /server_info: upgrade, or "
            "check keys at a gateway instead."
        )
    summary = f"The value of {' and '.join(names)} is in plain text. Whoever can read this has it."
    places = list(dict.fromkeys(at for _, at in found))[:3]
    return Fail(node, summary, remedy, places, evidence=SecretEvidence(settings=names))


RULE = Rule(
    "secret-exposed",
    Severity.HIGH,
    check,
    Explanation(
        title="A key is printed in a log or reply, or written in a manifest or script",
        text="""
        The rule fails on a key that is written out in any input. Before 1.0.1, SGLang prints its
        keys in the `server_args` log line and returns them from `/server_info`. A reference to a
        Secret or a variable passes. The finding never shows the key.

        In LiteLLM's configuration it reads `master_key`, each `api_key`, other keys, tokens and
        passwords, `Authorization` headers and a URL's password. `os.environ/NAME`, a placeholder
        such as `none`, and a configuration inside a Secret pass. It reads the same from LiteLLM's
        variables, such as `LITELLM_MASTER_KEY`, in a manifest, a ConfigMap or a script.
        """,
        remedy="Rotate the key, take it from a secret store, and restrict the logs that hold the "
        "old one.",
        controls=("DSP-17",),
        threats=("key-bypass",),
        order=190,
    ),
    skipped="The inputs hold no node's flags or environment.",
)
