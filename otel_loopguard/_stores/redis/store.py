"""The store of a processor that shares its loops: the process's memory, kept in line with logs in Redis."""

from __future__ import annotations

import copy
import functools
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ..._locks import is_in_finaliser
from ..._loops.answers import FindTree, Question, find_loop
from ..._loops.claims import ClaimEvent, ClaimKey
from ..._loops.events import Event, Publish, ReportProblem
from ..._loops.facts import Fact, LoopOpened, StopRequested
from ..._loops.identity import NOBODY, Account
from ..._loops.reference import Key, LoopRef
from ..._loops.tree import LoopTree
from ..memory import MemoryStore
from .claims import claim_name
from .client import LogClient, subject_loop
from .entries import encode_remote_parent
from .follower import Follower, is_superseded, may_be_shared
from .logged_tree import LOGGED_SPAN
from .recorder import ClaimNoted, Command, is_brake
from .syncer import ConnectionState

_TRACE_ID = re.compile(r"[0-9a-fA-F]{32}")
_MAX_LOOPS_WITH_QUOTAS = 16


class RedisStore:
    """A `LoopStore`, a `ClaimLedger` and an `Output`. After `close`, the loops in memory go on alone."""

    def __init__(self, memory: MemoryStore, url: str, report_problem: ReportProblem, publish: Publish) -> None:
        self.client = LogClient(url, report_problem, lambda: memory.expiry_seconds)
        self._memory, self._publish = memory, publish
        self.claims, self.quotas = self, self.client.quotas
        self._follower = self.client.local_loops = Follower(memory, self.client)
        self._waiting = threading.local()

    def apply(self, facts: Sequence[Fact], publish: Publish) -> None:
        first = facts[0]
        if self.client.syncer.is_closed:
            self._memory.apply(facts, publish)
            return
        if isinstance(first, Command):
            self.client.record(first)
            if not self._acts_at_once(first):
                return  # it comes back through the log, to every process that has the loop
        for ref in first.loop.outwards():
            is_new = may_be_shared(ref) and self._memory.find(ref.key) is None
            if is_new and (cached := self.client.logs.get(ref.key)) and cached.counts_last_asked_for:
                self._follower.start_from_log(ref, cached.counts_last_asked_for)
        self._memory.apply(facts, publish, self._follower.judges)

    def find(self, key: Key) -> LoopTree | None:
        return self._memory.find(key)

    def find_inner(self, loop_id: str) -> LoopRef | None:
        if loop := self._memory.find_inner(loop_id):
            return loop
        with self.client.lock:  # no span hook asks this
            logs = (cached.confirmed.logged for cached in reversed(self.client.logs.values()))
            found = next((logged.ref(logged.loops[loop_id]) for logged in logs if loop_id in logged.loops), None)
        return found and replace(found, span_id=LOGGED_SPAN)

    def publisher_of(self, key: Key) -> Publish | None:
        return self._memory.publisher_of(key)

    def forget(self, trace_id: int) -> None:
        self._memory.forget(trace_id)

    def refresh(self, question: Question) -> tuple[FindTree, Question]:
        with self._turn_to_wait() as may_wait:
            return self._refresh(question) if may_wait and question.key else (self._memory.find, question)

    def claim(self, key: ClaimKey, limit: int) -> bool:
        with self._turn_to_wait() as may_wait:
            if self.client.syncer.is_closed:
                return self._memory.claims.claim(key, limit)
            tree = key.address[0]
            entry_id = self.client.append(tree, "claim", [claim_name(key), limit])
            if may_wait:
                self.client.read([tree], with_links=False)
            with self.client.lock:
                return not self.client.log(tree).with_pending.claims.was_refused(entry_id)

    def note(self, key: ClaimKey, event: ClaimEvent) -> None:
        if self.client.syncer.is_closed:
            self._memory.claims.note(key, event)
        self.client.record(ClaimNoted(key, event))

    def listen(self, event: Event) -> None:
        self._follower.listen(event)

    def flush(self, timeout_seconds: float) -> bool:
        return self.client.flush(timeout_seconds)

    def close(self) -> None:
        self.client.close()

    @contextmanager
    def _turn_to_wait(self) -> Iterator[bool]:
        """A callback or a finaliser may ask in the middle of another question, or of an exchange with the server."""
        syncer, was_waiting = self.client.syncer, getattr(self._waiting, "is_active", False)
        self._waiting.is_active = True
        try:
            yield not (was_waiting or syncer.is_own_thread or syncer.is_closed or is_in_finaliser())
        finally:
            self._waiting.is_active = was_waiting

    def _acts_at_once(self, command: Command) -> bool:
        """A stop of one of this process's loops does, and so does any command for a trace that the log is not of."""
        tree, cached = self._memory.find(command.loop.key), self.client.logs.get(command.loop.key)
        if tree is None or tree.own(command.loop) is None:
            return False
        is_own_stop = isinstance(command, StopRequested) and not is_brake(command)
        return is_own_stop or (cached is not None and is_superseded(tree, cached))

    def _refresh(self, question: Question) -> tuple[FindTree, Question]:
        key, own = question.key, question.loop
        if isinstance(key, str) and _TRACE_ID.fullmatch(key) and self._memory.find(key) is None:
            self.client.read([key, int(key, 16)], with_links=False)
            if self.client.find(key) is None and self.client.find(int(key, 16)):
                key = int(key, 16)  # the id of a trace's loop
                question = question._replace(key=key)
        if own is not None and own.span_id != LOGGED_SPAN:
            self._describe(own)
        is_about_trace = isinstance(key, int) and (own is None or own.kind == "trace")
        state = self.client.read(self._keys_behind(question), with_links=is_about_trace or own is None)
        is_elsewhere = own is not None and own.span_id == LOGGED_SPAN
        from_log = key if is_elsewhere or (is_about_trace and not self._has_all_of(key)) else None

        @functools.cache
        def find(wanted: Key) -> LoopTree | None:
            local = self._memory.find(wanted)
            return local if local and wanted != from_log else self._logged_tree(wanted, key, state) or local

        if from_log is not None and is_about_trace:
            question = self._seen_from_worker(question)
        is_local = from_log is None and self._memory.find(key) is not None
        if not is_local and (subject := subject_loop(find, question)):
            if subject.is_open and not question.accounts:
                question = question._replace(accounts=subject.identity.accounts)  # a quota may have renewed since
            is_callers = subject.ref.key == key and (isinstance(key, str) or question.is_inside)
            if is_callers and (cached := self.client.logs.get(key)):
                cached.counts_last_asked_for = subject.state
        return find, question

    def _describe(self, own: LoopRef) -> None:
        """A coordinator may have no work of its own, and still its policy and target are the loop's."""
        trace = own.outermost
        if (tree := self._memory.find(trace.key)) is None or tree.root.ref.remote_parent != trace.remote_parent:
            self._memory.apply([LoopOpened(trace, trace.started_ns)], self.publisher_of(trace.key) or self._publish)
        if own.kind == "named" and find_loop(self._memory.find, own):
            self.client.record(LoopOpened(own, own.started_ns))  # its target may be new
        elif trace.root_ns is not None or trace.target is not None:
            self.client.record(LoopOpened(trace, trace.started_ns))

    def _keys_behind(self, question: Question) -> list[Key | Account]:
        tree = self._memory.find(question.key)
        loops = [*(question.loop.outwards() if question.loop else ())]
        if tree is not None and isinstance(question.key, str):
            loops += tree.root.ref.outwards()
        elif tree is not None and len(loops) <= 1:
            loops += filter(None, (*list(tree.listed.values()), tree.last_ended))
        # A caller who is in no span is told of the quotas that the loop is charged to.
        own = filter(None, (find_loop(self._memory.find, loop) for loop in loops[-_MAX_LOOPS_WITH_QUOTAS:]))
        accounts = [account for loop in own if loop.is_open for account in loop.identity.accounts]
        return [question.key, *(loop.key for loop in loops), *question.accounts, *accounts]

    def _has_all_of(self, trace_id: Key) -> bool:
        tree = self._memory.find(trace_id)
        if tree is None:
            return False
        with self.client.lock:
            if is_superseded(tree, self.client.log(trace_id)):
                return tree.root.has_span
            return self._follower.judges(tree.root) and self.client.is_sole_writer(trace_id)

    def _seen_from_worker(self, question: Question) -> Question:
        """A caller under a span of another process is inside whichever loop that span is in."""
        if question.loop is not None:
            parent = encode_remote_parent(question.loop) if question.is_inside else None
        else:
            parent = None if question.remote_parent is None else (f"{question.remote_parent:016x}", question.now_ns)
        if parent is None:
            return question
        with self.client.lock:
            logged = self.client.log(question.key).with_pending.logged
            host = logged.host(parent)
            return question._replace(loop=logged.ref(host) if host else question.loop, is_inside=True)

    def _logged_tree(self, key: Key, asked: Key, state: ConnectionState) -> LoopTree | None:
        """With what only this process knows."""
        tree, local = self.client.find(key, state), self._memory.find(key)
        if tree is None:
            return None
        for own in list(local.loops.values()) if local else ():
            if own.ref.id in tree.loops:
                loop = tree.loops[own.ref.id] = copy.copy(tree.loops[own.ref.id])
                loop.blind_spots, loop.is_scored_outside = own.blind_spots, own.is_scored_outside
                if own.identity is not NOBODY:
                    loop.identity, loop.quota = own.identity, own.quota
        if isinstance(key, str) and isinstance(asked, int):
            loop = tree.loops[key] = copy.copy(tree.root)
            loop.ref = replace(loop.ref, trace_id=asked)
        tree.root = tree.loops[tree.root.ref.id]
        return tree
