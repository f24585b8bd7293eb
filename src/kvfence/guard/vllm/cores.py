"""Data-parallel engine cores, which may be on other machines than the process that feeds them.

Such a core has an environment and counters of its own. So the front asks each whether it is
guarded, and adds the figures of those on other machines to this machine's.
"""

import asyncio
from typing import Any

from kvfence.guard import counters
from kvfence.guard.checks import listed
from kvfence.guard.errors import GuardError
from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import require

CALL = "kvfence_report"
_EVERY = 1.0  # seconds


def report(monitor: Monitor) -> dict[str, Any]:
    """A core's answer to `CALL`."""
    return {
        "settings": f"{monitor.settings.mode} {listed(monitor.settings.wanted)}",
        "folder": str(counters.folder()),
        "figures": {name: monitor.counters[name] for name in counters.NAMES},
    }


class Cores:
    """Watches the cores of one `EngineCoreClient`. No request may go before `checked` is set."""

    def __init__(self, monitor: Monitor, client: Any) -> None:
        self._monitor, self._client, self._own = monitor, client, report(monitor)
        self._call = require(client, "_call_utility_async", "method")
        # Of several API servers, which all ask, only the first keeps the figures.
        self._remote = counters.SharedCounters() if client.client_index == 0 else None
        self.checked = asyncio.Event()
        self._task = asyncio.get_running_loop().create_task(self._watch())

    async def survey(self) -> None:
        calls = (self._call(CALL, engine=each) for each in self._client.core_engines)
        try:
            reports = await asyncio.gather(*calls)
        except Exception as error:
            if self.checked.is_set() and "has no attribute" not in str(error):
                return  # a core is stopping, which vLLM sees to
            raise GuardError("a data-parallel engine core runs without the guard") from None
        if any(each["settings"] != self._own["settings"] for each in reports):
            raise GuardError("a data-parallel engine core has another mode or other checks")
        remote = [each["figures"] for each in reports if each["folder"] != self._own["folder"]]
        if self._remote is not None:
            for name in counters.NAMES:
                self._remote[name] = sum(each[name] for each in remote)

    async def _watch(self) -> None:
        try:
            while not self._client.resources.engine_dead:
                await self.survey()
                self.checked.set()
                await asyncio.sleep(_EVERY)
        except Exception as error:
            self._monitor.fail(error)
        self.checked.set()
