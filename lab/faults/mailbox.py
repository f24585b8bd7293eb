"""A folder through which a test orders faults in a running engine, and hears what happened."""

import json
import os
import time
from pathlib import Path
from typing import Any


class Mailbox:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or Path(os.environ["LAB_FAULTS"])

    def put(self, name: str, **content: Any) -> None:
        draft = self.folder / f".{name}.{os.getpid()}"
        draft.write_text(json.dumps(content))
        draft.rename(self.folder / name)

    def peek(self, name: str) -> dict[str, Any] | None:
        """The message, if there is one. It stays."""
        try:
            content: dict[str, Any] = json.loads((self.folder / name).read_text())
        except FileNotFoundError:
            return None
        return content

    def take(self, name: str) -> dict[str, Any] | None:
        """The message, if there is one. Only one process gets it."""
        taken = self.folder / f".{name}.{os.getpid()}.taken"
        try:
            (self.folder / name).rename(taken)
        except FileNotFoundError:
            return None
        content: dict[str, Any] = json.loads(taken.read_text())
        taken.unlink()
        return content

    def wait(self, name: str, seconds: float = 60) -> dict[str, Any]:
        deadline = time.monotonic() + seconds
        while (content := self.take(name)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"no message {name!r} in {seconds} s")
            time.sleep(0.01)
        return content
