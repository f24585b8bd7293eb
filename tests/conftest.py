"""Fixtures for every part of the suite."""

import asyncio
import os

import pytest

from kvfence.wire.retries import FIRST_BACKOFF_SECONDS
from tests.audit.harness import Audit, run

# Commands that the tests run wait this long for a late cache tier. The harness's clock is virtual.
os.environ["KVFENCE_CACHE_DELAY"] = "0.01"


@pytest.fixture(autouse=True)
def _short_backoff(monkeypatch: pytest.MonkeyPatch) -> None:
    """Retries wait no real time. On the virtual clock they wait as long as ever."""
    monkeypatch.setattr("kvfence.wire.retries.FIRST_BACKOFF_SECONDS", 0.001)


@pytest.fixture
def audit(monkeypatch: pytest.MonkeyPatch) -> Audit:
    """Audit a simulator on a virtual clock: see `harness.run`. For tests that are not async."""
    monkeypatch.setattr(
        "kvfence.wire.client.perf_counter", lambda: asyncio.get_running_loop().time()
    )
    monkeypatch.setattr("kvfence.wire.retries.FIRST_BACKOFF_SECONDS", FIRST_BACKOFF_SECONDS)
    return run
