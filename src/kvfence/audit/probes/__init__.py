"""The probes, a file each. A probe sends requests; its pure judge reads the history."""

from typing import Any

from kvfence.audit.probes.probe import Probe
from kvfence.catalog.discover import discover

_found: dict[str, Probe[Any]] = discover(__name__, Probe)
PROBES = dict(sorted(_found.items(), key=lambda p: p[1].send_order or p[1].explanation.order))
