"""Claims on calls, as a log holds them. They count in the order in which the server got them, so all agree who won."""

from __future__ import annotations

from typing import Any

from ..._loops.claims import ClaimKey, Claims
from .entries import ROOT, Entry

MAX_CLAIMS_IN_A_LOG = 512


def claim_name(key: ClaimKey) -> str:
    """The loop and the hash of the call."""
    tree, loop_id = key.address
    is_root = loop_id == (tree if isinstance(tree, str) else f"{tree:032x}")
    return f"{ROOT if is_root else loop_id}/{key.call}"


class LoggedClaims:
    """An entry's data is a claim's name, and either a limit to claim under or what became of the call."""

    def __init__(self) -> None:
        self._claims: dict[str, Claims] = {}
        self._refused: dict[str, None] = {}

    def add(self, entry: Entry) -> None:
        name, limit_or_event = entry.data
        claims = self._claims.pop(name, Claims())
        if isinstance(limit_or_event, str):
            claims = claims.after(entry.data[1])
        elif claims.in_use < limit_or_event:
            claims = claims._replace(claimed=claims.claimed + 1)
        else:
            _keep(self._refused, entry.id, None)
        _keep(self._claims, name, claims)

    def was_refused(self, entry_id: str) -> bool:
        return entry_id in self._refused

    def forget(self, loop_id: str) -> None:
        self._claims = {name: each for name, each in self._claims.items() if not name.startswith(f"{loop_id}/")}

    def copy(self) -> LoggedClaims:
        other = LoggedClaims()
        other._claims, other._refused = self._claims.copy(), self._refused.copy()
        return other

    def to_checkpoint(self) -> dict[str, Claims]:
        return self._claims.copy()

    def merge(self, saved: dict[str, Any]) -> None:
        """Every count only rises, so the highest is the latest."""
        for name, counts in saved.items():
            _keep(self._claims, name, Claims(*map(max, counts, self._claims.get(name, Claims()))))


def _keep(table: dict[str, Any], name: str, value: object) -> None:
    table[name] = value
    if len(table) > MAX_CLAIMS_IN_A_LOG:
        del table[next(iter(table))]
