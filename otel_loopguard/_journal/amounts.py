"""Amounts that are added up: what a loop used, and how its iterations or steps went."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .format import Record

_MAX_WORKERS = 100
_MAX_RESTARTS = 50
_OTHER_WORKERS = "(other workers)"
_COST_DIGITS = 12


class Amounts(NamedTuple):
    tokens: int = 0
    dollars: float = 0.0
    priced: int = 0
    """Above 0 when some of the cost is known. It is a count, so that `minus` undoes `plus`."""
    steps: int = 0
    iterations: int = 0

    @property
    def cost_usd(self) -> float | None:
        """None is a cost that is not known, which is not the same as nothing."""
        return round(self.dollars, _COST_DIGITS) if self.priced else None

    def plus(self, other: Amounts) -> Amounts:
        return self if other is NOTHING else Amounts._make(map(operator.add, self, other))

    def minus(self, other: Amounts) -> Amounts:
        return self if other is NOTHING else Amounts._make(map(operator.sub, self, other))

    def or_more(self, other: Amounts) -> Amounts:
        """The larger of each amount, for two counts of the same work that may each miss some of it."""
        if self is NOTHING or other is NOTHING:
            return other if self is NOTHING else self
        return Amounts._make([mine if mine > its else its for mine, its in zip(self, other)])  # noqa: B905

    def beyond(self, other: Amounts) -> Amounts:
        """What this has more than the other."""
        return Amounts(priced=self.priced).or_more(self.minus(other))


NOTHING = Amounts()


def usage_of(record: Record, steps: int = 0) -> Amounts:
    """Of a step or an iteration."""
    return Amounts(record.tokens, record.cost_usd or 0.0, int(record.cost_usd is not None), steps)


def totals_of(record: Record) -> Amounts:
    """What the guard had counted, at a decision or at the end."""
    cost = record.total_cost_usd
    return Amounts(record.total_tokens, cost or 0.0, int(cost is not None), record.total_steps, record.total_iterations)


@dataclass(slots=True)
class Counts:
    count: int = 0
    successes: int = 0
    failures: int = 0
    timeouts: int = 0
    tokens: int = 0
    dollars: float = 0.0
    priced: int = 0

    @property
    def usage(self) -> Amounts:
        return Amounts(self.tokens, self.dollars, self.priced) if self.tokens or self.priced else NOTHING

    def count_in(self, record: Record) -> None:
        self.count += 1
        status = record.status
        if status == "success" or status == "completed":
            self.successes += 1
        elif status == "failed":
            self.failures += 1
        elif status == "timeout":
            self.timeouts += 1
        self.tokens += record.tokens
        if record.cost_usd is not None:
            self.dollars += record.cost_usd
            self.priced = 1

    def pack(self) -> list[Any]:
        return [self.count, self.successes, self.failures, self.timeouts, self.tokens, self.dollars, self.priced]


@dataclass(slots=True)
class Work(Counts):
    """A loop's iterations, or its steps. They are numbered through, though the guard's own count may start again."""

    last_number: int = 0
    number_offset: int = 0
    """What to add to the guard's latest number to get the one used here."""
    restarts: list[int] = field(default_factory=list)
    """The numbers at which the guard's count started again: after a reset, or in another process."""
    workers: dict[str, Counts] = field(default_factory=dict)
    new_places: list[int] = field(default_factory=list)
    """For each record that the index has not stored yet: its line's offset, its place in the line, and its number."""

    def add(self, record: Record, offset: int, place: int) -> None:
        self.count_in(record)
        own_number = record.number or 0
        self.last_number = number = own_number if own_number > self.last_number else self.last_number + 1
        if own_number and number - own_number != self.number_offset:
            self.number_offset = number - own_number
            if own_number == 1:
                self.restarts = [*self.restarts[1 - _MAX_RESTARTS :], number]
        self.new_places += offset, place, number
        if worker := record.worker:
            if worker not in self.workers:
                worker = worker if len(self.workers) < _MAX_WORKERS else _OTHER_WORKERS
                self.workers.setdefault(worker, Counts())
            self.workers[worker].count_in(record)

    def pack(self) -> list[Any]:
        if not self.count:
            return []
        workers = {name: counts.pack() for name, counts in self.workers.items()}
        return [*Counts.pack(self), self.last_number, self.number_offset, self.restarts, workers]

    @classmethod
    def unpack(cls, values: list[Any]) -> Work:
        work = cls(*values)
        if values:
            work.workers = {name: Counts(*counts) for name, counts in values[-1].items()}
        return work
