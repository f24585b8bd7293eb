"""What the settings of every section share: errors that name them, and paths."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvfence import text
from kvfence.errors import InputError


@contextmanager
def naming(setting: str) -> Iterator[None]:
    """Put the setting's name in front of any InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{text.printable(setting)}: {error}") from None


def resolve_path(setting: str, value: str | None, folder: Path) -> str | None:
    if value is None:
        return None
    if not value or not value.isprintable():
        raise InputError(
            f"{setting}: it is not a path (in TOML, put backslashes in 'single quotes')"
        )
    with suppress(RuntimeError):
        value = str(Path(value).expanduser())
    return str(folder / value)
