"""LiteLLM lets a request's body overwrite the headers that it forwards."""

from collections.abc import Iterator

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import LiteLLMConfig, Program
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.litellm import (
    ADD_CALLBACK,
    RUNS_IT,
    direct_address,
    doubted,
    listed,
    subject,
)
from kvfence.check.rules.rule import Fail, Inconclusive, Pass, Result, Rule, Skipped
from kvfence.findings import Severity

_FORGED = "A caller can set that header in a request's body, and take another tenant's salt."
_FIX = (
    "Add kvfence.litellm.before_gateway to LiteLLM's callbacks, set tenant_header to x-tenant-id, "
    "and read no x-litellm- header."
)
_NOT_IN_FORCE = (
    "The configuration names kvfence, but no callback of it is in force. LiteLLM runs one only "
    "under its exact name in litellm_settings.callbacks, and an included file's litellm_settings "
    "replaces the whole section."
)


def check(inventory: Inventory) -> Iterator[Result]:
    gateways = [node for node in inventory.nodes if node.program is Program.GATEWAY]
    for node in gateways:
        if header := node.flags.get("litellm_header"):
            summary = "The gateway takes a caller's identity from a header that LiteLLM forwards."
            yield Fail(node, f"{summary} {_FORGED}", _FIX, [header.at])
    trusted = listed(gateways, "trusted_headers")
    for config in inventory.litellm:
        if doubt := doubted(config):
            yield doubt
        elif config.callbacks:
            yield _bound(config, inventory)
        else:
            yield _unbound(config, trusted, salted=inventory.salted)


def _bound(config: LiteLLMConfig, inventory: Inventory) -> Result:
    node, (name, *others) = subject(config), config.callbacks
    if others:
        summary = "LiteLLM has both of kvfence's callbacks, and each undoes the other's work."
        return Inconclusive(node, summary, "Keep one of them.", list(config.callbacks.values()))
    summary = f"{name} takes each request's tenant from its key."
    if name.endswith("alone"):
        return Pass(node, summary, untested=(RUNS_IT, "that the salt reaches the engine"))
    direct = (direct_address(config, deployment) for deployment in inventory.deployments)
    if at := next(filter(None, direct), None):
        summary = (
            "A model's api_base is a gateway's upstream, so its requests may go round the "
            "gateway. kvfence.litellm.before_gateway adds no salt itself."
        )
        return Inconclusive(node, summary, "Point api_base at the gateway.", [at])
    return Pass(node, summary, untested=(RUNS_IT, "that each api_base is the gateway"))


def _unbound(config: LiteLLMConfig, trusted: set[str], *, salted: bool) -> Result:
    node, identity = subject(config), config.sends_identity
    elsewhere = config.hosted_only and not trusted
    places = [
        at
        for name, at in config.fixed_headers.items()
        if name in trusted or name == "x-tenant-id" or name.startswith("x-litellm-user_api_key")
    ][:1]
    if identity and identity.value:
        places.insert(0, identity.at)
    if config.forwards and (places or not elsewhere):
        places.append(config.forwards.at)
    if config.named:
        return Fail(node, _NOT_IN_FORCE, ADD_CALLBACK, [config.named, *places])
    if places:
        summary = "LiteLLM is set to pass identity on in a header, and has no kvfence callback."
        return Fail(node, f"{summary} {_FORGED}", ADD_CALLBACK, places)
    if elsewhere and not identity:
        return Skipped(node, "LiteLLM's configuration gives no model an address of your own.")
    if salted and not (identity or trusted):
        return Skipped(node, "By your word (--salted), a proxy of yours gives each tenant a salt.")
    summary = (
        "LiteLLM has no kvfence callback, so nothing here keeps its teams apart. They share "
        "whatever cache a model's api_key has, and a request's body can set any header or salt."
    )
    if trusted:
        summary += " A gateway trusts such a header, so callers of this LiteLLM may forge it."
    remedy = f"{ADD_CALLBACK} If no two tenants share a model, waive this."
    return Inconclusive(node, summary, remedy, [identity.at] if identity else [])


RULE = Rule(
    "litellm-header",
    Severity.HIGH,
    check,
    Explanation(
        title="Behind LiteLLM, a caller can choose its own tenant",
        text="""
        `extra_headers` in a request's body overwrites the headers that LiteLLM sends. The rule
        fails a gateway whose `[trusted_proxy]` names a header that starts with `x-litellm-`. It
        fails a LiteLLM configuration that has no kvfence callback in force, and any of these:

        - `add_user_information_to_llm_headers`;
        - `forward_client_headers_to_llm_api`, for all models or some, or a pass-through route's
          `forward_headers`;
        - a fixed header that a gateway among the inputs trusts, or `x-tenant-id`, or one of
          LiteLLM's own `x-litellm-user_api_key` headers;
        - a kvfence callback that is misspelt, stands elsewhere or is lost to an `include`.

        It passes only if `litellm_settings.callbacks` names one of the two callbacks. With neither
        header nor callback it is inconclusive, since each tenant may have a model of its own. It
        is skipped where no model has an address of yours and no tenant is named by header.
        """,
        remedy="""
        Add `kvfence.litellm.before_gateway` to LiteLLM's `callbacks`, set `tenant_header` to
        `x-tenant-id`, and read no `x-litellm-` header.
        """,
        controls=("AIS-14",),
        threats=("forged-scope",),
        optional=True,
        order=165,
    ),
    skipped="",
)
