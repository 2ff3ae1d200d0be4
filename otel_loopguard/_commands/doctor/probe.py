"""Runs inside the user's Python program: puts a guard on each tracer provider, and surveys what it sees."""

import atexit
import functools
import json
import logging
import os
import sys
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider

from ..._core.loops.events import Event, LoopEnded
from ..._processor import LoopGuardProcessor
from ..._sources.spans.open_spans import process_spans
from ..._sources.spans.reading import attributes_of
from ..._system.faults import logger
from .diagnosis import HOW_TO_INSTRUMENT
from .survey import Survey

FOLDER = "LOOPGUARD_DOCTOR_FOLDER"
OWN_SETTINGS = "LOOPGUARD_DOCTOR_OWN_SETTINGS"
"""The variables that were changed to receive the spans of programs in other languages, as they were."""


class Probe(SpanProcessor, logging.Handler):
    def __init__(self) -> None:
        logging.Handler.__init__(self, logging.WARNING)
        self._folder = Path(os.environ[FOLDER])
        self._begin()
        # The oldest guard with the default settings gives way to any that the program adds.
        self._guard = LoopGuardProcessor()
        self._listen_to(self._guard)

    def start(self) -> None:
        for name, value in json.loads(os.environ[OWN_SETTINGS]).items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        _after_construction(TracerProvider, self._add_provider)
        _after_construction(LoopGuardProcessor, self._add_guard)
        logger.addHandler(self)
        atexit.register(self._save)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._begin)

    def on_end(self, span: ReadableSpan) -> None:
        known = process_spans.find(span.context)
        report = known.report if known else None
        attributes = attributes_of(span) | (report.attributes if report else {})
        with self._lock, suppress(Exception):  # the guard has reported it
            self._survey.add_span(span, attributes, report, self._prices)

    def emit(self, record: logging.LogRecord) -> None:
        with self._lock:
            self._survey.notices[record.getMessage()] += 1

    def _begin(self) -> None:
        self._lock, self._survey = threading.RLock(), Survey()
        self._survey.counts["probes"] = 1
        self._path = self._folder / f"{uuid.uuid4()}.survey"

    def _add_provider(self, provider: TracerProvider) -> None:
        self._survey.counts["providers"] += 1
        # The SDK's own method, because a subclass is not ready yet.
        TracerProvider.add_span_processor(provider, self._guard)
        TracerProvider.add_span_processor(provider, self)

    def _add_guard(self, guard: LoopGuardProcessor) -> None:
        self._survey.counts.update(guards=1, observing_guards=int(guard.policy.mode == "observe"))
        self._listen_to(guard)

    def _listen_to(self, guard: LoopGuardProcessor) -> None:
        self._prices = guard.policy.prices
        guard._publisher.add_listener("doctor", self._listen)

    def _listen(self, event: Event) -> None:
        with self._lock:
            self._survey.listen(event)
        if isinstance(event, LoopEnded):
            self._save()  # a server's workers are often killed, and never run their exit handlers

    def _save(self) -> None:
        with self._lock, suppress(OSError):  # a process that outlives the doctor finds the folder gone
            for name in HOW_TO_INSTRUMENT.keys() & sys.modules.keys():
                self._survey.imported[name] = 1
            draft = self._path.with_suffix(".draft")
            draft.write_text(self._survey.to_json())
            draft.replace(self._path)


def _after_construction(cls: Any, then: Callable[[Any], None]) -> None:
    construct = cls.__init__

    @functools.wraps(construct)
    def constructing(self: Any, *arguments: Any, **options: Any) -> None:
        construct(self, *arguments, **options)
        then(self)

    cls.__init__ = constructing
