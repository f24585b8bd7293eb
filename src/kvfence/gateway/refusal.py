"""A request that the gateway answers itself, in the error format of the API that was called."""

import msgspec

from kvfence.wire.messages import Route

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Refusal(Exception):
    """An error reply. `code` is a fixed word, which is logged and counted.

    Only the caller reads `message`, so it names no setting or fault of the operator's. Those go in
    `detail`, which only the log gets, and which holds nothing that the caller wrote.
    """

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        *,
        detail: str | None = None,
        retry_seconds: float = 2,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.detail = detail
        self.retry_seconds = retry_seconds

    def body(self, route: Route | None) -> bytes:
        otherwise = "api_error" if self.status >= 500 else "invalid_request_error"
        message = self.message.encode(errors="replace").decode()
        error = {"type": _TYPES.get(self.status, otherwise), "message": message}
        if route is Route.MESSAGES:
            return msgspec.json.encode({"type": "error", "error": error})
        return msgspec.json.encode({"error": {**error, "param": self.param, "code": self.code}})
