"""The security controls that findings bear on. The list is in controls.toml."""

from functools import cache

import msgspec

from kvfence.catalog import read_data


class ControlMatrix(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str  # with its version
    publisher: str
    titles: dict[str, str]  # by the control's id
    order: dict[str, list[str]]


@cache
def control_matrix() -> ControlMatrix:
    return msgspec.convert(read_data("controls.toml"), ControlMatrix)
