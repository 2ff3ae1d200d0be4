"""Reads TOML files, and lays one table over another."""

import sys
from pathlib import Path
from typing import Any

from .._core.checks import InputError
from .encodings import decode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_BYTES = 1 << 20


def read_toml(path: Path) -> dict[str, Any]:
    """An `InputError` has the cause, and the caller adds the file's name."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the file ({error.strerror})") from None
    if len(data) > _MAX_BYTES:
        raise InputError("the file is over 1 MiB, so it is not a settings file")
    try:
        return tomllib.loads(decode(data))
    except UnicodeDecodeError as error:
        raise InputError(f"byte {error.start} is not valid text. Save the file as UTF-8") from None
    except RecursionError:
        raise InputError("not valid TOML: it is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"not valid TOML: {error}") from None


def merged(under: Any, over: Any) -> Any:
    """Tables are merged key by key. Of any other two values, `over` wins."""
    if isinstance(under, dict) and isinstance(over, dict):
        return under | {key: merged(under.get(key), value) for key, value in over.items()}
    return over
