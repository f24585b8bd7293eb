import os

import pytest


@pytest.fixture(autouse=True)
def board_folder(tmp_path, monkeypatch):
    """A board for each test, and none of the caller's own settings."""
    for name in [name for name in os.environ if name.startswith("KVFENCE_GUARD")]:
        monkeypatch.delenv(name)
    folder = tmp_path / "board"
    folder.mkdir()
    monkeypatch.setenv("_KVFENCE_BOARD", str(folder))
    return folder
