"""What a running set-up looks like from outside, whatever the engine."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from lab.errors import LabError


@dataclass(frozen=True)
class Deployment:
    url: str
    """Where clients send requests: the router, or without one the last node."""
    nodes: dict[str, str]
    """Each engine node's own URL, by role."""
    logs: Path
    """A folder with a `NAME.log` for each process. It outlives the set-up."""
    model: str
    """The model's name in requests."""


def log_folder(wanted: Path | str | None) -> Path:
    if wanted is None:
        return Path(tempfile.mkdtemp(prefix="kvfence-lab-"))
    folder = Path(wanted).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LabError(f"cannot keep logs in {folder}: {error.strerror}") from error
    return folder
