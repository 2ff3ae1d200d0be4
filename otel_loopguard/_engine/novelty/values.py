"""Tells progress from noise, by how the values in a result move from one repeat to the next."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum, IntEnum, auto
from itertools import islice, pairwise
from typing import NamedTuple

from ..hints import counts_work, labels_a_cost, labels_a_counter, labels_an_id
from ..text import has_digit

_VALUE = re.compile(
    r"""(?<![A-Za-z0-9])(?![A-Za-z]*[^A-Za-z\d-])(?=[A-Za-z]{0,64}\d|[a-f]{8}-)(?:
        (?P<date>\d{4}[-/.]\d\d[-/.]\d\d|\d\d[./]\d\d[./]\d{4})
            (?P<time>[Tt\ _]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?:[Zz]|[+-]\d\d:?\d\d)?)?
      | (?P<clock>\d{1,3}:\d\d(?::\d\d)?)(?:[.,]\d+)?(?![\d:])
      | (?P<duration>(?:\d{1,9}(?:\.\d{1,12})?\ ?(?:[nuµm]?s|[hm]|secs?|seconds?|mins?|minutes?)(?![A-Za-z])){1,3})
      | (?P<uuid>[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12})
      | (?P<number>\d{1,3}(?:,\d{3}){1,5}(?!\d)|\d{1,20}(?:\.\d{1,20})?)(?=[A-Za-z]{0,3}(?![A-Za-z0-9]))
      | (?P<name>[A-Za-z]*\d[A-Za-z0-9]*)
    )""",
    re.VERBOSE,
)
_OF = re.compile(r" ?\w{0,8} ?[/\uff0f] ?|(?: \w+){1,3} |[^\x00-\x7f]{1,4}")
_FIELD = re.compile(r"""["']?[,;]?\s*["']?[\w-]+["']?\ ?[:=]\ ?["']?""")
_N_OF_N = re.compile(
    r"([0-9](?<![\d./:-]\d)\d{0,2})(?: ?/ ?|(?: [^\W\d]{1,4}){1,2} |[^\x00-\x7f]{1,4})(\d{1,3})(?![\d/]|[.:]\d)"
)
_LONGEST_PLAN = 100
_FEWEST_DROPS = 2
_WHOLE_NUMBER = re.compile(r"[0-9]{1,12}")
_FROM_A_DIGIT = re.compile(r"[0-9][0-9A-Za-z.,:-]*")
_DIGITS = re.compile(r"\d+")
_AMOUNT = re.compile(r"([\d.]+) ?(\D+)")
_SECONDS = {"h": 3600, "m": 60, "min": 60, "mins": 60, "minute": 60, "minutes": 60}
_SHORTEST_ID = 6
_LABEL_LENGTH = 32
_UNIT_LENGTH = 12
# A value is heading somewhere only if, at its pace, it gets there within this many more calls.
_HORIZON = 500
_COUNTER_STEP = 2
_FEW_VALUES = 3
_MOST_VALUES = 600
_MOST_FOLLOWED = 40


class _Shape(Enum):
    TIME = auto()
    DATE = auto()
    DURATION = auto()
    MEASURED = auto()
    """An id, or a duration finer than anyone would count down in."""
    NAME = auto()
    """Letters and a few digits, such as e12 or v3."""
    NUMBER = auto()


class Movement(IntEnum):
    """What the change in a value says. The greatest speaks for the result."""

    NOISE = 0
    COUNTER = 1
    SCORE = 2
    """Jitter in a number between 0 and 1."""
    JITTER = 3
    RISING = 4
    PROGRESS = 5


class _Value(NamedTuple):
    text: str
    shape: _Shape
    amount: float
    before: str
    after: str


Values = dict[tuple[str, str, int], _Value]
"""The values of a text, by slot. A slot is known by the characters around it."""


