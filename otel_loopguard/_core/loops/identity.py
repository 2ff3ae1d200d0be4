"""Whom a loop's work is for."""

from __future__ import annotations

from typing import NamedTuple

from ..quota import Quota


class Account(NamedTuple):
    """One key's share of a quota."""

    quota: Quota
    key: str
    """The value of the quota's attribute, or "" for the whole service."""


class Identity(NamedTuple):
    user_id: str | None = None
    conversation_id: str | None = None
    accounts: tuple[Account, ...] = ()


NOBODY = Identity()
