"""HTTP/1.1 on both sides of the gateway. llhttp parses; bytes move between protocols directly."""

from kvfence.gateway.http.pool import FETCH_SCOPE, HttpPool, UpstreamError
from kvfence.gateway.http.request import ClientLeft, HttpRequest
from kvfence.gateway.http.server import serve
from kvfence.gateway.http.upstream import HttpOutcome

__all__ = [
    "FETCH_SCOPE",
    "ClientLeft",
    "HttpOutcome",
    "HttpPool",
    "HttpRequest",
    "UpstreamError",
    "serve",
]
