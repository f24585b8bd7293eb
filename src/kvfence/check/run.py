"""One check, from its inputs to its report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from kvfence.check import waivers
from kvfence.check.baseline import save_baseline
from kvfence.check.catalogue import read_catalogue
from kvfence.check.facts import Fact, Node, Position, Presumed, Program, UnreadInput
from kvfence.check.inputs import read_inputs
from kvfence.check.merge import merge
from kvfence.check.namespace import read_namespaces
from kvfence.check.redact import Redactor
from kvfence.check.rules import RULES, judge
from kvfence.check.rules.capacity_drift import capacity_drift
from kvfence.check.rules.helpers.nodes import PAIR, backend, role
from kvfence.check.rules.helpers.pool import effective_pool
from kvfence.check.summary import describe_deployments, with_deployments
from kvfence.check.views import flag
from kvfence.errors import InputError
from kvfence.files import WriteError
from kvfence.findings import Report, Severity, worst_first

_TIERS = {
    "enable_hierarchical_cache": "host memory",
    "hicache_storage_backend": "storage",
    "enable_lmcache": "LMCache",
    "disaggregation_decode_enable_offload_kvcache": "decode offload",
    "kv_offloading_size": "offload",
}


@dataclass(frozen=True)
class CheckOptions:
    targets: Sequence[str]  # files, folders, URLs, or - for standard input
    engine_versions: Sequence[str] = ()
    salted: bool = False
    key: str | None = None
    timeout: float = 10.0
    waivers: Path | None = None
    baseline: Path | None = None
    save_baseline: Path | None = None
    output: Path | None = None
    fail_on: Severity = Severity.INFO
    advisories: Path | None = None
    namespaces: Sequence[str] = ()
    context: str | None = None  # kubectl's


class UnsavedBaselineError(InputError):
    """A check that ran to its end, and then could not write its baseline."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report


def run_check(options: CheckOptions, status: Callable[[str], object] = str) -> Report:
    """`status` is told of each step, in words that hold nothing of the input."""
    versions = dict(map(_engine_version, options.engine_versions))
    waived = waivers.read_waivers(options.waivers, RULES) if options.waivers else ()
    catalogue = read_catalogue(options.advisories)
    urls = [t for t in options.targets if t.lower().startswith(("http://", "https://"))]
    own = (
        options.waivers,
        options.baseline,
        options.save_baseline,
        options.output,
        options.advisories,
    )
    files = [t for t in options.targets if t not in urls]
    reading, ignored = read_inputs(files, list(filter(None, own)), status)
    if urls:
        from kvfence.check.sources.live import read_urls  # the HTTP client is slow to import

        status("Asking the live nodes")
        reading.absorb(read_urls(urls, options.key, options.timeout))
    if options.namespaces:
        read_namespaces(options.namespaces, options.context, options.timeout, reading, status)
    status("Applying the rules")
    redactor = Redactor([options.key or "", *reading.secrets])
    inventory = merge(reading.nodes, versions, options.salted, reading.others, reading.litellm)
    inventory.unread += reading.unread
    inventory.catalogue = catalogue
    inventory.litellm, inventory.written_keys = reading.litellm, reading.written_keys
    if not (inventory.nodes or inventory.litellm or inventory.written_keys):
        why = " ".join(map(_told, inventory.unread[:3]))
        raise InputError(redactor.text(f"found no SGLang or vLLM node. {why}".strip()))
    findings = [*judge(inventory), *capacity_drift(inventory, options.baseline)]
    target = {
        "command": "check",
        "nodes": [_describe(node) for node in inventory.nodes],
        "ignored": ignored,
        "advisories": {"date": catalogue.date.isoformat(), "changed": list(catalogue.changed)},
    }
    findings = waivers.apply(findings, waived, date.today())
    findings = with_deployments(inventory, findings)
    target["deployments"] = describe_deployments(inventory, findings)
    report = redactor.report(Report(worst_first(findings), target=target, fail_on=options.fail_on))
    if options.save_baseline:
        try:
            save_baseline(inventory, options.save_baseline)
        except WriteError as error:
            raise UnsavedBaselineError(str(error), report) from None
    return report


def _told(item: UnreadInput) -> str:
    place = "" if item.at.file in item.problem else f"{item.at.file}:{item.at.line}: "
    return f"{place}{item.problem.rstrip('.')}. {item.remedy}"


def _engine_version(text: str) -> tuple[Program | None, Fact[str]]:
    name, _, number = text.strip().lower().replace("==", "=").rpartition("=")
    try:
        version = Fact(str(Version(number)), Position("--engine-version"))
        return Program(name) if name else None, version
    except (InvalidVersion, ValueError):
        raise InputError(
            "--engine-version takes a release such as 0.5.23, or sglang=0.5.23 for one program"
        ) from None


def _describe(node: Node) -> dict[str, Any]:
    facts = ("version", "model", "context_length")
    return {
        "name": node.name,
        # Saved reports know Dynamo's front end as a router, and `diff` matches nodes by this.
        "program": Program.OTHER_ROUTER if node.program is Program.DYNAMO else node.program,
        "role": role(node),
        **{name: fact.value if (fact := getattr(node, name)) else None for name in facts},
        "version_presumed": isinstance(node.version, Presumed),
        "pool_tokens": node.pool_tokens.value if node.pool_tokens else effective_pool(node).tokens,
        "replicas": node.replicas,
        "backend": _backend(node),
        "cache_tiers": [t for name, t in _TIERS.items() if flag(node, name) not in (None, "False")],
        "sources": sorted(node.origins),
    }


def _backend(node: Node) -> str | None:
    transfer = node.flags.get("kv_transfer_config")
    if transfer and isinstance(transfer.value, dict):
        return str(transfer.value.get("kv_connector"))
    found = backend(node)
    return str(found.value) if role(node) in PAIR and not found.unknown else None
