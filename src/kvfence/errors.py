"""The errors that reach a user as a message instead of a traceback."""

import os


class InputError(Exception):
    """Bad usage, unreadable input or an unreachable endpoint: exit status 2.

    The message names the cause and holds no key, salt or prompt.
    """


class OutageError(InputError):
    """An endpoint that is down or still starting, as against a mistake that no wait will mend."""


def cannot_listen(address: str, error: Exception) -> InputError:
    errno = getattr(error, "errno", None) or 0  # asyncio's own message repeats the address
    return InputError(f"cannot listen on {address}: {os.strerror(errno) if errno > 0 else error}")
