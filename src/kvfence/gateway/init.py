"""Writes a first configuration, with a secret and a key for each tenant."""

import hashlib
import json
import os
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import get_args

from kvfence.errors import InputError
from kvfence.gateway import config
from kvfence.gateway.settings import VERSION, SaltHeader
from kvfence.gateway.urls import parse_url

_HEAD = """\
# kvfence gateway. docs/reference/gateway-settings.md lists every setting.
version = {version}
listen = "127.0.0.1:8080"
# metrics_listen = "127.0.0.1:9090"

# Salts are derived from this secret. Give each replica the same one, and keep it out of git.
secret_file = {secret_file}

# Who shares cached prefixes: tenant, group, user or request.
scope = "tenant"

[[upstream]]
url = {url}
# key_env = "ENGINE_API_KEY"  # the variable that holds the engine's own key
# The longest prompt that every node can hold. Left out, it is learnt from the engine.
{limit}
# A folder with the model's tokenizer.json and chat template, if no server can count tokens.
{tokenizer}
# The header that repeats the salt. Dynamo needs this one.
{salt_header}
# Images and other media can be refused until this gives the most tokens that one can take.
# media_tokens = 4096
# The hosts that a media URL may name. "*" is any public one.
# media_hosts = ["*"]
# Behind a router, list every prefill and decode node, so that their limits can be learnt.
{nodes}

# Only the hash of each key is stored: printf %s "$KEY" | sha256sum
"""


def new_key() -> tuple[str, str]:
    """Return a new API key and its SHA-256 in hex."""
    key = "kvf-" + secrets.token_urlsafe(32)
    return key, hashlib.sha256(key.encode()).hexdigest()


def init(
    path: Path,
    upstream_url: str,
    tenants: Sequence[str],
    max_input_tokens: int | None = None,
    nodes: Sequence[str] = (),
    tokenizer: Path | None = None,
    salt_header: str | None = None,
) -> dict[str, str]:
    """Write `path` and a secret beside it, or neither. Return each tenant's key, stored nowhere."""
    # Checked first, so that a URL's password never reaches the disk.
    parse_url("the upstream's URL", upstream_url)
    for node in nodes:
        parse_url("a node's URL", node)
    if tokenizer:
        from kvfence.gateway.admission.local import LocalCounter

        try:
            LocalCounter(str(tokenizer))
        except InputError as error:
            raise InputError(f"--tokenizer {tokenizer}: {error}") from None
    if salt_header is not None:
        if salt_header.lower() not in (choices := get_args(SaltHeader)):
            raise InputError(f"--salt-header must be {' or '.join(choices)}, not {salt_header!r}")
        salt_header = salt_header.lower()
    if not tenants:
        raise InputError("name at least one tenant")
    if path.name in ("", "..") or path.suffix == ".secret":
        raise InputError(f"{path} cannot be the configuration: give a name such as gateway.toml")
    secret = path.with_suffix(".secret")
    document = _HEAD.format(
        version=VERSION,
        secret_file=_quoted(secret.name if secret.name[0] != "~" else str(secret.absolute())),
        url=_quoted(upstream_url),
        limit="# max_input_tokens = 8192"
        if max_input_tokens is None
        else f"max_input_tokens = {max_input_tokens}",
        # The file reads a relative path from its own folder, which need not be this one.
        tokenizer=f"tokenizer = {_quoted(str(tokenizer.absolute()))}"
        if tokenizer
        else '# tokenizer = "/models/NAME"',
        salt_header=f"salt_header = {_quoted(salt_header)}"
        if salt_header
        else '# salt_header = "x-tenant-id"',
        nodes=f"nodes = [{', '.join(map(_quoted, nodes))}]"
        if nodes
        else '# nodes = ["http://prefill:30000", "http://decode:30000"]',
    )
    keys, sections = {}, []
    for tenant in tenants:
        keys[tenant], digest = new_key()
        sections.append(f'[[tenant]]\nid = {_quoted(tenant)}\nkey_sha256 = ["{digest}"]\n')
    with ExitStack() as undo:
        _create(path, document + "\n".join(sections), 0o644, undo)
        _create(secret, secrets.token_hex(32) + "\n", 0o600, undo)
        config.load(path)
        undo.pop_all()
    return keys


def _quoted(value: str) -> str:
    if not value.isprintable():
        raise InputError(f"{value!r} has characters that cannot be printed")
    # For printable text, a JSON string is a TOML string.
    return json.dumps(value, ensure_ascii=False)


def _create(path: Path, content: str, mode: int, undo: ExitStack) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        undo.callback(path.unlink, missing_ok=True)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(content)
    except FileExistsError:
        raise InputError(f"{path} exists: move it away, or choose another name") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
