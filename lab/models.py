"""Which model an engine serves: a tiny one, a trained one from the hub, or a folder."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lab import hub, tiny
from lab.errors import LabError

VARIABLE = "KVFENCE_LAB_MODEL"
TRAINED = "smollm2"
# In order of preference. Some mirrors of the hub have only the base model.
TRAINED_SOURCES = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M")
CHOICES = f"{', '.join([TRAINED, *tiny.FAMILIES])}, a hub's OWNER/NAME, or a folder"

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class NoTrainedModel(LabError):
    """The lab's own trained model is not in the cache, and cannot be downloaded."""


@dataclass(frozen=True)
class Model:
    """A model whose files are on this machine."""

    name: str
    """The setting that chose it, which is also its name in requests."""
    folder: Path


def default() -> str:
    return os.environ.get(VARIABLE) or TRAINED


def fetch(name: str | None = None) -> Model:
    """Return the model `name`, or the default one, building or downloading it if need be."""
    name = default() if name is None else name
    if name in tiny.FAMILIES:
        return Model(name, tiny.build(name))
    if name == TRAINED:
        try:
            return Model(name, _first_to_be_had(name, TRAINED_SOURCES))
        except LabError as error:
            raise NoTrainedModel(f"no trained model: {error}") from error
    if name and os.path.isdir(folder := Path(name).absolute()):  # noqa: PTH112 (never raises)
        if not (folder / "config.json").is_file():
            raise LabError(f"{folder} is not a model's folder: it has no config.json")
        return Model(name, folder)
    if HUB_NAME.fullmatch(name):
        return Model(name, _first_to_be_had(name, [name]))
    raise LabError(f"unknown model {name!r}: choose {CHOICES}")


def _first_to_be_had(name: str, sources: Sequence[str]) -> Path:
    if cached := next(filter(hub.is_cached, sources), None):
        return hub.download(cached)
    hub.require_reachable(f"python -m lab fetch {name}")
    failures = []
    for source in sources:
        try:
            return hub.download(source)
        except LabError as error:
            failures.append(f"cannot download {source}: {error}")
    raise LabError("\n".join(failures))
