"""Tells the next item of a batch from the same request in other words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain, compress, count, islice, pairwise
from operator import ne

from ..steps import Asked
from ..text import has_digit, known_share, stems, words

_SHORTEST_ITEM = 3
_LONGEST_ITEM = 200
_SEARCHED_SOURCES = 6
_LONGEST_NUMBER = 9
_JITTER_SHARE = 0.1
_SMALLEST_COORDINATE = 50
_REWORDED_SHARE = 0.3
_MOST_NEW_WORDS = 8
_PHRASE_WORDS = 20
_OPTION_CONTEXT = 6


def compare_request(asked: list[str], before: Sequence[list[str]], sources: Iterable[str]) -> tuple[Asked, float]:
    """How a request's words differ from earlier ones, oldest first, and the share of them that those used.

    `sources` are the results that may have listed things for the agent to work through.
    """
    terms = set(asked)
    new = terms.difference(*before)
    overlap = 1 - len(new) / len(terms) if terms else 1.0
    if len(new) > _MOST_NEW_WORDS:
        return Asked.NEW, overlap
    if new and len(terms) <= _PHRASE_WORDS and (phrase := set(stems(terms))):
        overlap = known_share(phrase, stems(chain(*before)))
    item, replaced = _difference(asked, before[-1])
    if _is_listed(item, new, before, sources):
        return Asked.LISTED_ITEM, overlap
    if _works_down_a_list(asked, before):
        return Asked.NEXT_ITEM, overlap
    is_option = all(len(word) < _SHORTEST_ITEM and word.isascii() and word.isalpha() for word in new)
    if not new or (is_option and len(terms) > _OPTION_CONTEXT) or _only_jitters(asked, before):
        return Asked.REWORDED, 1.0
    fills_a_slot = bool(item and replaced) and set(item).isdisjoint(replaced) and item[0] in new
    # With several slots, all that two requests share is what they all share.
    fills_a_form = len(asked) == len(before[-1]) and all(
        word == other or word in new for word, other in zip(asked, before[-1], strict=True)
    )
    if fills_a_slot or fills_a_form or all(map(has_digit, new)):
        return Asked.NEXT_ITEM, overlap
    return Asked.REWORDED if overlap >= _REWORDED_SHARE else Asked.NEW, overlap


def _difference(first: list[str], second: list[str]) -> tuple[list[str], list[str]]:
    """What is left of each without their common start and end."""
    start = _common_start(first, second)
    first, second = first[start:], second[start:]
    end = _common_start(first[::-1], second[::-1])
    return first[: len(first) - end], second[: len(second) - end]


def _common_start(first: list[str], second: list[str]) -> int:
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def _works_down_a_list(asked: list[str], before: Sequence[list[str]]) -> bool:
    """Whether a long request is sent again and again, each time changed further down."""
    if len(asked) < _PHRASE_WORDS or len(before) == 1:
        return False
    places = [_common_start(earlier, later) for earlier, later in pairwise([*before[-4:], asked])]
    return all(earlier < later for earlier, later in pairwise(places))


def _is_listed(item: list[str], new: set[str], before: Sequence[list[str]], sources: Iterable[str]) -> bool:
    phrase = f" {' '.join(item)} "
    if not _SHORTEST_ITEM <= len(phrase.strip()) <= _LONGEST_ITEM:
        return False
    if not new and any(phrase in f" {' '.join(each)} " for each in before):
        return False
    # Among other changed words, a new one may be in a result by chance.
    is_mostly_new = 2 * sum(word in new for word in item) >= len(item)
    probe = max(new or item, key=lambda word: (len(word), word))
    for source in islice(sources, _SEARCHED_SOURCES):
        if probe in source.lower():
            listed = words(source)
            if phrase in f" {' '.join(listed)} " or (is_mostly_new and new.issubset(listed)):
                return True
    return False


def _only_jitters(asked: list[str], before: Sequence[list[str]]) -> bool:
    """Whether only coordinates differ, by a little, and in no one direction."""
    series = [each for each in (*before, asked) if len(each) == len(asked)]
    if len(before[-1]) != len(asked) or sum(map(str.isdecimal, asked)) < len("xy"):
        return False
    for column in zip(*series, strict=True):
        if column[-1] == column[-2]:
            continue
        if not all(word.isdecimal() and len(word) <= _LONGEST_NUMBER for word in column):
            return False
        numbers = [int(word) for word in column]
        changes = [later - earlier for earlier, later in pairwise(numbers)]
        is_near = numbers[-1] >= _SMALLEST_COORDINATE and abs(changes[-1]) <= _JITTER_SHARE * numbers[-1]
        if not is_near or (len(changes) > 2 and not min(changes) < 0 < max(changes)):
            return False
    return True
