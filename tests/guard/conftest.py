import os
import threading
from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def board_folder(tmp_path, monkeypatch):
    """A counters for each test, and none of the caller's own settings."""
    for name in [name for name in os.environ if name.startswith("KVFENCE_GUARD")]:
        monkeypatch.delenv(name)
    folder = tmp_path / "counters"
    folder.mkdir()
    monkeypatch.setenv("_KVFENCE_COUNTERS", str(folder))
    return folder


@pytest.fixture
def exits(monkeypatch):
    """The exits that a drained node has set a timer for. None of them happens."""
    started = []

    def timer(*arguments):
        return SimpleNamespace(start=lambda: started.append(arguments))

    monkeypatch.setattr(threading, "Timer", timer)
    return started
