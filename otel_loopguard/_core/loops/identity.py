"""Whom a loop's work is for."""

from typing import NamedTuple

from ..quota import Quota


class Account(NamedTuple):
    """One key's share of a quota."""

    quota: Quota
    key: str
    """The value of the quota's attribute, or "" for the whole service."""

    @property
    def balance_key(self) -> tuple[str, str, str | None]:
        """The same for a loop's quota and the processor's of one name, which are two limits on one balance."""
        return self.quota.label, self.key, self.quota.window


class Identity(NamedTuple):
    user_id: str | None = None
    conversation_id: str | None = None
    accounts: tuple[Account, ...] = ()


NOBODY = Identity()
