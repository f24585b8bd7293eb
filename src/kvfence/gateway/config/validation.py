"""A check of a configuration before use: what start-up would refuse, and likely mistakes."""

from collections.abc import Iterator
from pathlib import Path

from kvfence.gateway.config import load
from kvfence.gateway.config.values import naming
from kvfence.gateway.http import HttpPool
from kvfence.gateway.settings import ConfigFile


def validate(path: Path) -> tuple[str, list[str]]:
    """A summary and warnings, or an InputError. No socket is opened."""
    config = load(path)
    settings = config.settings
    for index, upstream in enumerate(settings.upstream):
        with naming(f"{path}: upstream[{index}]"):
            key = config.upstream_keys[str(upstream.name)]
            HttpPool(upstream.url, key=key, ca_file=upstream.ca_file)
            if upstream.tokenizer:
                from kvfence.gateway.admission.local import LocalCounter

                LocalCounter(upstream.tokenizer)
    counts = {
        "upstream": len(settings.upstream),
        "tenant": len(settings.tenant),
        "key": sum(len(tenant.key) for tenant in settings.tenant),
    }
    summary = ", ".join(f"{n:,} {noun}{'s' * (n != 1)}" for noun, n in counts.items())
    return summary, list(_warnings(settings))


def _warnings(settings: ConfigFile) -> Iterator[str]:
    for index, upstream in enumerate(settings.upstream):
        if not upstream.verify_salt:
            yield f"upstream[{index}].verify_salt is off, so a lost salt would go unnoticed"
    served = {model for upstream in settings.upstream for model in upstream.models}
    all_listed = all(upstream.models for upstream in settings.upstream)
    for index, tenant in enumerate(settings.tenant):
        if not (tenant.key or settings.jwt or settings.trusted_proxy):
            yield f"tenant[{index}] has no key, so it cannot call"
        if tenant.models == ():
            yield f"tenant[{index}].models is empty, so it can use none"
        for model in tenant.models or ():
            if all_listed and model not in served and model not in tenant.loras:
                yield f"tenant[{index}].models: no upstream serves {model!r}"
