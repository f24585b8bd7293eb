"""The ways in which two callers can try to choose one cache scope. Pure."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kvfence.audit.sharing.trial_sender import Variation
from kvfence.wire.account import Account
from kvfence.wire.messages import Extras

SALT = "cache_salt"


@dataclass(frozen=True)
class ScopeKey:
    """A field, with dots for nesting, or a header, that some engine or provider keys a cache on."""

    name: str
    header: bool = False

    def __str__(self) -> str:
        return f"the {'header' if self.header else 'field'} {self.name}"

    def defines(self, accounts: Sequence[Account]) -> bool:
        """Whether this is what tells the accounts apart, so that choosing it proves nothing."""
        if "salt" in self.name and any(SALT in account.body for account in accounts):
            return True
        if self.header:
            return any(self.name in map(str.lower, account.headers) for account in accounts)
        return any(self.name.partition(".")[0] in account.body for account in accounts)


FIELDS = (
    ScopeKey(SALT),
    ScopeKey("extra_key"),  # SGLang
    ScopeKey("nvext.cache_salt"),  # Dynamo
    ScopeKey("prompt_cache_isolation_key"),  # Fireworks
    ScopeKey("user_id"),  # DeepSeek
    ScopeKey("metadata.user_id"),  # DeepSeek, on messages
    ScopeKey("user"),
)
HEADERS = tuple(
    ScopeKey(name, header=True)
    for name in ("x-tenant-id", "x-prompt-cache-isolation-key", "x-cache-salt", "x-user-id")
)


def with_keys(choices: Iterable[ScopeKey], value: str) -> Variation:
    fields: dict[str, Any] = {}
    headers = {}
    for choice in choices:
        outer, _, inner = choice.name.partition(".")
        if choice.header:
            headers[choice.name] = value
        else:
            fields[outer] = {inner: value} if inner else value
    return Variation(Extras(headers=headers), fields)


def misspelt_salts(value: str) -> dict[str, Variation]:
    """Salts that a proxy and the engine behind it may read differently."""

    def member(salt: str | None, key: str = SALT) -> str:
        return f'"{key}":{json.dumps(salt)}'

    return {
        "empty-salt": Variation(Extras(last_member=member(""))),
        "null-salt": Variation(Extras(last_member=member(None))),
        "duplicate-key": Variation(Extras(first_member=member(value), last_member=member(value))),
        "escaped-key": Variation(Extras(last_member=member(value, SALT.replace("_", "\\u005f")))),
    }
