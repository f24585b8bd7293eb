"""Bind a request's body to one tenant. Everything here is pure, and raises only `Refusal`."""

from kvfence.gateway.stamp.binding import Binding, Bound, bind, split_adapter, stamp
from kvfence.gateway.stamp.headers import upstream_headers
from kvfence.gateway.stamp.marker import SHAPES
from kvfence.gateway.stamp.parsing import Parsed, forwarded_headers, parse, without_extras
from kvfence.gateway.stamp.rewriter import IdRewriter
from kvfence.gateway.stamp.streams import has_token

__all__ = [
    "SHAPES",
    "Binding",
    "Bound",
    "IdRewriter",
    "Parsed",
    "bind",
    "forwarded_headers",
    "has_token",
    "parse",
    "split_adapter",
    "stamp",
    "upstream_headers",
    "without_extras",
]
