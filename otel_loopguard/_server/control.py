"""The routes of `loopguard serve` that answer questions and take commands."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from time import time_ns
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .._core.budget import Grant
from .._core.loops.answers import Question, subject_of
from .._core.loops.identity import Account, Identity
from .._core.loops.quotas import QuotaLedger, quota_stop, unrecorded_stop
from .._core.loops.reference import Key
from .._core.quota import Balance
from .._core.state import LoopState
from .._guard.call_checks import check_call
from .._guard.core import CommandError, GuardCore, Verb
from .._guard.ids import parse_trace_id, question_about
from .._guard.redis_commands import read_quotas, search_traces
from .._sources.recordings.errors import RecordingError
from .._sources.recordings.json_fields import decode_object
from .._sources.spans.identity import accounts_for
from .._sources.spans.reading import read_identity
from .._sources.values import to_label, to_loop_id
from .._stores.quota_rows import quota_rows
from .actions import EXTRAS, grant_in
from .bodies import JSON, BodyReader
from .ingest.late_loops import LateLoops

_Fields = dict[str, Any]

_IDS = ("trace_id", "loop_id")
_SPAN_ID = re.compile("[0-9a-f]{16}")
_VERDICT_KEYS = ("action", "reason", "message", "advice", "evidence", "enforced", "should_stop")


class ControlRoutes:
    """A `loop_id` is a `loopguard.id`, or any loop's id that the guard has given. It goes before a `trace_id`."""

    def __init__(self, guard: GuardCore, quotas: QuotaLedger, redis_url: str | None, bodies: BodyReader) -> None:
        self._guard, self._quotas, self._redis_url, self._bodies = guard, quotas, redis_url, bodies
        self.routes = [
            self._route("/v1/decisions", self._decide),
            self._route("/v1/decisions/{trace_id}", self._decide),
            self._route("/v1/quotas", lambda _: {"quotas": quota_rows(self._balances(), time_ns())}),
            self._route("/v1/check", self._check, *_IDS, "tool", "arguments", "conversation_id", "turn"),
            self._route("/v1/stop", partial(self._command, "stop"), *_IDS),
            self._route("/v1/reset", partial(self._command, "reset"), *_IDS),
            self._route("/v1/resume", partial(self._command, "resume"), *_IDS, *EXTRAS, "quota", "key"),
        ]

    def control(self, verb: Verb, loop_id: str | None, trace_id: str | int | None, grant: Grant) -> _Fields | None:
        """Also the dashboard's `Control`."""
        guard, ids = self._guard, (parse_trace_id(trace_id or 0), loop_id)
        if self._redis_url and loop_id and _SPAN_ID.fullmatch(loop_id) and not guard.knows(self._question(*ids)):
            guard.store.catch_up(search_traces(self._redis_url, loop_id))
        question = self._question(*ids)
        self._catch_up([question.key], "Redis did not answer, so nothing was done. Send it again.")
        if not guard.knows(question):
            return None
        guard.command(verb, question, grant)
        self._catch_up([question.key], "Redis did not answer. Only this replica has the command, until it does.")
        return self._decision(*ids, {})

    def _route(self, path: str, handle: Callable[[_Fields], object], *keys: str) -> Route:
        """With `keys` it takes a POST, whose JSON may have those."""

        async def answer(request: Request) -> Response:
            if keys:
                given = _fields_in(await self._bodies.read_json(request), keys)
            else:
                given = {**request.query_params, "trace_id": request.path_params.get("trace_id")}
            try:
                body = _to_json(await run_in_threadpool(handle, given))
            except CommandError as error:
                raise HTTPException(503, str(error)) from None
            return Response(body, 200, {"Cache-Control": "no-store"}, JSON)

        return Route(path, answer, methods=["POST" if keys else "GET"])

    def _decide(self, given: _Fields) -> _Fields:
        ids = _ids_in(given, "Ask /v1/decisions/TRACE_ID, or /v1/decisions?loop_id=ID for a loopguard.id.")
        return self._decision(*ids, {key: value for key, value in given.items() if key not in _IDS})

    def _decision(self, trace_id: int, loop_id: str | None, named: _Fields) -> _Fields:
        """`named` says whom the next call is for, so that a quota can stop a request before its first span."""
        guard, question = self._guard, self._question(trace_id, loop_id)
        answer, identity = guard.decision(question).to_dict(), Identity(*read_identity(named))
        accounts = accounts_for(guard.policy.quotas, [named], identity.user_id, identity.conversation_id)
        is_known = answer["loop_id"] is not None
        if is_known and named and accounts and answer["reason"] == "quota" and not answer["totals"]["steps"]:
            # It was turned away before, perhaps under another name.
            return guard.decision(question._replace(accounts=accounts)).to_dict()
        if not accounts or (is_known and (answer["should_stop"] or not named)):
            return answer
        guard.store.catch_up(accounts)
        verdict = quota_stop(self._quotas, accounts, guard.policy.mode == "enforce", now_ns := time_ns())
        if verdict.finding is None:
            return answer
        if not loop_id:
            request = LateLoops(guard, trace_id).trace_loop(now_ns)
            asked = Question(trace_id, now_ns, request, True, accounts, quota=verdict, identity=identity)
            if facts := unrecorded_stop(guard.store.get, asked):
                guard.record(facts)
        stop = LoopState.begin(guard.policy, 0).decision(verdict).to_dict()
        return answer | {key: stop[key] for key in _VERDICT_KEYS} | {"observed": is_known}

    def _command(self, verb: Verb, given: _Fields) -> _Fields:
        grant = grant_in(given)
        if "quota" in given:
            return self._grant_to_quota(str(given["quota"]), str(given.get("key") or ""), grant)
        trace_id, loop_id = _ids_in(given, 'Send {"trace_id": "32 hex digits"} or {"loop_id": "ID"}.')
        if (decision := self.control(verb, loop_id, trace_id, grant)) is None:
            name = f"the id {loop_id!r}" if loop_id else f"trace {trace_id:032x}"
            raise HTTPException(404, f"No loop is known for {name}. It has sent no spans yet, or has expired.")
        return decision

    def _check(self, given: _Fields) -> _Fields:
        usage = 'Send {"trace_id": "32 hex digits", "tool": "refund", "arguments": {...}}.'
        ids, tool = _ids_in(given, usage), given.get("tool")
        if not isinstance(tool, str) or not tool:
            raise HTTPException(400, f"The tool's name is missing. {usage}")
        question = self._guard.caught_up(self._question(*ids))
        if isinstance(question.key, int) and question.loop is None:
            question = self._inside_trace(question, question.key)
        identity, turn = Identity(None, to_label(given.get("conversation_id"))), to_label(given.get("turn"))
        check = check_call(self._guard, question._replace(identity=identity, turn=turn), tool, given.get("arguments"))
        return {"allowed": check.allowed, "reason": check.reason, "message": check.message}

    def _balances(self) -> list[tuple[Account, Balance]]:
        return read_quotas(self._redis_url) if self._redis_url else list(self._quotas.balances(time_ns()))

    def _grant_to_quota(self, label: str, key: str, grant: Grant) -> _Fields:
        accounts = [account for account, _ in self._balances() if (account.quota.label, account.key) == (label, key)]
        if not accounts:
            raise HTTPException(404, f"{key!r} has used nothing of a quota named {label!r}. /v1/quotas lists them.")
        for account in accounts:
            self._quotas.grant(account, time_ns(), grant.use)
        self._catch_up(accounts, "Redis did not answer. Only this replica has the grant, until it does.")
        return {"quotas": quota_rows([(each, self._quotas.balance(each, time_ns())) for each in accounts], time_ns())}

    def _question(self, trace_id: int, loop_id: str | None) -> Question:
        if loop_id and trace_id:
            self._guard.store.catch_up([trace_id])  # an inner loop's id is found only in a trace that is here
        return question_about(self._guard.store, trace_id or None, loop_id)

    def _inside_trace(self, question: Question, trace_id: int) -> Question:
        """The caller's span is still open, so its trace keeps the claim, whichever loop the call turns out to be in."""
        tree, subject = self._guard.store.get(trace_id), subject_of(self._guard.store.get, question)
        loop = self._guard.find_loop(subject) if subject else None
        has_claims = tree is not None and bool(tree.root.limited_calls.turns)
        if loop is not None and (loop.ref.is_provisional or (loop.ref.kind == "joined" and not has_claims)):
            return question
        return question._replace(loop=LateLoops(self._guard, trace_id).trace_loop(question.now_ns), span_id=0)

    def _catch_up(self, keys: Sequence[Key | Account], otherwise: str) -> None:
        if not self._guard.store.catch_up(keys):
            raise CommandError(otherwise)


def _fields_in(body: bytes, known: Sequence[str]) -> _Fields:
    try:
        given = decode_object(body)
    except RecordingError as error:
        raise HTTPException(400, f"The body cannot be read: {error}") from None
    if unknown := [key for key in given if key not in known]:
        raise HTTPException(400, f"{unknown[0][:80]!r} is not one of this route's keys: {', '.join(known)}.")
    return {key: value for key, value in given.items() if value is not None}


def _ids_in(given: _Fields, usage: str) -> tuple[int, str | None]:
    text, loop_id = given.get("trace_id"), to_loop_id(given.get("loop_id"))
    try:
        trace_id = None if text is None else parse_trace_id(text if isinstance(text, str) else "")
    except ValueError:
        trace_id = 0
    if trace_id == 0:
        cause = f"{str(text)[:80]!r} is not a trace id, which is up to 32 hex digits and not all zeros."
        raise HTTPException(400, f"{cause} {usage}")
    if not (trace_id or loop_id):
        raise HTTPException(400, usage)
    return trace_id or 0, loop_id


def _to_json(value: object) -> str:
    """JSON has no infinity, and JavaScript refuses the word that Python writes for it."""
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda word: None)
    return json.dumps(finite)
