"""The [[upstream]] sections."""

import ssl
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from kvfence.errors import InputError
from kvfence.gateway.config.values import resolve_path
from kvfence.gateway.jwt import is_name
from kvfence.gateway.media_hosts import read_entries
from kvfence.gateway.settings import ConfigFile, Upstream
from kvfence.gateway.urls import parse_url


def resolve_upstreams(settings: ConfigFile, folder: Path) -> tuple[Upstream, ...]:
    if not settings.upstream:
        raise InputError("there is no [[upstream]]: add one with the url of an engine or router")
    given = Counter(upstream.name for upstream in settings.upstream)
    defaults: Counter[str] = Counter()
    resolved = []
    for index, upstream in enumerate(settings.upstream):
        at = f"upstream[{index}]"
        url = parse_url(f"{at}.url", upstream.url)
        for number, node in enumerate(upstream.nodes):
            parse_url(f"{at}.nodes[{number}]", node)
        name = upstream.name
        if name is None:
            base = f"[{url.host}]:{url.port}" if ":" in str(url.host) else f"{url.host}:{url.port}"
            while name is None or name in given:
                defaults[base] += 1
                name = base if defaults[base] == 1 else f"{base}#{defaults[base]}"
        elif not is_name(name):
            raise InputError(f"{at}.name: it must be printable text")
        elif given[name] > 1:
            raise InputError(f"{at}.name: two upstreams are named {name!r}")
        if upstream.isolation == "marker" and not upstream.verify_salt:
            raise InputError(
                f'{at}.verify_salt: isolation = "marker" needs the proof, because the chat '
                "template decides whether the marker comes first"
            )
        shared = len(upstream.dedicated_to) != 1
        if upstream.isolation == "marker" and upstream.unproven_routes and shared:
            raise InputError(
                f'{at}.unproven_routes: with isolation = "marker" they get no salt and no marker, '
                "so tenants would share their cache. Use an upstream `dedicated_to` one tenant"
            )
        try:
            read_entries(upstream.media_hosts)
        except ValueError:
            raise InputError(
                f'{at}.media_hosts: list names such as "cdn.example.com" or "*.example.com", '
                'addresses, networks or "*", with no scheme or port'
            ) from None
        names = [model.name for model in upstream.model]
        for model in names:
            if names.count(model) > 1:
                raise InputError(f"{at}.model: {model!r} is there twice")
            if upstream.models and model not in upstream.models:
                raise InputError(f"{at}.model: {model!r} is not in this upstream's `models`")
        if not upstream.routes:
            raise InputError(f"{at}.routes: it is empty; leave it out to serve every route")
        ca_file = resolve_path(f"{at}.ca_file", upstream.ca_file, folder)
        if ca_file is not None:
            try:
                ssl.create_default_context(cafile=ca_file)
            except OSError as error:
                raise InputError(f"{at}.ca_file: cannot load {ca_file}: {error.strerror}") from None
        resolved.append(
            replace(
                upstream,
                name=name,
                url=upstream.url.strip(),
                nodes=tuple(node.strip() for node in upstream.nodes),
                ca_file=ca_file,
                tokenizer=resolve_path(f"{at}.tokenizer", upstream.tokenizer, folder),
            )
        )
    return tuple(resolved)
