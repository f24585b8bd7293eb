"""The headers that go upstream with a bound request."""

from collections.abc import Mapping

from kvfence.gateway.stamp.binding import Bound
from kvfence.gateway.stamp.parsing import forwarded_headers
from kvfence.gateway.tracing import trace_headers

# sglang-router forwards `x-request-id-*`, and logs only `x-request-id` itself.
SALT_HEADER = "x-request-id-kvfence"


def upstream_headers(
    bound: Bound, headers: Mapping[str, str], salt_header: str = SALT_HEADER
) -> list[tuple[str, str]]:
    """The caller's headers that may pass, and the salt again, for a router that drops the body's.

    The proof's requests must get theirs here too, or it would test another path than tenants take.
    """
    passed = forwarded_headers(bound.route, headers) + trace_headers(headers)
    if bound.salt:
        passed.append((salt_header, bound.salt))
    return passed
