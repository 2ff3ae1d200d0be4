"""A tree as bytes, and back. Stores keep these, so a later release must still load them: give a new field a default."""

from __future__ import annotations

from operator import attrgetter
from typing import NamedTuple

from msgspec import Raw, Struct, msgpack

from ..decision import Excerpt
from ..judge.review import Opinion
from ..policy import Policy
from ..recent_text import RecentText
from ..state import Verdict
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


_PLAIN_FIELDS = _SavedRef.__struct_fields__[2:]
"""Those that are saved as they are."""
_plain_values = attrgetter(*_PLAIN_FIELDS)


class _Saved(Struct):
    refs: list[_SavedRef]
    """Each after the one around it. The tree, and `outer`, name one by its place in this list."""
    tree: Raw


class _LoopText(NamedTuple):
    text: RecentText
    started_ns: int
    verdict: Verdict
    words: tuple[Excerpt | None, Opinion | None]
    """They are about that verdict alone."""


class TreeText:
    """What saving leaves out: the text that this process has of a tree's loops, as it is at one moment."""

    def __init__(self, tree: LoopTree) -> None:
        self._loops: dict[str, _LoopText] = {}
        for loop_id, loop in tree.loops.items():
            text = loop.recent_text
            words = text.excerpt, text.opinion
            if text.steps or text.rounds or text.requests or any(words):
                self._loops[loop_id] = _LoopText(text.copy(), loop.state.started_ns, loop.announced, words)

    def add_to(self, later: LoopTree) -> None:
        """Give it to each loop of a later state of the tree, unless that has been reset or has begun a new turn."""
        for loop_id, (text, started_ns, verdict, words) in self._loops.items():
            loop = later.loops.get(loop_id)
            if loop is None or loop.state.started_ns != started_ns:
                continue
            if loop.recent_text.clearings == text.clearings:
                loop.recent_text = text.copy()
            if loop.announced == verdict:
                loop.recent_text.excerpt, loop.recent_text.opinion = words


def save_tree(tree: LoopTree) -> bytes:
    refs: list[_SavedRef] = []
    places: dict[LoopRef, int] = {}

    def place_of(ref: LoopRef) -> int:
        if ref not in places:
            outer = None if ref.outer is None else place_of(ref.outer)
            places[ref] = len(refs)
            refs.append(_SavedRef(ref.trace_id.to_bytes(16, "big"), outer, *_plain_values(ref)))
        return places[ref]

    def number_for(value: LoopRef | RecentText) -> int:
        return value.clearings if isinstance(value, RecentText) else place_of(value)

    return msgpack.encode(_Saved(refs, Raw(msgpack.encode(tree, enc_hook=number_for))))


def load_tree(data: bytes, policy: Policy) -> LoopTree:
    """`policy` is this process's. Raises `msgspec.DecodeError` for bytes that are no tree."""
    saved = msgpack.decode(data, type=_Saved)
    refs: list[LoopRef] = []
    for each in saved.refs:
        outer = None if each.outer is None else refs[each.outer]
        own = policy._for(each.name, outer.policy if outer and each.kind == "agent" else None)
        plain = {name: getattr(each, name) for name in _PLAIN_FIELDS}
        refs.append(LoopRef(trace_id=int.from_bytes(each.trace_id, "big"), policy=own, outer=outer, **plain))
        refs[-1].is_loaded = True

    def value_for(kind: type, number: int) -> LoopRef | RecentText:
        return RecentText(number) if kind is RecentText else refs[number]

    tree = msgpack.decode(saved.tree, type=LoopTree, dec_hook=value_for)
    tree.is_loaded = True
    return tree
