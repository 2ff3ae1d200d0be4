"""How little a call brought, given how it compares with the turn so far. docs/detectors.md has these rules in words."""

from .fingerprints import ContentPrint
from .hints import ToolKind
from .history import Grade
from .memory import Seen
from .steps import Asked, Learnt, Outcome
from .text import unknown_marks

PASSAGE_SIZE = 100
"""A shorter result may be a mere receipt."""
_HALF, _MOSTLY, _ALL_BUT_AN_ID, _NEARLY_ALL = 0.5, 0.6, 0.75, 0.9


def grade_call(call: ContentPrint, seen: Seen) -> Grade:
    if seen.is_repeat:
        grade = Grade.FUTILE if seen.novelty.times else Grade.PATIENT
    elif seen.novelty.asked is Asked.SAME and _has_progressed(call, seen):
        grade = Grade.NEW
    elif call.has_failed:
        grade = _grade_failure(call, seen)
    elif seen.novelty.asked is Asked.SAME:
        grade = _grade_change(call, seen)
    else:
        grade = _grade_new_request(call, seen)
    may_be_waiting = call.kind is ToolKind.PAUSES or call.outcome is Outcome.TRANSIENT
    return min(grade, Grade.STALE) if may_be_waiting else grade


def is_poll(call: ContentPrint, seen: Seen) -> bool:
    """Whether it reads as the status of one of several jobs."""
    if call.has_failed or call.outcome is not Outcome.OK:
        return False
    return call.is_status or (seen.last is not None and seen.last.frame_key == call.frame_key and call.size > 0)


def _has_progressed(call: ContentPrint, seen: Seen) -> bool:
    if seen.same is None:
        return call.progress_key != 0 and seen.novelty.learnt is not Learnt.SAME
    return call.amount < seen.same.lowest_amount or call.progress_key not in (0, seen.same.progress_key)


def _grade_failure(call: ContentPrint, seen: Seen) -> Grade:
    asked, learnt = seen.novelty[:2]
    if learnt is Learnt.NEW:
        return Grade.STALE if seen.known >= _MOSTLY else Grade.NEW
    is_data = seen.known < _ALL_BUT_AN_ID and seen.last is not None and seen.last.amount != call.amount
    may_be_an_answer = asked is Asked.NEW and (call.outcome is Outcome.NOTHING or is_data)
    return Grade.STALE if may_be_an_answer else Grade.FUTILE


def _grade_change(call: ContentPrint, seen: Seen) -> Grade:
    """For an earlier request that has brought another result."""
    learnt, same = seen.novelty.learnt, seen.same
    if learnt is Learnt.SAME:
        return Grade.FUTILE
    is_renumbered = same.frame_key == call.frame_key and same.amount != call.amount if same else learnt is Learnt.VARIED
    if is_renumbered and (call.size < PASSAGE_SIZE or seen.known >= _HALF):
        return Grade.STALE
    if seen.known < _MOSTLY:
        return Grade.NEW
    return Grade.STALE if call.is_query or call.is_prose else Grade.ALIKE


def _grade_new_request(call: ContentPrint, seen: Seen) -> Grade:
    """It is work, unless it only rewords an earlier one, or clicks about on a known page."""
    novelty, known = seen.novelty, seen.known
    if seen.overwritten_length:
        is_rewritten = call.request_length <= seen.overwritten_length and novelty.overlap >= _MOSTLY
        return Grade.FUTILE if is_rewritten else Grade.NEW
    is_alike, is_empty = novelty.learnt is not Learnt.NEW, call.outcome is Outcome.NOTHING
    is_answer = call.size >= PASSAGE_SIZE and not call.is_write
    is_search = is_answer and call.is_query and not is_empty
    is_rewritten_search = is_search and novelty.overlap >= _HALF
    if is_answer and known == 1:
        # The very same text for another question may be a stock answer, such as "nothing matches".
        is_like_the_others = seen.follows_a_repeat or (is_rewritten_search and not seen.fills_in_a_form)
        if (is_search and (novelty.learnt is not Learnt.SAME or is_like_the_others)) or _reads_again(call, seen):
            return Grade.FUTILE
    is_reworded = is_rewritten_search or (novelty.asked is Asked.REWORDED and _stays_on_its_subject(call, seen))
    if is_reworded and (seen.form_has_a_repeat or not seen.fills_in_a_form):
        if is_alike and call.is_prose and not seen.fills_in_a_form and (known == 1 or call.is_write or is_empty):
            return Grade.FUTILE
        if is_alike or (known >= _MOSTLY and (call.is_prose or is_search)):
            return Grade.STALE
    if is_answer and known == 1 and seen.is_in_range:
        return Grade.STALE
    looks_alike = (is_alike and is_empty) or (is_answer and known >= (_MOSTLY if is_alike else _NEARLY_ALL))
    return Grade.ALIKE if looks_alike else Grade.NEW


def _stays_on_its_subject(call: ContentPrint, seen: Seen) -> bool:
    """The items of a batch may all be made of known words too, but one has little in common with the last."""
    last = seen.last.request_marks if seen.last else ""
    return seen.follows_a_repeat or len(unknown_marks(last, call.request_marks)) <= _HALF * len(last)


def _reads_again(call: ContentPrint, seen: Seen) -> bool:
    """Whether an old result is a page or passage read before, as opposed to a receipt or a record like the last."""
    if call.kind is ToolKind.NAVIGATES:
        return seen.novelty.learnt is Learnt.SAME and seen.last is not None and seen.last.result_key != call.result_key
    return call.is_document and seen.novelty.learnt is Learnt.OLD
