"""HTTP/1.1 on both sides of the gateway. llhttp parses; bytes move between protocols directly."""

from kvfence.gateway.http.call import Call, ClientLeft
from kvfence.gateway.http.link import Outcome
from kvfence.gateway.http.pool import Pool, UpstreamError
from kvfence.gateway.http.server import serve

__all__ = ["Call", "ClientLeft", "Outcome", "Pool", "UpstreamError", "serve"]
