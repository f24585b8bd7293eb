"""Which hosts a media URL may name. The engine fetches it, from inside the operator's network."""

import asyncio
import re
import socket
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from weakref import WeakValueDictionary

from kvfence.gateway.settings import Upstream
from kvfence.gateway.stamp.allow_list import refuse
from kvfence.gateway.stamp.findings import Path
from kvfence.gateway.urls import parse_url

Address = IPv4Address | IPv6Address
Resolve = Callable[[str], Iterable[str]]

PUBLIC = "*"
_MOST_HOSTS = 32  # in one request
_SECONDS = 5  # for all of a request's look-ups
_TENANT_LOOK_UPS = 2  # at once, so that one tenant's slow names cannot take every thread
_THREADS = ThreadPoolExecutor(32, "media-hosts")
# Only what every URL parser reads alike: no user, escape, backslash, space or letter beyond ASCII.
_URL = re.compile(r"https?://([\w.-]{1,254}|\[[0-9A-Fa-f:.]+\])(?::\d{0,5})?(?:[/?#]|\Z)", re.ASCII)
# A resolver takes a name that ends in a number for an address, as in 0x7f.1 or 2130706433.
_NAME = re.compile(r"([a-z0-9_-]+\.)*(?!0x)[a-z][a-z0-9_-]*")
_LOCAL_NAME = re.compile(r"[^.]*|.*\.(localhost|local|localdomain|internal|svc|arpa)")
_UNICAST, _NAT64 = IPv6Network("2000::/3"), IPv6Network("64:ff9b::/96")
# Some releases of Python call these global. The first is a cloud's own service on each machine.
_NOT_PUBLIC = tuple(map(ip_network, ("168.63.129.16", "192.0.0.0/24", "2001::/23", "2002::/16")))


def read_entries(entries: Iterable[str]) -> tuple[list[str], list[IPv4Network | IPv6Network]]:
    """The names and the networks in `media_hosts`. Anything else is a ValueError."""
    given = [entry.lower().removesuffix(".") for entry in entries if entry != PUBLIC]
    names = [entry for entry in given if _NAME.fullmatch(entry.removeprefix("*."))]
    return names, [ip_network(entry.strip("[]")) for entry in given if entry not in names]


def _resolve(name: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]


class MediaHosts:
    """One upstream's `media_hosts`. A listed name is trusted, wherever it points."""

    def __init__(self, upstream: Upstream, resolve: Resolve = _resolve) -> None:
        self._public = PUBLIC in upstream.media_hosts
        self._names, self._networks = read_entries(upstream.media_hosts)
        self._own = {parse_url("url", url).host or "" for url in (upstream.url, *upstream.nodes)}
        self._resolve = resolve
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def check(self, urls: Iterable[tuple[Path, str]], tenant: str) -> None:
        """Refuse the first URL that is not allowed. The message tells nothing of the network."""
        hosts: dict[str, Path] = {}
        for path, url in urls:
            if not (found := _URL.match(url)):
                raise refuse(path, "must have a plain ASCII host and no user", "media_url_refused")
            hosts.setdefault(found[1].lower().removesuffix("."), path)
            if len(hosts) > _MOST_HOSTS:
                raise refuse(path, f"is past the first {_MOST_HOSTS} hosts", "media_url_refused")
        deadline = asyncio.get_running_loop().time() + _SECONDS
        for host, path in hosts.items():
            try:
                async with asyncio.timeout_at(deadline):
                    allowed = await self._allows(host, tenant)
            except TimeoutError:
                allowed = False
            if not allowed:
                problem = "names a host that is unknown or not allowed: send a data URL"
                raise refuse(path, problem, "media_url_refused")

    async def _allows(self, host: str, tenant: str) -> bool:
        if _NAME.fullmatch(host):
            if any(fnmatchcase(host, name) for name in self._names):
                return True
            if not (self._public or self._networks) or _LOCAL_NAME.fullmatch(host):
                return False
        elif _address(host) is None:
            return False
        addresses = await self._addresses(host, tenant)
        unlisted = {a for a in addresses if not any(a in network for network in self._networks)}
        if not unlisted:
            return bool(addresses)
        if not self._public or not all(map(_is_public, unlisted)):
            return False
        # An engine can have a public address.
        return all([unlisted.isdisjoint(await self._addresses(h, tenant)) for h in self._own])

    async def _addresses(self, host: str, tenant: str) -> set[Address]:
        if (address := _address(host)) is not None:
            return {address}
        turn = self._turns.setdefault(tenant, asyncio.Semaphore(_TENANT_LOOK_UPS))
        await turn.acquire()
        # A look-up cannot be cancelled, so it keeps its turn until its thread is free.
        future = asyncio.get_running_loop().run_in_executor(_THREADS, self._look_up, host)
        future.add_done_callback(lambda _: turn.release())
        return await asyncio.shield(future)

    def _look_up(self, name: str) -> set[Address]:
        try:
            return {_unwrapped(ip_address(found)) for found in self._resolve(name)}
        except (OSError, ValueError):
            return set()


def _address(host: str) -> Address | None:
    try:
        return _unwrapped(ip_address(host.strip("[]")))
    except ValueError:
        return None


def _unwrapped(address: Address) -> Address:
    """The IPv4 address that an IPv6 one stands for, if any."""
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        return IPv4Address(address.packed[-4:])
    return address


def _is_public(address: Address) -> bool:
    unicast = address in _UNICAST if address.version == 6 else not address.is_multicast
    return unicast and address.is_global and not any(address in net for net in _NOT_PUBLIC)
