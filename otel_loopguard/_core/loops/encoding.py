"""A tree as bytes, and back. Stores keep these, so a later release must still load them: give a new field a default."""

from __future__ import annotations

from typing import Any

from msgspec import Raw, Struct, msgpack

from ..policy import Policy
from ..recent_text import RecentText
from .reference import LoopKind, LoopRef
from .tree import LoopTree


class _SavedRef(Struct, omit_defaults=True):
    trace_id: bytes
    outer: int | None
    kind: LoopKind
    id: str
    started_ns: int
    name: str | None = None
    title: str = ""
    span_id: int | None = None
    target: float | None = None
    shares_budget: bool = False
    remote_parent: tuple[int, int] | None = None
    is_provisional: bool = False


class _Saved(Struct):
    refs: list[_SavedRef]
    """Each after the one around it. The tree, and `outer`, name one by its place in this list."""
    tree: Raw


def save_tree(tree: LoopTree) -> bytes:
    refs: list[_SavedRef] = []
    places: dict[LoopRef, int] = {}

    def place_of(ref: LoopRef) -> int:
        if ref not in places:
            outer = None if ref.outer is None else place_of(ref.outer)
            places[ref] = len(refs)
            refs.append(_SavedRef(ref.trace_id.to_bytes(16, "big"), outer, **_plain_fields(ref)))
        return places[ref]

    encoded = msgpack.encode(tree, enc_hook=lambda each: None if isinstance(each, RecentText) else place_of(each))
    return msgpack.encode(_Saved(refs, Raw(encoded)))


def load_tree(data: bytes, policy: Policy) -> LoopTree:
    """`policy` is this process's. Raises `msgspec.DecodeError` for bytes that are no tree."""
    saved = msgpack.decode(data, type=_Saved)
    refs: list[LoopRef] = []
    for each in saved.refs:
        outer = None if each.outer is None else refs[each.outer]
        own = policy._for(each.name, outer.policy if outer and each.kind == "agent" else None)
        trace_id = int.from_bytes(each.trace_id, "big")
        refs.append(LoopRef(trace_id=trace_id, policy=own, outer=outer, **_plain_fields(each)))
        refs[-1].is_loaded = True
    tree = msgpack.decode(saved.tree, type=LoopTree, dec_hook=lambda kind, at: kind() if at is None else refs[at])
    tree.is_loaded = True
    return tree


def _plain_fields(ref: LoopRef | _SavedRef) -> dict[str, Any]:
    """Those that are saved as they are."""
    return {name: getattr(ref, name) for name in _SavedRef.__struct_fields__[2:]}
