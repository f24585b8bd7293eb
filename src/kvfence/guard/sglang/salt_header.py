"""Takes a request's salt from a header, which passes a router that drops the body's."""

from typing import Any

from kvfence.guard.patching import Original

HEADER = "x-request-id-kvfence"


def generate(original: Original, manager: Any, obj: Any, request: Any = None) -> Any:
    """Every route's request passes here, before a batch or its choices are split up."""
    headers = getattr(request, "headers", None)
    # An embedding request has no such field, and nothing else of it keys the cache.
    if hasattr(headers, "getlist") and hasattr(obj, "cache_salt"):
        # All of them: where a proxy adds its own after a caller's, neither can stand for it.
        obj.cache_salt = ",".join(filter(None, request.headers.getlist(HEADER))) or obj.cache_salt
    return original(manager, obj, request)


def log_settings(original: Original, logger: Any) -> tuple[Any, set[str], Any]:
    """`--log-requests` would write the salt out with the request's other fields."""
    length, skipped, skipped_outputs = original(logger)
    return length, {*(skipped or ()), "cache_salt"}, skipped_outputs
