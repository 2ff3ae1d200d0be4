"""Judges what a call asked and learnt, by comparing it with the calls before it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from ..hints import ToolKind, is_a_write_statement, mentions_trouble, says_still_running, tool_kind
from ..steps import Asked, Learnt, Novelty, Outcome
from ..text import has_digit, is_content_word, words
from .comparable import NEW, Comparable
from .requests import compare_request
from .results import find_identical, find_same, grade_change, has_new_words, has_same_frame, movement_of, recombines
from .values import Movement

_RECENT_CALLS = 8
"""How far back a call is compared with those that asked for something else."""
# Enough to see a trend, or a toggle between a few states.
_COMPARED_RESULTS = 5
_RESULTS_IN_A_TREND = 3
_SHORT_RESULT = 400
_SHORTEST_OLD_CONTENT = 100
_ANSWER_WORDS = 10
_LONGEST_ACKNOWLEDGEMENT = 300
_JOB_WORDS = 4
_LONG_REQUEST = 60
_MANY_LINES = 10
_ACKNOWLEDGED = Novelty(Asked.NEW, Learnt.SAME, is_verbatim=True)
_ITEMS = (Asked.NEXT_ITEM, Asked.LISTED_ITEM)


@dataclass(slots=True)
class Since:
    """The steps from which repeats are counted."""

    progress: int = 0
    """The latest that got somewhere, or waited."""
    pause: int = 0
    """The latest that waited, or came with a much smaller context. Reading things again is then in order."""


def judge_call(
    latest: Comparable, past: Sequence[Comparable], lines: int, new_lines: int, since: Since
) -> tuple[Novelty, Comparable | None]:
    """The call's novelty, and the earlier call whose result it has had again, if any.

    Its result has so many different `lines`, of which the turn has not seen `new_lines`.
    """
    kind, key = tool_kind(latest.name), latest.request_key
    size = len(latest.result)
    is_long = size >= _SHORTEST_OLD_CONTENT and not latest.unread_key
    if own := [each for each in past if each.request_key == key]:
        return _judge_repeat(latest, own, past, kind, since, is_old=is_long and not new_lines)
    # One line of many may be new: a heading that says which part this is.
    is_old, is_note = is_long and new_lines <= (lines >= _MANY_LINES), kind is ToolKind.NOTES
    is_plainly_new = size > _SHORT_RESULT and new_lines > max(3, lines // 2)
    peers = [] if is_plainly_new else _peers(latest, past)
    if not (peers or is_old or is_note):
        return NEW, None
    if not is_note and _is_plainly_a_change(latest, peers, kind):
        same = find_identical(latest, peers)
        return _ACKNOWLEDGED if same else NEW, same
    asked, overlap = _against_other_requests(latest, peers or _of_same_tool(latest, past), past)
    learnt, same = _against_other_results(latest, peers, asked, overlap)
    if learnt is Learnt.NEW and is_old and not (new_lines and asked is Asked.NEW):
        learnt = Learnt.OLD
    if learnt is Learnt.NEW and not is_note:
        return NEW, None
    is_answer = _is_answer(latest, kind, asked, same)
    if same and kind is ToolKind.UNKNOWN and latest.result and asked is Asked.REWORDED and overlap == 1:
        # Three times running with nothing new asked, and nothing done in between: that is no batch of changes.
        is_answer |= [each.result_key for each in past[-2:]] == [same.result_key] * 2
    is_verbatim = _is_verbatim(latest, same)
    return Novelty(asked, learnt, overlap, is_verbatim=is_verbatim, is_answer=is_answer, is_note=is_note), same


def _judge_repeat(
    latest: Comparable, own: list[Comparable], past: Sequence[Comparable], kind: ToolKind, since: Since, *, is_old: bool
) -> tuple[Novelty, Comparable | None]:
    """For a request that the calls in `own` have made before."""
    learnt, same = _against_own_results(latest, own, past)
    if learnt is Learnt.NEW and is_old:
        learnt = Learnt.OLD
    if learnt is Learnt.NEW:
        return Novelty(Asked.SAME, is_note=kind is ToolKind.NOTES), None
    result_key = same.result_key if same else None
    made_at = [each.step_index for each in own if each.result_key == result_key]
    novelty = Novelty(
        Asked.SAME,
        learnt,
        overlap=1.0,
        repeats=len(made_at) - bisect_left(made_at, since.progress),
        times=len(made_at) - bisect_left(made_at, since.pause),
        is_verbatim=_is_verbatim(latest, same),
        is_answer=_is_answer(latest, kind, Asked.SAME, same),
        is_note=kind is ToolKind.NOTES,
        is_poll=_is_poll(latest, kind, result_key, past),
    )
    return novelty, same


def _against_own_results(
    latest: Comparable, earlier: list[Comparable], past: Sequence[Comparable]
) -> tuple[Learnt, Comparable | None]:
    if same := find_identical(latest, earlier):
        return Learnt.SAME, same
    wanted, of_tool = earlier[-_COMPARED_RESULTS:], _of_same_tool(latest, past)
    earlier = [each for each in wanted if each.size]
    if not earlier:
        return Learnt.NEW, None
    if has_new_words(latest, earlier):
        return Learnt.VARIED if recombines(latest, of_tool) else Learnt.NEW, None
    if same := find_same(latest, earlier):
        return Learnt.SAME, same
    learnt = grade_change(latest, earlier)
    # A good result may be about a port, a line or a count of tries. A failure rarely is.
    if latest.has_failed and learnt is not Learnt.NEW and has_same_frame(latest, earlier[-1]):
        return Learnt.SAME, earlier[-1]
    if learnt is Learnt.NEW and not has_same_frame(latest, earlier[-1]) and recombines(latest, of_tool):
        return Learnt.VARIED, None
    # With so few of the results still kept, a trend cannot be told from jitter.
    is_unsure = learnt is Learnt.VARIED and len(earlier) < min(len(wanted), _RESULTS_IN_A_TREND)
    return Learnt.RISING if is_unsure else learnt, None


def _peers(latest: Comparable, past: Sequence[Comparable]) -> list[Comparable]:
    """The recent calls that may have had this result, though they asked for something else."""
    key, size, name, is_failure = latest.text_key, len(latest.result), latest.name, latest.has_failed or latest.is_error
    peers = [
        each
        for each in past[-_RECENT_CALLS:]
        if each.size
        and (
            each.text_key == key
            or (
                each.outcome is latest.outcome
                and (each.name == name or is_failure)
                and size <= 2 * len(each.result) <= 4 * size
            )
        )
    ]
    if not peers or find_identical(latest, peers):
        return peers
    # Good results that are only alike are worth a closer look when they follow one another.
    if latest.outcome is Outcome.OK and _of_same_tool(latest, past)[-1:] != peers[-1:]:
        return []
    return [] if has_new_words(latest, peers[-_COMPARED_RESULTS:]) else peers


def _is_plainly_a_change(latest: Comparable, peers: list[Comparable], kind: ToolKind) -> bool:
    """Whether a long request with new words in it has only been acknowledged."""
    request, result = latest.request, latest.result
    if latest.outcome is not Outcome.OK or len(request) <= max(_LONG_REQUEST, len(result)):
        return False
    new = set(latest.request_words).difference(*[each.request_words for each in peers])
    return any(map(is_content_word, new)) and not _is_answer(latest, kind, Asked.NEW, find_identical(latest, peers))


def _against_other_requests(
    latest: Comparable, peers: list[Comparable], past: Sequence[Comparable]
) -> tuple[Asked, float]:
    if not peers:
        return Asked.NEW, 0.0
    if _only_renews_a_reference(latest, peers[-1], past):
        return Asked.REWORDED, 1.0
    first, name = peers[0].step_index, latest.name
    sources = (
        each.result
        for each in reversed(past)
        if each.size and each.outcome is Outcome.OK and (each.step_index < first or each.name != name)
    )
    asked, overlap = compare_request(latest.request_words, [each.request_words for each in peers], sources)
    # The list itself may by now have left the history.
    if asked in (Asked.NEXT_ITEM, Asked.NEW) and all(each.novelty.asked is Asked.LISTED_ITEM for each in peers[-3:]):
        return Asked.LISTED_ITEM, overlap
    return asked, overlap


def _only_renews_a_reference(latest: Comparable, peer: Comparable, past: Sequence[Comparable]) -> bool:
    """Whether all that is new in the request is a value that changed on a page that otherwise did not."""
    page, recent = past[-1], past[-_RECENT_CALLS:-1]
    is_unchanged = page.novelty.learnt in (Learnt.SAME, Learnt.VARIED)
    if not is_unchanged or len(page.result) < _SHORTEST_OLD_CONTENT:
        return False
    new = set(latest.request_words).difference(peer.request_words)
    if not new or not all(map(has_digit, new)) or not new <= page.result_words:
        return False
    return all(new.isdisjoint(each.result_words) for each in recent)


def _against_other_results(
    latest: Comparable, peers: list[Comparable], asked: Asked, overlap: float
) -> tuple[Learnt, Comparable | None]:
    """For a request that has not been made before."""
    # Items of a batch may well have two or three answers between them, so for those only the last one counts.
    is_retry = asked is Asked.REWORDED or latest.has_failed
    peers = peers[-_COMPARED_RESULTS:] if is_retry else peers[-1:]
    if same := find_identical(latest, peers) or find_same(latest, peers):
        return Learnt.SAME, same
    if not peers:
        return Learnt.NEW, None
    if has_same_frame(latest, peers[-1]) and not latest.has_failed:
        may_vary = is_retry or len(latest.result_words) >= _ANSWER_WORDS
        is_varied = may_vary and movement_of(latest, peers) <= _most_noise(latest, asked, overlap)
    else:
        is_varied = is_retry and grade_change(latest, peers) is Learnt.VARIED
    return Learnt.VARIED if is_varied else Learnt.NEW, None


def _most_noise(latest: Comparable, asked: Asked, overlap: float) -> Movement:
    """Another request may well get another number, so few movements of a value can be taken for noise."""
    if asked is Asked.REWORDED and overlap == 1 and len(latest.request) > 2 * _LONG_REQUEST:
        return Movement.JITTER  # the same script over again
    is_a_hit = tool_kind(latest.name) is ToolKind.SEARCHES and len(latest.result_words) >= _ANSWER_WORDS
    return Movement.SCORE if is_a_hit else Movement.COUNTER


def _is_answer(latest: Comparable, kind: ToolKind, asked: Asked, same: Comparable | None) -> bool:
    """An acknowledgement is short, beside the change that it acknowledges."""
    request, result = latest.request, latest.result
    if kind in (ToolKind.READS, ToolKind.SEARCHES) and not is_a_write_statement(request):
        return True
    if kind is ToolKind.NOTES:
        return False
    if mentions_trouble(result[:_SHORT_RESULT].lower()):
        return True
    if len(result) > _LONGEST_ACKNOWLEDGEMENT and len(request) > _LONG_REQUEST and _is_verbatim(latest, same):
        return True
    if kind is ToolKind.WRITES and asked is not Asked.REWORDED:
        return False
    return result.isdecimal() or (len(result) > len(request) and len(words(result[:_SHORT_RESULT])) >= _ANSWER_WORDS)


def _is_poll(latest: Comparable, kind: ToolKind, result_key: int | None, past: Sequence[Comparable]) -> bool:
    is_short = len(latest.result) <= _SHORT_RESULT
    if latest.outcome is not Outcome.OK or not is_short or kind in (ToolKind.WRITES, ToolKind.SEARCHES):
        return False
    calls = [each for each in past if each.name == latest.name]
    if kind is not ToolKind.WAITS:
        calls = [each for each in calls if each.result_key == result_key]
        names_a_job = len(latest.request_words) <= _JOB_WORDS or says_still_running(latest.result)
        if not names_a_job or not any(each.novelty.asked in _ITEMS for each in calls):
            return False
    return any(each.request_key != latest.request_key for each in calls)


def _is_verbatim(latest: Comparable, same: Comparable | None) -> bool:
    return same is not None and same.text_key == latest.text_key


def _of_same_tool(latest: Comparable, past: Sequence[Comparable]) -> list[Comparable]:
    return [each for each in past[-_RECENT_CALLS:] if each.size and each.name == latest.name]
