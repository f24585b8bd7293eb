"""What LiteLLM's settings say of tenants, as proxy/proxy_server.py of 1.108.22 reads them.

Any line of such a file may hold a key, so a position from here quotes only a setting's name.
"""

import re
from collections.abc import Iterator, Sequence

from kvfence.check.facts import Fact, LiteLLMConfig, Position
from kvfence.check.sources.manifest_secrets import credentials
from kvfence.check.sources.words import vocabulary
from kvfence.check.sources.yaml_tree import Tree

SECTIONS = vocabulary("model_list litellm_settings general_settings router_settings")
CALLBACKS = ("kvfence.litellm.before_gateway", "kvfence.litellm.alone")

_IDENTITY = "add_user_information_to_llm_headers"
_FORWARD = "forward_client_headers_to_llm_api"
_HEADERS = ("extra_headers", "headers", "default_headers")
_UNKNOWN = re.compile(r"\Aos\.environ/|\$[{(\w]|\{\{")
_ADDRESS = re.compile(r"(?:\w+_)?(?:api_base|base_url)", re.I)
_CLOUD = ("azure", "bedrock", "vertex_ai")  # their models have an address, but not the operator's
_UNSET_CALLBACKS = "Its callbacks come from a variable or a template."


def is_config(tree: Tree) -> bool:
    if SECTIONS.isdisjoint(tree.fields):
        return False
    general = tree.get("general_settings")
    return (
        "litellm_settings" in tree
        or any("litellm_params" in model for model in tree.get("model_list").items)
        or any(key in general for key in (_FORWARD, "master_key", "pass_through_endpoints"))
    )


def place(tree: Tree, name: str) -> Position:
    """Where a value stands, showing `name` in place of its line."""
    at = tree.at
    return Position(at.file, at.line, name, 0, len(name))


def read_settings(config: Tree, parts: Sequence[Tree]) -> LiteLLMConfig:
    """`parts` are the files that were merged into `config`."""
    settings, general = config.get("litellm_settings"), config.get("general_settings")
    section = next((key for key in parts[0].fields if key in SECTIONS), "")
    found = LiteLLMConfig(place(parts[0].get(section), section))
    callbacks = settings.get("callbacks")
    entries = callbacks.items or [callbacks]
    found.callbacks = {e.text: place(e, e.text) for e in entries if e.text in CALLBACKS}
    open_ = (e for e in (settings, *entries) if _UNKNOWN.search(e.text) or "" in e)
    if not found.callbacks and (unknown := next(open_, None)) is not None:
        found.doubt = _UNSET_CALLBACKS, place(unknown, "callbacks")
    named = (tree for part in parts for tree in part.walk() if "kvfence.litellm" in tree.text)
    found.named = next((place(tree, "kvfence.litellm") for tree in named), None)

    found.sends_identity = _switch(settings, _IDENTITY)
    by_group = settings.get("model_group_settings", _FORWARD)
    routes = general.get("pass_through_endpoints").items
    forwards = (
        _switch(general, _FORWARD),
        Fact(True, place(by_group, _FORWARD)) if by_group.items else None,
        *(_switch(route, "forward_headers") for route in routes),
    )
    found.forwards = next((fact for fact in forwards if fact and fact.value), None)
    for key, headers in _headers(config):
        for name, value in headers.fields.items():
            found.fixed_headers.setdefault(name.lower(), place(value.key or value, key))

    found.caches = _switch(settings, "cache")
    kind = settings.get("cache_params", "type")
    if "semantic" in kind.text.lower() or _UNKNOWN.search(kind.text):
        found.semantic = Fact(None if _UNKNOWN.search(kind.text) else True, place(kind, "type"))

    found.addresses = [Fact(tree.text, place(tree, "api_base")) for tree in _addresses(config)]
    models = [m.get("litellm_params") for m in config.get("model_list").items]
    found.hosted_only = bool(models) and not (
        found.addresses
        or routes
        or _switch(general, "store_model_in_db")
        or any("vllm" in m.get("model").text or "litellm_credential_name" in m for m in models)
    )
    return found


def secrets_of(part: Tree) -> set[str]:
    """Its keys, and every header's value, since any header may carry one."""
    values = (v.text for _, headers in _headers(part) for v in headers.fields.values())
    return credentials(part) | {value for value in values if len(value) >= 12}


def _switch(section: Tree, name: str) -> Fact[bool | None] | None:
    """A setting that is on, or with the value None, that may be."""
    value = section.get(name)
    if value.value is None or value.text.lower() in ("false", "no", "off"):
        return None
    return Fact(value.text.lower() in ("true", "yes", "on") or None, place(value, name))


def _headers(config: Tree) -> Iterator[tuple[str, Tree]]:
    holders = (
        *(model.get("litellm_params") for model in config.get("model_list").items),
        config.get("router_settings", "default_litellm_params"),
        config.get("litellm_settings"),
        *config.get("general_settings", "pass_through_endpoints").items,
    )
    return ((key, holder.get(key)) for holder in holders for key in _HEADERS)


def _addresses(config: Tree) -> Iterator[Tree]:
    for tree in config.walk():
        if not tree.get("model").text.startswith(_CLOUD):
            yield from (v for key, v in tree.fields.items() if v and _ADDRESS.fullmatch(key))
