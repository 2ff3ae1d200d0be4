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
    """It is work, unless it only rewords an earlier one, or goes over a known text again."""
    if seen.overwritten_length:
        is_rewritten = call.request_length <= seen.overwritten_length and seen.novelty.overlap >= _MOSTLY
        return Grade.FUTILE if is_rewritten else Grade.NEW
    is_answer = call.size >= PASSAGE_SIZE and not call.is_write
    is_search = is_answer and call.is_query and call.outcome is not Outcome.NOTHING
    is_known_answer = is_answer and seen.known == 1
    if is_known_answer and ((is_search and not _may_be_a_stock_answer(seen)) or _reads_again(call, seen)):
        return Grade.FUTILE
    if grade := _grade_rewording(call, seen, is_search=is_search):
        return grade
    if is_known_answer and seen.is_in_range:
        return Grade.STALE
    if seen.novelty.learnt is Learnt.NEW:
        return Grade.ALIKE if is_answer and seen.known >= _NEARLY_ALL else Grade.NEW
    return Grade.ALIKE if call.outcome is Outcome.NOTHING or (is_answer and seen.known >= _MOSTLY) else Grade.NEW


def _may_be_a_stock_answer(seen: Seen) -> bool:
    """As "nothing matches" is: the very same text, for a search that is no rewriting of the others."""
    is_rewritten = seen.novelty.overlap >= _HALF and not seen.fills_in_a_form
    return seen.novelty.learnt is Learnt.SAME and not (seen.follows_a_repeat or is_rewritten)


def _grade_rewording(call: ContentPrint, seen: Seen, *, is_search: bool) -> Grade | None:
    """None for a request that is no rewording, or that has brought enough."""
    novelty = seen.novelty
    has_no_new_word = novelty.asked is Asked.REWORDED and _stays_on_its_subject(call, seen)
    is_batch = seen.fills_in_a_form and not seen.form_has_a_repeat
    if is_batch or not (has_no_new_word or (is_search and novelty.overlap >= _HALF)):
        return None
    if novelty.learnt is Learnt.NEW:
        return Grade.STALE if seen.known >= _MOSTLY and (call.is_prose or is_search) else None
    learns_nothing = seen.known == 1 or call.is_write or call.outcome is Outcome.NOTHING
    return Grade.FUTILE if learns_nothing and call.is_prose and not seen.fills_in_a_form else Grade.STALE


def _stays_on_its_subject(call: ContentPrint, seen: Seen) -> bool:
    """The items of a batch may all be made of known words too, but one has little in common with the last."""
    last = seen.last.request_marks if seen.last else ""
    return seen.follows_a_repeat or len(unknown_marks(last, call.request_marks)) <= _HALF * len(last)


def _reads_again(call: ContentPrint, seen: Seen) -> bool:
    """Whether an old result is a page or passage read before, as opposed to a receipt or a record like the last."""
    if call.kind is ToolKind.NAVIGATES:
        return seen.novelty.learnt is Learnt.SAME and seen.last is not None and seen.last.result_key != call.result_key
    return call.is_document and seen.novelty.learnt is Learnt.OLD
