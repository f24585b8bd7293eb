"""LiteLLM lets a request's body overwrite the headers that it forwards."""

from collections.abc import Iterator

from kvfence.catalog.explanations import Explanation
from kvfence.check.inventory import Inventory
from kvfence.check.rules.rule import Fail, Result, Rule
from kvfence.findings import Severity

_SUMMARY = (
    "The gateway takes a caller's identity from a header that LiteLLM forwards. A caller can set "
    "that header in a request's body, and take another tenant's salt."
)
_FIX = (
    "Add kvfence.litellm.before_gateway to LiteLLM's callbacks, set tenant_header to x-tenant-id, "
    "and read no x-litellm- header."
)


def check(inventory: Inventory) -> Iterator[Result]:
    for node in inventory.nodes:
        if header := node.flags.get("litellm_header"):
            yield Fail(node, _SUMMARY, _FIX, [header.at])


RULE = Rule(
    "litellm-header",
    Severity.HIGH,
    check,
    Explanation(
        title="The gateway trusts a header that LiteLLM's callers can set",
        text="""
        `extra_headers` in a request's body overwrites the headers that LiteLLM forwards. The rule
        fails a gateway whose `[trusted_proxy]` names a header that starts with `x-litellm-`. It
        reads the gateway's settings, not LiteLLM's, so it never reports a pass.
        """,
        remedy="""
        Add `kvfence.litellm.before_gateway` to LiteLLM's `callbacks`, set `tenant_header` to
        `x-tenant-id`, and read no `x-litellm-` header.
        """,
        controls=("AIS-14",),
        threats=("forged-scope",),
        order=165,
    ),
    skipped="",
)
