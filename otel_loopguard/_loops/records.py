"""Declares the plain data that every span makes: facts and events.

Only the type checker freezes them. A frozen dataclass takes ten times as long to make, and a named tuple twice as long.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from typing_extensions import dataclass_transform

_Record = TypeVar("_Record")


@dataclass_transform(frozen_default=True)
def record(kind: type[_Record]) -> type[_Record]:
    return dataclass(slots=True)(kind)


@dataclass_transform(frozen_default=True, kw_only_default=True)
def keyword_record(kind: type[_Record]) -> type[_Record]:
    return dataclass(slots=True, kw_only=True)(kind)
