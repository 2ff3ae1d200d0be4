"""How a loop's iterations or steps went, and who did them."""

from msgspec import Struct

from .format import Record

_MAX_WORKERS = 100
_MAX_RESTARTS = 50


class Counts(Struct, omit_defaults=True):
    count: int = 0
    successes: int = 0
    failures: int = 0
    timeouts: int = 0
    tokens: int = 0
    cost_usd: float | None = None

    @property
    def unsuccessful(self) -> int:
        return self.failures + self.timeouts

    def count_in(self, record: Record) -> None:
        self.count += 1
        self.successes += record.status in ("success", "completed")
        self.failures += record.status == "failed"
        self.timeouts += record.status == "timeout"
        self.tokens += record.tokens
        if record.cost_usd is not None:
            self.cost_usd = (self.cost_usd or 0.0) + record.cost_usd


class Work(Counts):
    """The guard counts from 1 again after a reset, and in a process that shares nothing. Here the numbers run on."""

    last_number: int = 0
    count_id: str | None = None
    offset: int = 0
    """What to add to the numbers of that count."""
    restarts: list[int] = []
    workers: dict[str, Counts] = {}

    @property
    def total(self) -> int:
        """The guard's own number holds even when earlier lines are gone."""
        return self.last_number if self.count_id else self.count

    def offset_of(self, record: Record, own_number: int) -> int:
        is_same_count = (
            record.count_id == self.count_id if record.count_id else own_number + self.offset > self.last_number
        )
        return self.offset if is_same_count or not self.count else self.last_number + 1 - max(1, own_number)

    def add(self, record: Record) -> int:
        """Returns its number."""
        own_number = record.number or self.last_number + 1 - self.offset
        offset = self.offset_of(record, own_number)
        if offset != self.offset and own_number == 1:
            self.restarts = [*self.restarts[1 - _MAX_RESTARTS :], offset + 1]
        self.count_id, self.offset = record.count_id, offset
        self.last_number = max(self.last_number, offset + own_number)
        self.count_in(record)
        if worker := record.worker_id:
            has_room = worker in self.workers or len(self.workers) < _MAX_WORKERS
            self.workers.setdefault(worker if has_room else "(other workers)", Counts()).count_in(record)
        return offset + own_number
