"""The prefill hosts that a decode node may contact."""

import re
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network

# A name's last label has a letter, so that a mistyped address is not taken for one.
_NAME = re.compile(r"([a-z0-9_-]+\.)*[0-9_-]*[a-z][a-z0-9_-]*\.?")
# The engine puts a host into a URL as it is, and an IPv6 zone could hold any text.
_HOST = re.compile(r"[A-Za-z0-9_.:-]+")


@dataclass(frozen=True)
class Hosts:
    """A name is never resolved: it allows only requests that give that name."""

    names: frozenset[str]
    networks: tuple[IPv4Network | IPv6Network, ...]

    @classmethod
    def parse(cls, text: str) -> "Hosts":
        """Names, addresses and networks, with commas between. Anything else is a ValueError."""
        entries = [_bare(entry.strip().lower()) for entry in text.split(",")]
        names = frozenset(filter(_NAME.fullmatch, entries))
        return cls(names, tuple(ip_network(entry) for entry in entries if entry not in names))

    def allow(self, host: str, port: object) -> bool:
        """On any port, but only a number: as text, a port could name another host in the URL."""
        host = _bare(host)
        if type(port) is not int or not _HOST.fullmatch(host):
            return False
        try:
            address = ip_address(host)
        except ValueError:
            return host.lower() in self.names
        return any(address in network for network in self.networks)


def _bare(host: str) -> str:
    return host[1:-1] if host.startswith("[") and host.endswith("]") else host
