"""Tells whether a result says anything that the results of like calls did not. Those are given oldest first."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Sequence

from ..steps import Learnt
from ..text import has_digit, is_content_word, lines, words
from .comparable import Comparable
from .values import Movement, movement

_MOST_VARIED_WORDS = 3
_WORDS_FOR_EACH_VARIED = 4
_MOST_VARIED_LINES = 2
_SENTENCE_WORDS = 40
_WORDS_IN_A_NAME = 2
_MOST_NAME_WORDS = 6
_HEX_LETTERS = "abcdef"
_LEARNT = {
    Movement.NOISE: Learnt.VARIED,
    Movement.COUNTER: Learnt.VARIED,
    Movement.SCORE: Learnt.VARIED,
    Movement.JITTER: Learnt.VARIED,
    Movement.RISING: Learnt.RISING,
    Movement.PROGRESS: Learnt.NEW,
}


def has_new_words(latest: Comparable, earlier: Sequence[Comparable]) -> bool:
    """Whether the result has more new words than a generated name or a turn of phrase would bring."""
    allowed = min(_MOST_VARIED_WORDS, len(latest.result_words) // _WORDS_FOR_EACH_VARIED)
    new = latest.result_words.difference(*[each.result_words for each in earlier], latest.request_words)
    if len(new) <= allowed:
        return False
    new = {word for word in new if is_content_word(word)}
    return len(new) > allowed and (len(new) > 2 * _MOST_VARIED_WORDS or len(new - latest.call_words) > allowed)


def recombines(latest: Comparable, others: Sequence[Comparable]) -> bool:
    """Whether a sentence or two are put together from the words of other results, as the one before was."""
    said = latest.result_words
    if not _SENTENCE_WORDS // 4 <= len(said) <= _SENTENCE_WORDS or len(_frame_lines(latest)) > _MOST_VARIED_LINES:
        return False
    is_known = not said.difference(*[each.result_words for each in others])
    return is_known and others[-1].novelty.learnt is not Learnt.NEW


def find_identical(latest: Comparable, earlier: Sequence[Comparable]) -> Comparable | None:
    for each in reversed(earlier):
        if each.text_key == latest.text_key:
            return each
    return None


def find_same(latest: Comparable, earlier: Sequence[Comparable]) -> Comparable | None:
    """The last result that differs only in times, ids and echoes of the request."""
    for index in reversed(range(len(earlier))):
        is_tried = index + 1 < len(earlier) and earlier[index].result == earlier[index + 1].result
        if not is_tried and has_same_frame(latest, earlier[index]):
            moved = movement_of(latest, earlier[: index + 1])
            if moved is Movement.NOISE:
                return earlier[index]
            if moved >= Movement.RISING:
                break
    return None


def has_same_frame(latest: Comparable, other: Comparable) -> bool:
    """Whether two results are the same but for their values, and their echoes of the requests."""
    if latest.unread_key != other.unread_key:
        return False
    # One changed word that cannot be part of an id settles it.
    changed = {word for word in latest.result_words ^ other.result_words if word.isalpha() and word.strip(_HEX_LETTERS)}
    # Marks count too: a move on a board changes no word.
    if not changed and latest.frame.split() == other.frame.split():
        return True
    if latest.request_key == other.request_key:
        return False
    if len(changed.difference(latest.request_words, other.request_words)) > _MOST_NAME_WORDS:
        return False
    echoes = _echoes(latest, other)
    if not changed <= echoes:
        return False
    before, now = (words(each.frame) for each in (other, latest))
    before, now = ([word for word in each if word not in echoes and not has_digit(word)] for each in (before, now))
    return before == now and bool(now)


def movement_of(latest: Comparable, earlier: Sequence[Comparable], *, is_rearranged: bool = False) -> Movement:
    before = earlier[-1]
    if not latest.values and has_digit(latest.result):
        new_lines = lines(latest.result).keys() - lines(before.result)
        return Movement.RISING if len(new_lines) <= _MOST_VARIED_LINES else Movement.PROGRESS
    is_same_request = latest.request_key == earlier[-1].request_key
    echoes = set(() if is_same_request else latest.request_words)
    series, steps_apart = [each.values for each in (*earlier, latest)], latest.step_index - earlier[-1].step_index
    return movement(series, echoes, steps_apart, is_rearranged=is_rearranged)


def grade_change(latest: Comparable, earlier: Sequence[Comparable]) -> Learnt:
    """For a result that is not the same as any, and has few new words or none."""
    if latest.unread_key != earlier[-1].unread_key:
        # Too long to follow its values, so one that has changed may be progress.
        return Learnt.RISING if latest.unread_frame_key == earlier[-1].unread_frame_key else Learnt.NEW
    if has_same_frame(latest, earlier[-1]):
        return _LEARNT[movement_of(latest, earlier)]
    if not _only_varies(latest, earlier):
        return Learnt.NEW
    learnt = _LEARNT[movement_of(latest, earlier, is_rearranged=True)]
    return Learnt.RISING if learnt is Learnt.VARIED and _names_one_new_thing(latest, earlier) else learnt


def _names_one_new_thing(latest: Comparable, earlier: Sequence[Comparable]) -> bool:
    """Whether all that changed is a plain new word. A generated name is joined from parts, or comes with an id."""
    before, now = set(earlier[-1].result.split()), set(latest.result.split())
    added = [piece.strip(string.punctuation) for piece in now - before]
    if not added or max(len(added), len(before - now)) > _WORDS_IN_A_NAME:
        return False
    is_plain = all(piece.isalpha() and piece[1:] == piece[1:].lower() for piece in added)
    return is_plain and bool(
        latest.result_words.difference(*[each.result_words for each in earlier], latest.call_words)
    )


def _frame_lines(call: Comparable) -> set[str]:
    return {line.strip(" \t[]{}") for line in call.frame.replace("},", "\n").splitlines()}


def _echoes(first: Comparable, second: Comparable) -> set[str]:
    """The words in which two calls differ, and those of any argument that a result quotes whole."""
    echoes = first.call_words ^ second.call_words
    for each in (first, second):
        quoted = [line for line in each.request.splitlines() if line in each.result]
        echoes.update(words(" ".join(quoted)))
    return echoes


def _only_varies(latest: Comparable, earlier: Sequence[Comparable]) -> bool:
    """Whether the changes come and go. One that stays, such as a tick or a line added to a log, is progress."""
    new_lines = _frame_lines(latest).difference(*map(_frame_lines, earlier))
    if not new_lines:
        return True
    if len(earlier) == 1 or (
        len(new_lines) > _MOST_VARIED_LINES and not latest.result_words <= earlier[-1].result_words
    ):
        return False
    sequences = [[word for word in words(each.result) if not has_digit(word)] for each in (*earlier[-2:], latest)]
    oldest, before, now = map(Counter, sequences)
    if now == before:
        # The same words in another order are a shuffle. In the same order, it is marks that have moved.
        return sequences[-1] != sequences[-2]
    if len(new_lines) > _MOST_VARIED_LINES:
        return False
    added_last_time = before - oldest
    if (before - now) & added_last_time:
        return True
    is_reworded = now.total() <= _SENTENCE_WORDS and not (now - before) & added_last_time
    return is_reworded and (
        bool(before - now) or latest.result_words <= set().union(*[e.result_words for e in earlier])
    )
