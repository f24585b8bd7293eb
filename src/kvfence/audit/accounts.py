"""The accounts of an audit, from environment variables, salts or a TOML file."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import msgspec

from kvfence.environment import secret
from kvfence.errors import InputError
from kvfence.text import read_toml
from kvfence.wire.account import Account
from kvfence.wire.endpoint import Endpoint

CONFIG_VERSION = 1
MAX_ACCOUNTS = len(ascii_uppercase)

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[ -~]+")
_OWN_FIELDS = {"model", "prompt", "messages", "input", "stream", "echo"}
# These set the cost.
_OWN_FIELDS |= {"max_tokens", "max_completion_tokens", "max_output_tokens", "n", "best_of"}
_OWN_HEADERS = {"content-length", "content-type", "transfer-encoding", "content-encoding"}
_SHAPE = (
    "Each [[account]] takes name, key_env (the variable that holds its key), headers, headers_env,"
    " body, url and model"
)


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    name: str | None = None
    key_env: str | None = None
    headers: dict[str, str] = {}
    headers_env: dict[str, str] = {}
    body: dict[str, Any] = {}
    url: str | None = None
    model: str | None = None


class _Config(msgspec.Struct, forbid_unknown_fields=True):
    version: int = CONFIG_VERSION
    account: list[_Entry] = []


def load_accounts(
    key_envs: Sequence[str] = (), salted: bool = False, config: Path | None = None
) -> tuple[Account, ...]:
    """With no source at all there is one account, which has no key."""
    if config and key_envs:
        raise InputError("give accounts by --key-env or by --config, not both")
    entries = _read_config(config) if config else [_Entry(key_env=name) for name in key_envs]
    if len(entries) > MAX_ACCOUNTS:
        raise InputError(f"at most {MAX_ACCOUNTS} accounts can be given")
    accounts = [_account(*pair) for pair in zip(entries or [_Entry()], ascii_uppercase)]  # noqa: B905
    _require_distinct(accounts)
    if not salted:
        return tuple(accounts)
    if any("cache_salt" in account.body for account in accounts):
        raise InputError("--salted would replace the cache_salt that the configuration sets")
    if len(accounts) == 1:
        accounts.append(replace(accounts[0], name="A" if accounts[0].name == "B" else "B"))
    return with_fresh_salts(accounts)


def with_models(accounts: Sequence[Account], models: Sequence[str]) -> tuple[Account, ...]:
    if len(models) != len(accounts):
        raise InputError(f"give --model once, or once for each of the {len(accounts)} accounts")
    return tuple(replace(a, model=model) for a, model in zip(accounts, models, strict=True))


def with_fresh_salts(accounts: Sequence[Account]) -> tuple[Account, ...]:
    return tuple(replace(a, body={**a.body, "cache_salt": secrets.token_hex(16)}) for a in accounts)


def _read_config(path: Path) -> list[_Entry]:
    config = read_toml(path, _Config, CONFIG_VERSION, _SHAPE)
    try:
        msgspec.json.encode([entry.body for entry in config.account])
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    if not config.account:
        raise InputError(f"{path} has no [[account]]")
    return config.account


def _account(entry: _Entry, letter: str) -> Account:
    name = entry.name or letter
    headers = entry.headers | {header: secret(var) for header, var in entry.headers_env.items()}
    for header, value in headers.items():
        if not _HEADER_NAME.fullmatch(header):
            raise InputError(f"account {name} has a header whose name HTTP does not allow")
        if not _HEADER_VALUE.fullmatch(value):
            raise InputError(f"account {name}: header {header} must be one line of ASCII text")
    own = _OWN_FIELDS & entry.body.keys() | _OWN_HEADERS & {header.lower() for header in headers}
    if own:
        raise InputError(f"account {name} sets {min(own)}, which the audit must choose itself")
    key = None if entry.key_env is None else secret(entry.key_env)
    try:
        endpoint = None if entry.url is None else Endpoint.parse(entry.url)
    except InputError as error:
        raise InputError(f"account {name}: {error}") from None
    return Account(name, key, headers, entry.body, endpoint, entry.model)


def _require_distinct(accounts: Sequence[Account]) -> None:
    def identity(account: Account) -> object:
        headers = {name.lower(): value for name, value in account.headers.items()}
        bearer = {"authorization": f"Bearer {account.key}"} if account.key else {}
        base = account.endpoint and account.endpoint.base
        return bearer | headers, account.body, base, account.model

    for one, other in combinations(accounts, 2):
        if one.name == other.name:
            raise InputError(f"two accounts are named {one.name}")
        if identity(one) == identity(other):
            raise InputError(
                f"accounts {one.name} and {other.name} have the same key, headers and body fields,"
                " so they are one account: give two different keys"
            )
