"""Reads a TOML file as editors really save it."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from ._encodings import decode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_BYTES = 1 << 20


class TomlError(ValueError):
    """The message has the cause but not the file's name, which the caller adds."""


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise TomlError(f"cannot read the file ({error.strerror})") from None
    if len(data) > _MAX_BYTES:
        raise TomlError("the file is over 1 MiB, so it is not a settings file")
    try:
        return tomllib.loads(decode(data))
    except UnicodeDecodeError as error:
        raise TomlError(f"byte {error.start} is not valid text. Save the file as UTF-8") from None
    except RecursionError:
        raise TomlError("not valid TOML: it is nested too deeply") from None
    except ValueError as error:
        raise TomlError(f"not valid TOML: {error}") from None
