"""The guard of one call of the hook, and the dashboard's way to its loops."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..._core.budget import Grant
from ..._core.loops.events import BlindSpotFound, Decided, Event, FaultContained
from ..._core.loops.quotas import charge_quotas
from ..._core.policy import Policy
from ..._guard.core import GuardCore, Verb
from ..._stores.sqlite import Table, open_store
from .files import journal_file, log, make_state_folder, open_private, state_file

_MAX_JOURNAL_BYTES = 20_000_000


@contextmanager
def open_guard(policy: Policy) -> Iterator[tuple[GuardCore, Table]]:
    """With the table for sessions' notes. Its events go out as the block ends, with no thread or queue."""
    events: list[Event] = []

    def publish(new: Sequence[Event]) -> None:
        events.extend(new)
        for event in new:
            charge_quotas(store.quotas, guard, event)

    make_state_folder()
    with open_store(state_file("loops.sqlite"), policy) as store:
        guard = GuardCore(policy, store, publish, store.quotas)
        guard.has_journal = True
        yield guard, store.notes
        if events:
            _write_journal(events)  # while other calls wait, which keeps the lines in order
    for event in events:
        if isinstance(event, BlindSpotFound):
            log(event.message)
        elif isinstance(event, FaultContained):
            log(f"A fault in the {event.component} was contained: {event.error!r}")
    if policy.webhook and (decided := [event for event in events if isinstance(event, Decided)]):
        from ..._outputs.webhook import WebhookSender

        (sender := WebhookSender(lambda _, message: log(message))).configure(policy.webhook)
        for event in decided:
            sender.listen(event)
        sender.close()


def _write_journal(events: list[Event]) -> None:
    """The lines name no process, since a reader would take the end of this one for the end of the loop."""
    from ..._journal.appending import append_lines
    from ..._journal.format import JournalError, to_line
    from ..._outputs.journal_lines import fields_of

    path = journal_file()
    try:
        with open(path, "ab", opener=open_private) as file:
            is_full = file.tell() > _MAX_JOURNAL_BYTES and path == state_file(path.name)
        if is_full:
            from ..._journal.trimming import trim_journal

            trim_journal(path, _MAX_JOURNAL_BYTES)
        _, error = append_lines(path, [to_line(fields) for fields in map(fields_of, events) if fields])
        if error:
            raise error
    except (OSError, JournalError) as error:
        log(f"The journal {path} cannot be written: {error}")


def control_hooked_loop(verb: Verb, loop_id: str, trace_id: str | None, grant: Grant) -> dict[str, Any] | None:
    """The dashboard's `Control`."""
    from ..._guard.ids import parse_trace_id, question_about

    with open_guard(Policy()) as (guard, _):
        guard.store.get(parse_trace_id(trace_id or 0))  # a sub-agent's loop is in its trace's tree
        question = question_about(guard.store, loop_id=loop_id)
        if not guard.knows(question):
            return None
        guard.command(verb, question, grant)
        return guard.decision(question).to_dict()
