"""What a turn has seen, as hashes, and how each call compares with that."""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct

from .fingerprints import CallPrint, ContentPrint, ThoughtPrint
from .hints import ToolKind
from .history import Grade
from .steps import Asked, Learnt, Novelty, Outcome
from .text import unknown_marks

# The first two are in bytes. The oldest hashes go, so that a long run never comes to know everything.
_KEYS, _RECENT, _REQUESTS, _RESULTS, _THOUGHTS = 1280, 256, 384, 512, 256
_FOLLOWED_REQUESTS = 8
_KEY_SIZE = 4
_PASSAGE_SIZE = 100
_MOSTLY, _NEARLY_ALL = 0.6, 0.9
_CALLS_FOR_A_SEARCH = 3
_FORM_REQUESTS = 3


class Compared(NamedTuple):
    grade: Grade
    novelty: Novelty
    stale_result: float
    failures: int
    """How often in a row the request has failed in this way."""
    is_poll: bool
    """It reads as the status of one of several jobs."""


class _Followed(Struct, array_like=True, gc=False):
    """A recent request, and what it last brought."""

    name: str
    request_key: int
    result_key: int
    frame_key: int
    request_words: int
    failures: int
    amount: int
    lowest_amount: int


class Memory(Struct, array_like=True):
    keys: bytes = b""
    """Of requests, results, frames, replies, and of requests together with their results."""
    recent: bytes = b""
    """One key for each call since the last wait or compaction."""
    calls_since_news: int = 0
    requests: str = ""
    results: str = ""
    thoughts: str = ""
    followed: list[_Followed] = []
    futile_searches: int = 0
    """Rewritten queries that brought old passages, and the short calls between them, which may do the rewriting."""
    file: tuple[int, int] = (0, 0)
    """The file that the last call wrote whole, and the most that was written to it in a row."""

    def add_thought(self, thought: ThoughtPrint) -> tuple[float, int, bool]:
        """The share of its words that were seen before, how many were not, and whether it came before whole."""
        new = unknown_marks(thought.marks, self.thoughts)
        self.thoughts = (self.thoughts + new)[-_THOUGHTS:]
        return _known_share(thought.marks, new), len(new), self._add_key(thought.key)

    def add_call(self, call: CallPrint, content: ContentPrint) -> Compared:
        novelty, stale_result, is_repeat = self._compare(content)
        last = self._last_call(call.name)
        if is_repeat:
            grade = Grade.FUTILE if novelty.times else Grade.PATIENT
        elif novelty.asked is Asked.SAME:
            grade = self._grade_change(call, content, novelty.learnt, stale_result)
        else:
            grade = self._grade_request(call, content, novelty, stale_result)
        if grade is Grade.FUTILE and (content.kind is ToolKind.PAUSES or content.outcome is Outcome.TRANSIENT):
            grade = Grade.STALE
        if content.is_query and grade is Grade.FUTILE:
            if last is not None and last.request_key != content.request_key:
                self.futile_searches += min(_CALLS_FOR_A_SEARCH, len(self.followed) - self.followed.index(last))
        elif grade is Grade.NEW and (content.kind is not ToolKind.UNKNOWN or content.size > _PASSAGE_SIZE):
            self.futile_searches = 0
        longest = self.file[1] if self.file[0] == content.file_key else 0
        self.file = content.file_key, max(longest, call.arguments_length)
        is_alike = novelty.learnt is not Learnt.NEW
        is_poll = content.is_status or (last is not None and last.frame_key == content.frame_key and content.size > 0)
        is_poll = is_poll and not content.has_failed and content.outcome is Outcome.OK
        return Compared(grade, novelty, 1.0 if is_alike else stale_result, self._follow(call.name, content), is_poll)

    def excuse_repeats(self) -> None:
        """After a wait or a compaction, it is right to ask everything once more."""
        self.recent = b""

    def forget_counts(self) -> None:
        self.futile_searches = 0
        for each in self.followed:
            each.failures = 0

    def _compare(self, content: ContentPrint) -> tuple[Novelty, float, bool]:
        """Also the share of the result that was seen before, and whether this request has had it before."""
        both = (31 * content.request_key + content.result_key + 1) & 0xFFFFFFFF
        is_same_request, is_repeat = self._add_key(content.request_key), self._add_key(both)
        is_same_result, is_same_frame = self._add_key(content.result_key), self._add_key(content.frame_key ^ 1)
        new_asked = "" if is_same_request else unknown_marks(content.request_marks, self.requests)
        new_learnt = "" if is_same_result else unknown_marks(content.result_marks, self.results)
        learnt = Learnt.VARIED if is_same_frame else Learnt.NEW if new_learnt else Learnt.OLD
        key = both.to_bytes(_KEY_SIZE, "big")
        novelty = Novelty(
            Asked.SAME if is_same_request else Asked.NEW if new_asked else Asked.REWORDED,
            Learnt.SAME if is_same_result else learnt,
            _known_share(content.request_marks, new_asked),
            self.recent.count(key, max(0, len(self.recent) - _KEY_SIZE * self.calls_since_news)),
            self.recent.count(key),
        )
        self.requests = (self.requests + new_asked)[-_REQUESTS:]
        self.results = (self.results + new_learnt)[-_RESULTS:]
        self.recent, self.calls_since_news = (self.recent + key)[-_RECENT:], self.calls_since_news + 1
        return novelty, _known_share(content.result_marks, new_learnt) if new_learnt else 1.0, is_repeat

    def _grade_change(self, call: CallPrint, content: ContentPrint, learnt: Learnt, known: float) -> Grade:
        """For an earlier request that has brought another result, of which the share `known` was seen before."""
        same, last = self._same_request(content), self._last_call(call.name)
        if same is not None and content.amount < same.lowest_amount:
            return Grade.NEW
        if learnt is Learnt.SAME:
            return Grade.FUTILE
        if content.shows_progress:
            return Grade.NEW
        if learnt is Learnt.VARIED:
            # A number that goes up by one may be progress. If it does so whatever was asked, it only counts the calls.
            if last is not None and last is not same and content.amount == last.amount + 1:
                return Grade.FUTILE
            has_other_numbers = same is not None and content.amount != same.amount
            if content.has_failed or (has_other_numbers and (content.size < _PASSAGE_SIZE or known >= 0.5)):
                return Grade.STALE
        if known == 1 and (content.is_query or content.is_prose):
            return Grade.STALE
        return Grade.ALIKE if known >= _MOSTLY else Grade.NEW

    def _grade_request(self, call: CallPrint, content: ContentPrint, novelty: Novelty, known: float) -> Grade:
        """For a request that was not made before."""
        is_reworded, is_alike = novelty.asked is Asked.REWORDED, novelty.learnt is not Learnt.NEW
        if content.has_failed:
            if not is_alike:
                return Grade.STALE if known >= _MOSTLY else Grade.NEW
            return Grade.STALE if content.outcome is Outcome.NOTHING and not is_reworded else Grade.FUTILE
        if content.file_key and content.file_key == self.file[0]:
            is_rewritten = call.arguments_length <= self.file[1] and novelty.overlap >= _MOSTLY
            return Grade.FUTILE if is_rewritten else Grade.NEW
        is_answer = content.size >= _PASSAGE_SIZE and not content.is_write
        if is_answer and known == 1 and self._reads_again(call, content, novelty.learnt):
            return Grade.FUTILE
        if is_reworded and is_alike and not self._fills_in_a_form(call, content):
            tells_nothing = known == 1 or content.is_write or content.outcome is Outcome.NOTHING
            return Grade.FUTILE if content.is_prose and tells_nothing else Grade.STALE
        is_empty = is_alike and content.outcome is Outcome.NOTHING
        return Grade.ALIKE if is_empty or (is_answer and known >= (_MOSTLY if is_alike else _NEARLY_ALL)) else Grade.NEW

    def _reads_again(self, call: CallPrint, content: ContentPrint, learnt: Learnt) -> bool:
        """Whether an old result is something read before, as opposed to a receipt or a record like the last."""
        if content.kind is ToolKind.NAVIGATES:
            last = self._last_call(call.name)
            return last is not None and last.result_key != content.result_key and learnt is Learnt.SAME
        is_query = content.is_query and content.outcome is Outcome.OK
        return is_query or (content.is_document and learnt is Learnt.OLD)

    def _fills_in_a_form(self, call: CallPrint, content: ContentPrint) -> bool:
        """Rewordings differ in length, where requests from one template, as in a grid of values, do not."""
        lengths = [each.request_words for each in self.followed if each.name == call.name][-_FORM_REQUESTS:]
        return lengths == [content.request_words] * _FORM_REQUESTS

    def _same_request(self, content: ContentPrint) -> _Followed | None:
        for each in self.followed:
            if each.request_key == content.request_key:
                return each
        return None

    def _last_call(self, name: str) -> _Followed | None:
        for each in reversed(self.followed):
            if each.name == name:
                return each
        return None

    def _follow(self, name: str, content: ContentPrint) -> int:
        """Returns how often in a row the request has now failed in this way."""
        keys, amount = (content.request_key, content.result_key, content.frame_key), content.amount
        latest = _Followed(name, *keys, content.request_words, 0, amount, amount)
        if (same := self._same_request(content)) is not None:
            self.followed.remove(same)
            latest.lowest_amount = min(latest.amount, same.lowest_amount)
        if content.outcome is Outcome.FAILED:
            latest.failures = same.failures + 1 if same and same.result_key == content.result_key else 1
        self.followed = [*self.followed[1 - _FOLLOWED_REQUESTS :], latest]
        return latest.failures

    def _add_key(self, key: int) -> bool:
        """Returns whether it was known."""
        packed = key.to_bytes(_KEY_SIZE, "big")
        is_known = packed in self.keys
        if not is_known:
            self.keys = (self.keys + packed)[-_KEYS:]
        return is_known


def _known_share(found: str, new: str) -> float:
    return 1 - len(new) / len(found) if found else 0.0
