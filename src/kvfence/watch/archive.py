"""A folder that holds a watch's latest histories, and its latest failing one."""

import hashlib
import os
import re
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from kvfence.audit.history import History, HistoryFile
from kvfence.errors import InputError
from kvfence.watch.state import RunOutcome

_NAME = re.compile(r"watch-(\d{8}T\d{6}\.\d{6}Z-[a-z]+)-([0-9a-f]{16})\.jsonl")


class Archive:
    """The history files. Each name ends in a digest of the endpoint, its stem and its content.

    So a restarted watch knows its own files from a copy, an edited one or another endpoint's.
    """

    def __init__(self, folder: Path, keep: int, url: str) -> None:
        self._folder, self._keep, self._url = folder, keep, url
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._paths = sorted(filter(self._is_own, folder.iterdir()))
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            why = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"cannot keep histories in {folder}: {why}") from None

    def add(self, history: History, outcome: RunOutcome, now: float) -> None:
        try:
            stem = f"{datetime.fromtimestamp(now, UTC):%Y%m%dT%H%M%S.%f}Z-{outcome}"
            self._paths.append(self._write(history, stem))
            self._prune()
        except OSError as error:
            raise InputError(f"cannot keep histories in {self._folder}: {error.strerror}") from None

    def _write(self, history: History, stem: str) -> Path:
        descriptor, name = tempfile.mkstemp(".part", ".watch-", self._folder)
        os.close(descriptor)
        part = Path(name)
        file = HistoryFile(part)
        try:
            file.finish(history)
            if history.unsaved:
                raise history.unsaved
            return part.replace(self._folder / f"watch-{stem}-{self._digest(stem, part)}.jsonl")
        finally:
            file.close()
            part.unlink(missing_ok=True)

    def _prune(self) -> None:
        failing = [path for path in self._paths if f"Z-{RunOutcome.FAIL}-" in path.name]
        kept = {*self._paths[-self._keep :], *failing[-1:]}
        old = [path for path in self._paths if path not in kept]
        self._paths = [path for path in self._paths if path in kept]
        for path in filter(self._is_own, old):
            path.unlink(missing_ok=True)

    def _is_own(self, path: Path) -> bool:
        match = _NAME.fullmatch(path.name)
        if not match or path.is_symlink() or not path.is_file():
            return False
        try:
            return self._digest(match[1], path) == match[2]
        except OSError:
            return False

    def _digest(self, stem: str, path: Path) -> str:
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        return hashlib.sha256(f"{self._url} {stem} {content}".encode()).hexdigest()[:16]
