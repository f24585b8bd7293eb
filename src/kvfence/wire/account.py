"""One customer of an endpoint, as the wire sees them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvfence.wire.endpoint import Endpoint


@dataclass(frozen=True)
class Account:
    name: str
    key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    body: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # Its own path on the audited host, where a provider puts the account's id in the URL.
    endpoint: Endpoint | None = field(default=None, repr=False)
    model: str | None = None  # its own model or adapter

    @property
    def secrets(self) -> tuple[str, ...]:
        """Every string that tells this account from another, to keep out of all output."""
        credentials = [value.rpartition(" ")[2] for value in self.headers.values()]
        credentials += self.endpoint.secrets if self.endpoint else ()
        return tuple(_strings([self.key, *self.headers.values(), *credentials, self.body]))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
