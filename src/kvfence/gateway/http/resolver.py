"""A host's addresses, looked up once for all the connections that need them."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable
from contextlib import suppress

TTL_SECONDS = 5.0  # getaddrinfo does not tell a record's own
RETRY_SECONDS = 1.0


async def look_up(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


async def machines(host: str) -> list[str]:
    """One address for each machine behind `host`: IPv4 if it has any, as one may have both."""
    with suppress(ValueError):
        return [str(ipaddress.ip_address(host))]
    try:
        async with asyncio.timeout(TTL_SECONDS):
            found = await look_up(host)
    except UnicodeError:
        found = []
    if not found:
        raise socket.gaierror(0, "its name has no address")
    return [address for address in found if ":" not in address] or found


class Resolver:
    """A cache of one name. Only a first look-up is waited for; a failed one changes nothing."""

    def __init__(self, host: str, on_new_address: Callable[[], None] = lambda: None) -> None:
        self._host = host
        self._on_new_address = on_new_address
        self._known: list[str] = []
        self._error = (0, "its name has no address")
        self._expires = 0.0
        self._task: asyncio.Task[None] | None = None
        with suppress(ValueError):
            self._known, self._expires = [str(ipaddress.ip_address(host))], float("inf")

    async def addresses(self) -> list[str]:
        """Raises OSError if the name has never had one."""
        self.refresh()
        if not self._known and self._task:
            await asyncio.shield(self._task)
        if not self._known:
            raise socket.gaierror(*self._error)
        return self._known

    @property
    def known(self) -> list[str]:
        return self._known

    def expire(self) -> None:
        """Start a look-up now, unless the host is an address."""
        if self._expires != float("inf"):
            self._expires = 0.0
            self.refresh()

    def refresh(self) -> None:
        """Start a look-up if one is due."""
        loop = asyncio.get_running_loop()
        if self._task is None and loop.time() >= self._expires:
            self._task = loop.create_task(self._look_up())

    async def _look_up(self) -> None:
        found = []
        try:
            found = await look_up(self._host)
        except (OSError, UnicodeError) as error:
            self._error = (0, getattr(error, "strerror", None) or "its name has no address")
        finally:
            self._task = None
        seconds = TTL_SECONDS if found else RETRY_SECONDS
        self._expires = asyncio.get_running_loop().time() + seconds
        before, self._known = self._known, found or self._known
        if before and not set(found).issubset(before):
            self._on_new_address()
