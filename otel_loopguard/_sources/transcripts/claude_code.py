"""Claude Code's transcripts."""

import re
from collections.abc import Iterator

from msgspec import Struct

from ..._core.steps import Usage
from .entries import Call, Entry, Line, Prompt, Reply, Result, counts_of, text_of, time_of

_COUNTS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
NOT_TYPED = (
    *("<task-notification>", "[Request interrupted", "<local-command-", "<command-name>", "<bash-"),
    *("<system-reminder>", "Stop hook feedback:"),
)
_REMINDER = re.compile(r"\s*<system-reminder>.*?(?:</system-reminder>|\Z)", re.DOTALL)
_NEVER_RAN = re.compile(r"(?:<tool_use_error>)?(?:Sibling tool call errored|Cancelled: parallel|The user doesn't want)")
# A copy of a reply can have another request's id. Only a short id, which a gateway may use again, needs that too.
_RANDOM_ID_LENGTH = 24


def without_noise(result: str) -> str:
    return _REMINDER.sub("", result) if "<system-reminder>" in result else result


class ClaudeCodeReader(Struct, tag="claude-code", omit_defaults=True):
    project: str = ""
    threads: dict[str, str] = {}
    """By a line's uuid. Early versions mix sub-agents' lines into their parent's file, and give them no id."""

    def read(self, line: Line) -> Iterator[Entry]:
        kind = line.get("type")
        thread = str(line.get("agentId") or self._unnamed_thread(line)) if line.get("isSidechain") else ""
        if not thread:
            self.threads.clear()
        self.project = self.project or str(line.get("cwd") or "")
        if kind == "progress" and line["data"]["type"] == "agent_progress":
            thread = str(line["data"].get("agentId") or line["parentToolUseID"])
            line = {"timestamp": line.get("timestamp"), **line["data"]["message"]}
            kind = line["type"]
        if kind == "assistant" and line["message"].get("model") != "<synthetic>":
            yield _reply(line, thread)
        elif kind == "user":
            yield from _input(line, thread)
        elif kind == "attachment" and (attached := line["attachment"])["type"] == "queued_command":
            text = text_of(attached.get("prompt"))
            is_typed = attached.get("commandMode") == "prompt" and not attached.get("isMeta")
            yield Prompt(time_of(line), thread, not is_typed or text.startswith(NOT_TYPED), text)

    def _unnamed_thread(self, line: Line) -> str:
        parent, own = str(line.get("parentUuid")), str(line.get("uuid"))
        self.threads[own] = self.threads.get(parent, own)
        return self.threads[own]


def _reply(line: Line, thread: str) -> Reply:
    message = line["message"]
    reply_id = str(message.get("id") or line["uuid"])
    request = line.get("requestId") or line.get("uuid") or line.get("timestamp")
    key = reply_id if len(reply_id) >= _RANDOM_ID_LENGTH else f"{reply_id} {request}"
    reply = Reply(time_of(line), thread, reply_id, key, message.get("model"))
    if usage := message.get("usage"):
        fresh, output, cached, written = counts_of(usage, *_COUNTS)
        (for_an_hour,) = counts_of(usage.get("cache_creation") or {}, "ephemeral_1h_input_tokens")
        reply.usage = Usage(fresh + cached + written, output, cached, written, cache_write_1h_tokens=for_an_hour)
    content = message.get("content") or ()
    for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if block["type"] == "text":
            reply.text += block.get("text") or ""
        elif block["type"] == "tool_use":
            reply.calls[str(block["id"])] = Call(str(block["name"]), block.get("input"))
    return reply


def _input(line: Line, thread: str) -> Iterator[Entry]:
    content, time_ns = line["message"]["content"], time_of(line)
    results = [block for block in content if block["type"] == "tool_result"] if isinstance(content, list) else []
    for block in results:
        text = without_noise(text_of(block.get("content")))
        has_failed = bool(block.get("is_error")) and not _NEVER_RAN.match(text)
        yield Result(time_ns, thread, str(block["tool_use_id"]), text, has_failed)
    if not results:
        text = without_noise(text_of(content)).lstrip()
        is_automatic = line.get("isMeta") or line.get("isCompactSummary") or not text or text.startswith(NOT_TYPED)
        yield Prompt(time_ns, thread, bool(is_automatic), text)
