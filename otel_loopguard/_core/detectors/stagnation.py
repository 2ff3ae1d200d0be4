"""Research rounds that, by their own account, add nothing."""

from dataclasses import dataclass

from ..checks import check_escalation, check_number
from ..decision import Finding, Reason
from ..history import History, RoundRecord
from ..text import unknown_marks


@dataclass(frozen=True, slots=True, kw_only=True)
class Stagnation:
    """Reads `loopguard.finding`, `loopguard.confidence` and `loopguard.progress`.

    A report of progress clears all doubt. Where findings and confidence disagree, it warns but does not stop.
    """

    warn_after: int = 2
    """Stagnant rounds in a row."""
    stop_after: int = 4
    overlap: float = 0.7
    """The share of a finding's words that one earlier finding must have for it to be old news."""
    confidence_spread: float = 0.05
    """Confidence has levelled off while it stays within this range."""

    def __post_init__(self) -> None:
        check_escalation(self)
        check_number(self, "overlap", above=0, most=1)
        check_number(self, "confidence_spread", above=0)

    @property
    def _rounds_needed(self) -> int:
        return 2 * self.stop_after

    def __call__(self, history: History, /) -> Finding | None:
        rounds = history._rounds
        if not rounds or rounds[-1].progress:
            return None
        idle, overlapping, level = _no_progress(rounds), self._overlapping(rounds), self._level(rounds)
        streaks = {"no_progress": idle, "overlapping_findings": overlapping, "level_confidence": level}
        pattern, count = max(streaks.items(), key=lambda item: item[1] or 0)
        if not count or count < self.warn_after:
            return None
        agreed = min((streak for streak in (overlapping, level) if streak is not None), default=0)
        return Finding(
            reason=Reason.STAGNATION,
            message=_MESSAGES[pattern].format(count=count),
            advice=(
                f"The last {count} rounds added nothing. Follow a different line of enquiry, or write up what you have."
            ),
            evidence={"pattern": pattern, "rounds": count},
            may_stop=max(idle, agreed) >= self.stop_after,
        )

    def _overlapping(self, rounds: list[RoundRecord]) -> int | None:
        findings = [(each.marks, each.progress) for each in rounds if each.marks]
        if not findings:
            return None
        count = 0
        while findings:
            newest, progress = findings.pop()
            shares = (1 - len(unknown_marks(newest, earlier)) / len(newest) for earlier, _ in findings)
            if progress or not any(share > self.overlap for share in shares):
                break
            count += 1
        return count

    def _level(self, rounds: list[RoundRecord]) -> int | None:
        values: list[float] = []
        for round_ in reversed(rounds):
            if round_.confidence is None:
                continue
            values.append(round_.confidence)
            if max(values) - min(values) >= self.confidence_spread - 1e-9:
                return len(values) - 2
            if round_.progress:
                break
        return len(values) - 1 if values else None


def _no_progress(rounds: list[RoundRecord]) -> int:
    reports = [round_.progress for round_ in reversed(rounds) if round_.progress is not None]
    return reports.index(True) if True in reports else len(reports)


_MESSAGES = {
    "no_progress": "{count} rounds in a row reported no progress.",
    "overlapping_findings": "{count} findings in a row repeated earlier ones.",
    "level_confidence": "Confidence has not moved for {count} rounds.",
}
