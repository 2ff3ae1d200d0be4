"""Gemini CLI's transcripts. A message is written again whenever it changes."""

import re
from collections.abc import Iterator

from msgspec import Struct

from ..._core.steps import Usage
from .entries import Call, Entry, Line, Prompt, Reply, Result, counts_of, text_of, time_of

NOT_TYPED = ("<session_context>", "<hook_context>", "System: ")
_SIGNS_OF_A_MODEL = ("model", "tokens", "toolCalls")
_NOISE = re.compile(r"\n(?:Process Group PGID|Background PIDs): .*")
_EXIT_CODE = re.compile(r"\nExit Code: (-?\d{1,10})\b")


def without_noise(result: str) -> str:
    return _NOISE.sub("", result.removeprefix("<untrusted_context>\n").removesuffix("\n</untrusted_context>"))


class GeminiReader(Struct, tag="gemini", omit_defaults=True):
    project: str = ""
    thread: str = ""
    prompt_id: str = ""
    restates_until_ns: int = 0
    """A compression writes the messages that it keeps again, with new ids, right after its summary."""

    def read(self, line: Line) -> Iterator[Entry]:
        """`$set` only restates history, and the replies that `$rewindTo` takes back were paid for all the same."""
        if line.get("kind") == "subagent":
            self.thread = str(line["sessionId"])
        for message in line.get("messages") or [line]:
            if message.get("type") == "gemini" and any(map(message.get, _SIGNS_OF_A_MODEL)):
                yield from self._reply(message)
            elif message.get("type") == "user" and message["id"] != self.prompt_id:
                content = message["content"]
                if isinstance(content, list) and any("functionResponse" in part for part in content):
                    continue
                self.prompt_id, text, time_ns = str(message["id"]), text_of(content).lstrip(), time_of(message)
                if "</state_snapshot>" in text:
                    self.restates_until_ns = time_ns + 10**9
                yield Prompt(time_ns, self.thread, text.startswith(NOT_TYPED) or time_ns < self.restates_until_ns, text)

    def _reply(self, message: Line) -> Iterator[Entry]:
        reply_id, calls = str(message["id"]), message.get("toolCalls") or []
        key = f"{reply_id} {message.get('timestamp')}"
        reply = Reply(time_of(message), self.thread, reply_id, key, message.get("model"))
        content = message.get("content")
        parts = [part for part in content if "text" in part] if isinstance(content, list) else content
        reply.text = text_of(parts)
        reply.calls = {str(call["id"]): Call(str(call["name"]), call.get("args")) for call in calls}
        if tokens := message.get("tokens"):
            used, output, thoughts, cached = counts_of(tokens, "input", "output", "thoughts", "cached")
            reply.usage = Usage(used, output + thoughts, cached)
        yield reply
        for call in calls:
            if result := call.get("result"):
                text = without_noise("\n".join(map(_part_text, result if isinstance(result, list) else [result])))
                code = int(codes[-1]) if (codes := _EXIT_CODE.findall(text[-200:])) else None
                has_failed = bool(code) or call.get("status") == "error"
                yield Result(time_of(call), self.thread, str(call["id"]), text, has_failed, code)


def _part_text(part: Line | str) -> str:
    if isinstance(part, str) or "functionResponse" not in part:
        return text_of(part)
    answer = part["functionResponse"]
    response = answer.get("response") or {}
    return text_of([response.get("output", response.get("error", response)), *answer.get("parts", ())])
