"""The URLs that the gateway may call."""

from yarl import URL

from kvfence.errors import InputError


def parse_url(setting: str, value: str, *, query: bool = False) -> URL:
    """Errors name `setting` and never show the URL, which may hold a password."""
    value = value.strip()
    try:
        url = URL(value)
        valid = url.scheme in ("http", "https") and url.host and url.port
        (url.raw_host or "").encode("idna")  # the resolver raises on an empty or long label
    except (ValueError, IndexError):  # yarl raises the latter on an empty host
        valid = False
    if not valid or not value.isprintable() or " " in value:
        raise InputError(f'{setting}: write an http or https URL, as "http://127.0.0.1:30000"')
    if "@" in url.raw_authority:
        raise InputError(f"{setting}: a URL must not hold credentials; upstreams take key_env")
    if url.fragment or (url.query_string and not query):
        raise InputError(f"{setting}: the URL must not have a query or a fragment")
    return url
