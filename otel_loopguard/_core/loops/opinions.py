"""The rules by which a loop puts a question to the judge, and takes its opinion."""

from ..decision import Action
from ..judge.review import Review
from .blind_spots import BlindSpot
from .change import Change
from .events import OpinionWanted
from .facts import OpinionGiven
from .loop import Loop

_CALLS_USED_UP = BlindSpot(
    "no_opinion", "A loop has used up the judge's max_calls_per_loop, so the rules go on alone. Raise it."
)


def ask_if_due(change: Change, loop: Loop) -> None:
    judge, review = loop.ref.policy.judge, open_review(loop)
    if judge is None or review is None or not review.is_due or judge.max_calls_per_loop == 0:
        return
    if any(not finding.is_doubtful for _, finding in loop.assemble().detection.findings):
        return  # sure evidence needs no opinion
    if any(each.state.verdict.is_stopped for each in map(change.tree.own, loop.ref.outwards()) if each):
        return
    if judge.max_calls_per_loop is not None and loop.questions >= judge.max_calls_per_loop:
        loop.note(_CALLS_USED_UP, change.fact.time_ns, change.events)
        return
    loop.questions += 1
    review.ask(loop.questions)
    change.events.append(OpinionWanted(loop.ref, change.fact.time_ns, loop.questions))


def take_opinion(change: Change, fact: OpinionGiven) -> None:
    loop, judge = change.tree.own(fact.loop), fact.loop.policy.judge
    if loop is not None and fact.failure is not None:
        loop.note(fact.failure, fact.time_ns, change.events)
    if loop is None or judge is None or (review := open_review(loop)) is None or review.question != fact.number:
        return
    review.take(fact.opinion, judge)
    loop.recent_text.opinion = None if judge.record_words or review.finding is None else fact.opinion
    if review.cleared_until > review.moment:
        detection = loop.assemble().detection
        detection.findings = [each for each in detection.findings if not each[1].is_doubtful]
    loop.take_steps()


def open_review(loop: Loop) -> Review | None:
    """That of the current turn, unless the loop is over or stopped. A joined loop may just be between requests."""
    is_running = (loop.is_open or loop.ref.kind == "joined") and loop.verdict().action is not Action.STOP
    return loop.assembler.detection.review if loop.assembler and is_running else None
