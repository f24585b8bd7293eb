"""Writing a user's file so that a failed write leaves the earlier one whole."""

import errno
import os
import secrets
import shutil
from itertools import count
from pathlib import Path

from kvfence.errors import InputError

# The folder takes no new file, or the file is mounted by itself, as in a container.
_ONLY_IN_PLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)


class WriteError(InputError):
    def __init__(self, path: Path, error: OSError) -> None:
        super().__init__(f"cannot write {path}: {error.strerror or error}")


def write_file(path: Path, content: bytes) -> None:
    """Give `path` all of `content`, or leave it as it was. Its mode and any link to it stay."""
    try:
        if is_stream(path):
            path.write_bytes(content)
            return
        try:
            _replace(Path(os.path.realpath(path)), content)
        except OSError as error:
            if error.errno not in _ONLY_IN_PLACE or not path.is_file():
                raise
            _overwrite(path, content)
    except OSError as error:
        raise WriteError(path, error) from None


def is_stream(path: Path) -> bool:
    """Whether it is a device, a pipe or an open descriptor, none of which can be replaced."""
    descriptor = str(path.absolute()).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return descriptor or (path.exists() and not path.is_file())


def keep_copy(path: Path) -> Path:
    """Copy a file to the first free name of `NAME.1`, `NAME.2` and so on."""
    copy = free_name(path)
    try:
        shutil.copy2(path, copy)
    except OSError as error:
        copy.unlink(missing_ok=True)
        raise WriteError(copy, error) from None
    return copy


def free_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.{number}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _replace(target: Path, content: bytes) -> None:
    if exists := os.path.lexists(target):
        target.open("ab").close()  # a rename would ignore that the file is read-only
    draft = target.with_name(f".kvfence-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            if exists:
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        if draft.exists():
            draft.unlink()


def _overwrite(path: Path, content: bytes) -> None:
    """Write over the old bytes without freeing them, so that there is room to put them back."""

    def put(data: bytes) -> None:
        with path.open("r+b") as file:
            file.write(data)
            file.truncate()

    before = path.read_bytes()
    try:
        put(content)
    except BaseException:
        put(before)
        raise
