"""The operator's secret, from a variable or a file. No error shows it."""

from pathlib import Path

from kvfence import environment, text
from kvfence.errors import InputError
from kvfence.gateway.config.values import naming

MIN_SECRET = 16
MAX_SECRET = 4096


def read_secret(name: str, variable: str | None, file: str | None) -> bytes | None:
    if variable is not None and file is not None:
        raise InputError(f"set only one of {name}_env and {name}_file")
    if variable is None and file is None:
        return None
    with naming(f"{name}_env" if file is None else f"{name}_file"):
        value = environment.secret(str(variable)) if file is None else _secret_in(Path(file))
        if len(value) < MIN_SECRET:
            raise InputError(
                f"the secret is under {MIN_SECRET} characters. Make one with `openssl rand -hex 32`"
            )
    return value.encode()


def _secret_in(path: Path) -> str:
    try:
        with text.open_text(path) as file:
            value = file.read(MAX_SECRET + 1)
    except InputError as error:
        # The "path" may be the secret itself, pasted in the wrong place.
        raise InputError(str(error).replace(str(path), "the file")) from None
    if len(value) > MAX_SECRET or not (value.isascii() and value.strip().isprintable()):
        raise InputError(f"the file must be one line of at most {MAX_SECRET} ASCII characters")
    return value.strip()
