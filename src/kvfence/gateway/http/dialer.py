"""Opens connections to the addresses of one upstream."""

import asyncio
import errno
import os
import ssl
from collections.abc import Callable
from contextlib import suppress

from yarl import URL

from kvfence.errors import InputError
from kvfence.gateway.http.resolver import Resolver
from kvfence.gateway.http.upstream import UpstreamConnection

CONNECT_SECONDS = 4  # at each address
# Of files, memory and ports. Callers can cause them, and they say nothing about the upstream.
OUR_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)
_SKIP_SECONDS = 5  # an address that failed, while others answer

Factory = Callable[[], UpstreamConnection]


class Dialer:
    def __init__(self, url: URL, resolver: Resolver, ca_file: str | None) -> None:
        self._host, self._port = str(url.raw_host), url.port or 0
        self._ssl = _verifying(ca_file) if url.scheme == "https" else None
        self._resolver = resolver
        self._turn = 0
        self._failed_at: dict[str, float] = {}

    async def dial(self, factory: Factory) -> tuple[UpstreamConnection, bool]:
        """A connection, and whether its address had failed before. Raises OSError if all fail."""
        *first, last = self._in_turn(await self._resolver.addresses())
        for address in first:
            with suppress(OSError):
                return await self._dial_at(address, factory)
        return await self._dial_at(last, factory)

    def _in_turn(self, addresses: list[str]) -> list[str]:
        """Each comes first in its turn, unless it failed just now."""
        self._turn = turn = (self._turn + 1) % len(addresses)
        ordered = addresses[turn:] + addresses[:turn]
        if self._failed_at:
            self._failed_at = {a: at for a, at in self._failed_at.items() if a in addresses}
            recent = asyncio.get_running_loop().time() - _SKIP_SECONDS
            ordered.sort(key=lambda address: self._failed_at.get(address, recent) > recent)
        return ordered

    async def _dial_at(self, address: str, factory: Factory) -> tuple[UpstreamConnection, bool]:
        loop = asyncio.get_running_loop()
        name = self._host if self._ssl else None
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                _, connection = await loop.create_connection(
                    factory, address, self._port, ssl=self._ssl, server_hostname=name
                )
        except OSError as error:
            if error.errno not in OUR_SHORTAGES:
                self._failed_at[address] = loop.time()
            raise
        return connection, self._failed_at.pop(address, None) is not None


def _verifying(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read certificates from ca_file {ca_file!r}") from error


def reason(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    if isinstance(error, ssl.SSLError):
        return "the TLS handshake failed"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or "no connection was made"
