"""What a turn has seen, as hashes, and how each call compares with that."""

from msgspec import Struct

from .fingerprints import ContentPrint, ThoughtPrint
from .steps import Asked, Learnt, Novelty, Outcome
from .text import unknown_marks

# The first two are in bytes. The oldest hashes go, so that a long run never comes to know everything.
_KEYS, _RECENT, _REQUESTS, _RESULTS, _THOUGHTS = 1280, 256, 384, 512, 256
_FOLLOWED_CALLS = 8
_KEY_SIZE = 4
_FORM_REQUESTS = 3
_SAMPLED_MARKS = 8


class Followed(Struct, array_like=True, gc=False):
    """A recent request, and what it last brought."""

    name: str
    request_key: int
    request_words: int
    request_marks: str
    """A sample."""
    result_key: int
    frame_key: int
    progress_key: int
    amount: int
    lowest_amount: int
    is_repeat: bool
    """It had been asked before, and was no retry."""
    failures: int = 0
    """How often in a row it has failed in one way."""


class Seen(Struct, gc=False):
    """How a call compares with the earlier ones."""

    novelty: Novelty
    known: float
    """The share of its result that was seen before."""
    is_repeat: bool
    """Its request has had this result before."""
    last: Followed | None = None
    """The last call to its tool."""
    calls_since_last: int = 0
    same: Followed | None = None
    """The last call with its request."""
    is_in_range: bool = False
    """It is a click or the like at a place among those of recent ones, as opposed to going down a list."""
    fills_in_a_form: bool = False
    """Its request is as long as the last few, as in a grid of values. Rewordings differ in length."""
    follows_a_repeat: bool = False
    """A recent request to its tool had been made before, as those of a batch have not."""
    form_has_a_repeat: bool = False
    """That request was as long as this one."""
    overwritten_length: int = 0
    """If the call before wrote the same file whole, the most that was written to it in a row."""
    failures: int = 0


class Memory(Struct, array_like=True):
    keys: bytes = b""
    """Of requests, results, frames, replies, and of requests together with their results."""
    recent: bytes = b""
    """One key for each call since the last wait or compaction."""
    calls_since_news: int = 0
    requests: str = ""
    results: str = ""
    thoughts: str = ""
    followed: list[Followed] = []
    file: tuple[int, int] = (0, 0)
    """The file that the last call wrote whole, and the most that was written to it in a row."""
    places: tuple[int, int] | None = None
    """The least and the most `place` of any call."""

    def add_thought(self, thought: ThoughtPrint) -> tuple[float, int, bool]:
        """The share of its words that were seen before, how many were not, and whether it came before whole."""
        new = unknown_marks(thought.marks, self.thoughts)
        self.thoughts = (self.thoughts + new)[-_THOUGHTS:]
        return _known_share(thought.marks, new), len(new), self._add_key(thought.key)

    def add_call(self, name: str, call: ContentPrint) -> Seen:
        seen = self._add_hashes(call)
        if call.file_key and call.file_key == self.file[0]:
            seen.overwritten_length = self.file[1]
        self.file = call.file_key, max(seen.overwritten_length, call.request_length)
        if call.place is not None:
            least, most = self.places or (call.place, call.place)
            seen.is_in_range, self.places = least <= call.place <= most, (min(least, call.place), max(most, call.place))
        self._follow(name, call, seen)
        return seen

    def excuse_repeats(self) -> None:
        """After a wait or a compaction, it is right to ask everything once more."""
        self.recent = b""

    def forget_failures(self) -> None:
        for each in self.followed:
            each.failures = 0

    def _add_hashes(self, call: ContentPrint) -> Seen:
        both = (31 * call.request_key + call.result_key + 1) & 0xFFFFFFFF
        is_same_request, is_repeat = self._add_key(call.request_key), self._add_key(both)
        is_same_result, is_same_frame = self._add_key(call.result_key), self._add_key(call.frame_key ^ 1)
        new_asked = "" if is_same_request else unknown_marks(call.request_marks, self.requests)
        new_learnt = "" if is_same_result else unknown_marks(call.result_marks, self.results)
        learnt = Learnt.VARIED if is_same_frame else Learnt.NEW if new_learnt else Learnt.OLD
        key = both.to_bytes(_KEY_SIZE, "big")
        novelty = Novelty(
            Asked.SAME if is_same_request else Asked.NEW if new_asked else Asked.REWORDED,
            Learnt.SAME if is_same_result else learnt,
            _known_share(call.request_marks, new_asked),
            self.recent.count(key, max(0, len(self.recent) - _KEY_SIZE * self.calls_since_news)),
            self.recent.count(key),
        )
        self.requests = (self.requests + new_asked)[-_REQUESTS:]
        self.results = (self.results + new_learnt)[-_RESULTS:]
        self.recent, self.calls_since_news = (self.recent + key)[-_RECENT:], self.calls_since_news + 1
        return Seen(novelty, _known_share(call.result_marks, new_learnt) if new_learnt else 1.0, is_repeat)

    def _follow(self, name: str, call: ContentPrint, seen: Seen) -> None:
        """Compare the call with the recent ones to its tool, and put it among them."""
        as_long = 0
        for index, each in enumerate(self.followed):
            if each.name != name:
                continue
            seen.last, seen.calls_since_last = each, len(self.followed) - index
            as_long = as_long + 1 if each.request_words == call.request_words else 0
            seen.follows_a_repeat |= each.is_repeat
            seen.form_has_a_repeat |= each.is_repeat and as_long > 0
            if each.request_key == call.request_key:
                seen.same = each
        seen.fills_in_a_form = as_long >= _FORM_REQUESTS
        same, lowest_amount = seen.same, call.amount
        if same is not None:
            self.followed.remove(same)
            lowest_amount = min(lowest_amount, same.lowest_amount)
        if call.outcome is Outcome.FAILED:
            seen.failures = same.failures + 1 if same and same.result_key == call.result_key else 1
        request = call.request_key, call.request_words, call.request_marks[:_SAMPLED_MARKS]
        result = call.result_key, call.frame_key, call.progress_key, call.amount, lowest_amount
        is_repeat = seen.novelty.asked is Asked.SAME and call.outcome is not Outcome.TRANSIENT
        self.followed.append(Followed(name, *request, *result, is_repeat, seen.failures))
        del self.followed[:-_FOLLOWED_CALLS]

    def _add_key(self, key: int) -> bool:
        """Returns whether it was known."""
        packed = key.to_bytes(_KEY_SIZE, "big")
        is_known = packed in self.keys
        if not is_known:
            self.keys = (self.keys + packed)[-_KEYS:]
        return is_known


def _known_share(found: str, new: str) -> float:
    return 1 - len(new) / len(found) if found else 0.0
