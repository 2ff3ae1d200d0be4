"""Codex's transcripts. They give a reply no id, so the order of the lines must show where one ends."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from ..._core.steps import Usage
from ..values import parse_json
from .entries import Call, Entry, Line, Prompt, Reply, Result, counts_of, text_of, time_of

_COUNTS = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_input_tokens")
_CALLS = {"function_call": "arguments", "custom_tool_call": "input", "local_shell_call": "action"}
NOT_TYPED = ("<environment_context>", "<user_instructions>", "<subagent_notification>", "<turn_aborted>", "<hook_")
_HEADER = re.compile(r"(?:(?:Chunk ID|Wall time|Exit code|Process|Script|Original token|Total output).*\n)+Output:")
_HEADER_NOISE = re.compile(r"(?:Chunk ID|Wall time|Original token count).*\n")
_FIELD_NOISE = re.compile(r'"(?:chunk_id|wall_time_seconds|original_token_count)": ?"?[\w.+-]+"?,?')
_EXIT_CODE = re.compile(r"(?:Process exited with code|Exit code:) (-?\d{1,10})")
_IMPORTED_TURN = "external-import-turn-"  # another agent did that work
_TIME_ORDERED_ID = re.compile(r"[\da-f]{8}-[\da-f]{4}-7")


def without_noise(result: str) -> str:
    return _read_output(result)[0]


def _read_output(text: str) -> tuple[str, int | None]:
    """Also the exit code."""
    if text.startswith('{"output":') and (wrapped := parse_json(text)) and type(wrapped.get("metadata")) is dict:
        text = f"Exit code: {wrapped['metadata'].get('exit_code')}\nOutput:\n{wrapped['output']}"
    if '"wall_time_seconds"' in text:  # a script has printed what a command returned
        text = _FIELD_NOISE.sub("", text)
    if (header := _HEADER.match(text)) is None:
        return text, None
    code = _EXIT_CODE.search(header[0])
    exit_code, output = int(code[1]) if code else None, text[header.end() :]
    return (output.lstrip("\n") if exit_code == 0 else _HEADER_NOISE.sub("", header[0]) + output), exit_code


def _wrapped(bare: Line) -> Line:
    """Early versions wrote a header and the conversation's items, with nothing around them."""
    if bare.get("role") == "user":
        return {"type": "event_msg", "payload": {"type": "user_message", "message": bare["content"]}}
    return {**bare, "type": "session_meta" if "instructions" in bare else "response_item", "payload": bare}


class CodexReader(Struct, tag="codex", omit_defaults=True):
    project: str = ""
    thread: str = ""
    model: str | None = None
    session_id: str = ""
    first_session_id: str = ""
    """Of the session that this one descends from by forks, or its own."""
    turn_id: str = ""
    is_replaying: bool = False
    total: list[int] = []
    replies: int = 0
    has_items: bool = False
    has_usage: bool = False
    usage_came_first: bool = False
    is_answered: bool = False

    def read(self, line: Line) -> Iterator[Entry]:
        line = line if "payload" in line else _wrapped(line)
        payload = line["payload"]
        kind = payload.get("type") if line["type"] in ("event_msg", "response_item") else line["type"]
        if kind == "session_meta":
            self._note_session(payload)
            yield Prompt(time_of(line), self.thread, is_automatic=True)  # in early versions, no other line has a time
        elif kind in ("turn_context", "task_started"):
            self._note_turn(payload)
        elif kind == "token_count":
            yield from self._count(line, payload["info"])
        elif kind in ("compacted", "context_compacted", "task_complete"):
            self.is_answered, self.usage_came_first = True, False
        elif self.is_replaying:
            return
        elif kind == "user_message" or (kind == "item_completed" and payload["item"]["type"] == "UserMessage"):
            text = text_of(payload["item"].get("content") if "item" in payload else payload.get("message"))
            self._begin_reply()
            yield Prompt(time_of(line), self.thread, text.startswith(NOT_TYPED), text)
        elif kind in _CALLS:
            call = Call(str(payload.get("name", "shell")), payload[_CALLS[kind]])
            yield self._item(line, "", {str(payload["call_id"]): call})
        elif kind == "message" and payload["role"] == "assistant":
            yield self._item(line, text_of(payload["content"]), {})
        elif kind in ("function_call_output", "custom_tool_call_output"):
            self.is_answered, output = True, payload["output"]
            text, code = _read_output(text_of(output.get("content", output) if type(output) is dict else output))
            has_failed = bool(code) or text.startswith("Script failed")
            yield Result(time_of(line), self.thread, str(payload["call_id"]), text, has_failed, code)

    def _note_session(self, payload: Line) -> None:
        """A fork has its own header first, and then its parent's."""
        self.first_session_id = str(payload.get("forked_from_id") or payload.get("id"))
        if not self.session_id:
            self.session_id, self.project = str(payload.get("id")), str(payload.get("cwd") or "")
            source = payload.get("source")
            self.thread = self.session_id if isinstance(source, dict) and "subagent" in source else ""

    def _note_turn(self, payload: Line) -> None:
        """A fork or a sub-agent can begin with its parent's turns, whose ids are older than its own."""
        self.model, self.turn_id = payload.get("model") or self.model, str(payload.get("turn_id") or self.turn_id)
        can_compare = _TIME_ORDERED_ID.match(self.turn_id) and _TIME_ORDERED_ID.match(self.session_id)
        has_parent = self.thread or self.first_session_id != self.session_id
        is_inherited = has_parent and can_compare and self.turn_id[:13] < self.session_id[:13]
        self.is_replaying = bool(is_inherited) or self.turn_id.startswith(_IMPORTED_TURN)

    def _count(self, line: Line, info: Any) -> Iterator[Reply]:
        """The event is also sent when nothing was used, and comes before its reply's calls or after them."""
        before, self.total = self.total, counts_of(info["total_token_usage"], *_COUNTS)
        used, output, cached, written = counts_of(info["last_token_usage"], *_COUNTS)
        usage = Usage(used, output, cached, written)
        if self.total != before and usage.tokens and not self.is_replaying:
            if self.has_usage:
                self._begin_reply()
            self.has_usage, self.usage_came_first = True, not self.has_items
            key = f"{self.first_session_id} {self.turn_id} {self.total}"
            yield Reply(time_of(line), self.thread, str(self.replies), key, self.model, usage)

    def _item(self, line: Line, text: str, calls: dict[str, Call]) -> Reply:
        if self.is_answered and not self.usage_came_first:
            self._begin_reply()
        self.has_items = True
        return Reply(time_of(line), self.thread, str(self.replies), "", self.model, None, text, calls)

    def _begin_reply(self) -> None:
        self.replies += 1
        self.has_items = self.has_usage = self.usage_came_first = self.is_answered = False
