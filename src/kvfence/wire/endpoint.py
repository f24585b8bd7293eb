"""An endpoint's URL: the one place that a client may contact."""

import re
from dataclasses import dataclass
from typing import Self

from yarl import URL

from kvfence.errors import InputError

_ROUTE_AT_END = re.compile(r"/(chat/completions|completions|responses|messages|embeddings|models)$")
# Bases that have no /v1 before their routes: Gemini's, and a deployment on Azure.
_WHOLE_BASE = re.compile(r"(/v\d+(alpha|beta)\d*/openai|/openai/deployments/[^/]+)$")


@dataclass(frozen=True)
class Endpoint:
    base: URL
    version: str | None = None  # what stands between the base and a route, if the URL shows it

    @classmethod
    def parse(cls, text: str) -> Self:
        """Accept a base URL with or without `/v1`, or a route's whole URL."""
        try:
            url = URL(text.strip())
            usable = url.scheme in ("http", "https") and url.host and url.port
            (url.raw_host or "").encode("idna")  # the resolver raises on an empty or long label
        except ValueError:
            usable = False
        # The URL is not quoted back: it may hold a key.
        if not usable:
            raise InputError("the URL must look like http://HOST:PORT or https://HOST/v1")
        if url.user or url.password:
            raise InputError("the URL holds a user or password: give keys with --key-env instead")
        path, whole = _ROUTE_AT_END.subn("", url.path.rstrip("/"))
        version = "/v1" if path.endswith("/v1") else None
        if not version and (whole or _WHOLE_BASE.search(path)):
            version = ""
        return cls(url.with_path(path.removesuffix("/v1")).with_query(url.query), version)

    def url(self, path: str) -> URL:
        """The address of `path`, whose /v1 gives way to this endpoint's own version."""
        if self.version is not None and path.startswith("/v1/"):
            path = self.version + path.removeprefix("/v1")
        return self.base.with_path(self.base.path.rstrip("/") + path).with_query(self.base.query)

    @property
    def origin(self) -> tuple[str, str | None, int | None]:
        return self.base.scheme, self.base.host, self.base.port

    @property
    def secrets(self) -> tuple[str, ...]:
        return tuple(self.base.query.values())

    def __str__(self) -> str:
        """The URL without its query, which may hold a key."""
        return str(self.base.with_query(None)).rstrip("/")