def read_values(text: str) -> Values:
    """Empty when there are too many to follow."""
    text = "\n".join(filter(has_digit, text.splitlines()))  # the pattern is slow to scan prose with
    found = list(islice(_VALUE.finditer(text), _MOST_VALUES + 1))
    if len(found) > _MOST_VALUES:
        return {}
    starts = [*map(re.Match.start, found), len(text)]
    values: Values = {}
    seen: dict[tuple[str, str], int] = {}
    after = text[: starts[0]]
    for match, next_start in zip(found, starts[1:], strict=True):
        before, after = after, text[match.end() : next_start]
        left, right = place = before.rstrip()[-4:], after.lstrip()[:3]
        times = seen[place] = seen.get(place, 0) + 1
        values[left, right, times] = _Value(match[0], *_read(match), before[-_LABEL_LENGTH:], after[:_UNIT_LENGTH])
    return values


def movement(series: list[Values], echoes: set[str], steps_apart: int, *, is_rearranged: bool) -> Movement:
    """How the last text's values have moved. `echoes` are the words of its request, which say nothing."""
    latest, before = series[-1], series[-2]
    changed = [slot for slot, value in latest.items() if slot not in before or before[slot].text != value.text]
    changed = [slot for slot in changed if not _is_noise(latest[slot], echoes)]
    if is_rearranged:
        # A value that was there before has only moved, as a rank does.
        added = Counter(each.text for each in latest.values()) - Counter(each.text for each in before.values())
        changed = [slot for slot in changed if latest[slot].text in added]
    del changed[_MOST_FOLLOWED // 2 : -_MOST_FOLLOWED // 2]
    slots = list(latest)
    places = {slot: index for index, slot in enumerate(slots)}
    beside = [slots[max(0, places[slot] - 1) : places[slot] + 2] for slot in changed]
    constants = [[latest[e] for e in each if e in before and before[e].text == latest[e].text] for each in beside]
    tracks = [[each[slot] for each in series if slot in each] for slot in changed]
    # The more values move, the longer one must hold its course for that not to be chance.
    fewest_points = 2 if len(changed) == 1 else 3 if len(changed) <= _FEW_VALUES else 4
    fewest_points += is_rearranged
    movements = [_movement(*each, fewest_points, steps_apart) for each in zip(tracks, constants, strict=True)]
    leaps = [
        track[-1].amount - track[-2].amount if len(track) > 1 else track[-1].amount
        for track, moved in zip(tracks, movements, strict=True)
        if moved >= Movement.JITTER and _has_leapt(track)
    ]
    if len(set(leaps)) > _FEW_VALUES:  # so many different numbers are data
        return Movement.PROGRESS
    if len(latest) > len(before) and all(slot not in before for slot in changed):  # numbered lines were added
        movements += [Movement.RISING for slot in changed if latest[slot].shape is _Shape.NUMBER]
    return max(movements, default=Movement.NOISE)


def without_values(text: str) -> str:
    """The text with a 0 for each word that has a digit in it."""
    # Backwards as well, because a pattern that starts on a digit lets the engine skip prose.
    return _FROM_A_DIGIT.sub("0", _FROM_A_DIGIT.sub("0", text)[::-1])[::-1]


def counts_in(text: str) -> list[list[int]]:
    """Each "n of N". Some languages put N first."""
    pairs = [sorted(map(int, pair)) for pair in _N_OF_N.findall(text)]
    return [pair for pair in pairs if pair[1] <= _LONGEST_PLAN]


def counts_off(text: str, earlier: Sequence[str], counts: Sequence[list[int]]) -> bool:
    """Whether the text has an "n of N" that has moved on from `counts`, or ends a steady countdown."""
    if any(n > max((m for m, other in counts if other == total), default=n) for n, total in counts_in(text)):
        return True
    if len(earlier) < _FEWEST_DROPS:
        return False
    series = [_WHOLE_NUMBER.findall(each) for each in (*earlier[-_FEWEST_DROPS:], text)]
    columns = (map(int, column) for column in zip(*series, strict=False))
    return any(a - b == b - c > 0 and c <= (b - c) * _LONGEST_PLAN for a, b, c in columns)


def _is_noise(value: _Value, echoes: set[str]) -> bool:
    if value.shape is _Shape.MEASURED or value.text.lower() in echoes or labels_an_id(value.before):
        return True
    return not value.text.isalnum() and echoes.issuperset(_DIGITS.findall(value.text))


def _has_leapt(track: list[_Value]) -> bool:
    latest = track[-1]
    if latest.shape not in (_Shape.NUMBER, _Shape.DATE):
        return False
    change = abs(latest.amount - track[-2].amount) if len(track) > 1 else latest.amount
    return change > max(latest.amount / 10, 10)


def _movement(track: list[_Value], constants: list[_Value], fewest_points: int, steps_apart: int) -> Movement:
    value = track[-1]
    if value.shape is _Shape.NAME:
        return Movement.COUNTER
    is_time = value.shape in (_Shape.TIME, _Shape.DURATION)
    is_cost = is_time or labels_a_cost(value.before)
    aimless = Movement.NOISE if is_cost else Movement.SCORE if 0 < value.amount < 1 else Movement.JITTER
    changes = [later.amount - earlier.amount for earlier, later in pairwise(track)]
    if not changes or not changes[-1] or min(changes) < 0 < max(changes):
        return aimless
    change = changes[-1]
    if not is_cost and (value.shape is _Shape.DATE or _nears_a_bound(value, change, constants)):
        return Movement.PROGRESS
    is_counter = abs(change) <= _COUNTER_STEP * steps_apart and not counts_work(value.before + value.after)
    if change > 0 and is_cost:
        return Movement.NOISE
    if len(track) < max(fewest_points, 3 if is_cost or is_counter or change > 0 else 2):
        # A time that has fallen once may be a countdown.
        return Movement.COUNTER if is_time or (is_counter and not is_cost) else aimless
    if change < 0 and (value.shape is _Shape.TIME or value.amount <= -change * _HORIZON):
        return Movement.PROGRESS
    return Movement.COUNTER if is_counter or labels_a_counter(value.before) else Movement.RISING


def _nears_a_bound(value: _Value, change: float, constants: list[_Value]) -> bool:
    """Whether the value is a percentage, or the n of an "n of N" in any language."""
    if value.shape is not _Shape.NUMBER or change < 0:
        return False
    if value.after.lstrip().startswith(("%", "\uff05")):
        return True
    neighbours = (
        other
        for other in constants
        if other.shape is _Shape.NUMBER
        and (_adjoins(value, other, _OF) or _adjoins(value, other, _FIELD) or _adjoins(other, value, _FIELD))
        and not (labels_an_id(other.before) or labels_a_cost(other.before))
    )
    return any(0 <= other.amount - value.amount <= change * _HORIZON for other in neighbours)


def _adjoins(first: _Value, second: _Value, joint: re.Pattern[str]) -> bool:
    return second.before[:_UNIT_LENGTH] == first.after and joint.fullmatch(second.before) is not None


def _read(match: re.Match[str]) -> tuple[_Shape, float]:
    text = match[0]
    if match["number"]:
        return _Shape.NUMBER, float(text.replace(",", ""))
    if match["duration"]:
        if "." in text or text.endswith(("ms", "ns", "us", "µs")):
            return _Shape.MEASURED, 0
        return _Shape.DURATION, sum(int(amount) * _SECONDS.get(unit, 1) for amount, unit in _AMOUNT.findall(text))
    if match["uuid"] or (match["name"] and len(text) >= _SHORTEST_ID):
        return _Shape.MEASURED, 0
    if match["name"]:
        return _Shape.NAME, 0
    fields = _DIGITS.findall(text)[:6]
    if match["date"] and len(fields[0]) < len("yyyy"):
        fields[:3] = reversed(fields[:3])
    # Only the order of two amounts matters, so every field may count as a hundred of the next.
    amount = float("".join(field.zfill(2) for field in fields))
    return (_Shape.TIME if match["time"] or match["clock"] else _Shape.DATE), amount
