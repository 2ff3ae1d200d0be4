"""The replies of Chat Completions, Responses and Anthropic Messages: whole, and as the events of a stream."""

import json
import secrets
import time
from collections.abc import Collection, Iterator
from typing import Any, Protocol

Json = dict[str, Any]


class Api(Protocol):
    """A reply has parts: the tool calls of Chat Completions, the items of Responses, or the blocks of Messages."""

    history: str
    """The request's key for its messages."""
    no_tools: object
    """The `tool_choice` that forbids them."""

    def empty_reply(self, model: str) -> Json: ...

    def items(self, reply: Json) -> list[Json]:
        """What a client appends to its history."""

    def leave_out(self, reply: Json, call_ids: Collection[str | None], closing: str | None) -> None:
        """`closing` is the text to end with, and is given when no call is left."""

    def gather(self, reply: Json, event: Json) -> tuple[str, int] | None:
        """Add an event to the reply so far. If it begins a tool call, returns the tool and the number of the part."""

    def events(self, reply: Json, first_part: int | None = None) -> Iterator[Json]:
        """The whole stream of a reply, or the rest of one whose earlier parts have been sent."""


class ChatCompletions:
    history = "messages"
    no_tools: object = "none"

    def empty_reply(self, model: str) -> Json:
        head = {"id": _new_id("chatcmpl-"), "object": "chat.completion", "created": int(time.time()), "model": model}
        usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        return {**head, "choices": [_choice_at([], 0)], "usage": usage}

    def items(self, reply: Json) -> list[Json]:
        return [{**reply["choices"][0]["message"], "role": "assistant"}]

    def leave_out(self, reply: Json, call_ids: Collection[str | None], closing: str | None) -> None:
        choice = reply["choices"][0]
        message = choice["message"]
        if kept := [call for call in message.pop("tool_calls", None) or () if call.get("id") not in call_ids]:
            message["tool_calls"] = kept
        if closing is not None:
            message["content"], choice["finish_reason"] = closing, "stop"

    def gather(self, reply: Json, event: Json) -> tuple[str, int] | None:
        reply.update({key: event[key] for key in ("id", "created", "model", "usage", "service_tier") if event.get(key)})
        begun = None
        for news in event.get("choices") or ():
            choice = _choice_at(reply["choices"], news.get("index") or 0)
            delta, message = news.get("delta") or {}, choice["message"]
            choice["finish_reason"] = news.get("finish_reason") or choice["finish_reason"]
            _append(message, "content", delta.get("content"))
            for piece in delta.get("tool_calls") or ():
                calls = message.setdefault("tool_calls", [])
                index = piece.get("index")
                if index is None or (piece.get("id") and calls and piece["id"] != calls[-1]["id"]):
                    index = len(calls) - (not piece.get("id"))  # some servers do not number their calls
                if index >= len(calls):
                    calls.append({**piece, "id": piece.get("id"), "function": {"name": "", "arguments": ""}})
                    begun = begun or ((piece.get("function") or {}).get("name") or "", len(calls) - 1)
                    index = len(calls) - 1
                function, more = calls[index]["function"], piece.get("function") or {}
                function["name"] = function["name"] or more.get("name") or ""
                _append(function, "arguments", more.get("arguments"))
        return begun

    def events(self, reply: Json, first_part: int | None = None) -> Iterator[Json]:
        head, choices = {**reply, "object": "chat.completion.chunk", "usage": None}, reply["choices"]
        for choice in choices:
            delta = dict(choice["message"])
            if calls := [{**call, "index": index} for index, call in enumerate(delta.get("tool_calls") or ())]:
                delta.update(tool_calls=calls[first_part:], content=delta["content"] if first_part is None else None)
            yield {**head, "choices": [{"index": choice["index"], "delta": delta, "finish_reason": None}]}
        for choice in choices:
            last = {"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}
            yield {**head, "choices": [last], "usage": reply["usage"] if choice is choices[-1] else None}


class Responses:
    history = "input"
    no_tools: object = "none"

    def empty_reply(self, model: str) -> Json:
        details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
        return {
            "id": _new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "completed",
            "output": [],
            "parallel_tool_calls": False,
            "tool_choice": "none",
            "tools": [],
            "usage": {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0, **details},
        }

    def items(self, reply: Json) -> list[Json]:
        return list(reply["output"])

    def leave_out(self, reply: Json, call_ids: Collection[str | None], closing: str | None) -> None:
        reply["output"] = [item for item in reply["output"] if item.get("call_id", "") not in call_ids]
        if closing is not None:
            content = [{"type": "output_text", "text": closing, "annotations": []}]
            message = {"type": "message", "id": _new_id("msg_"), "role": "assistant", "status": "completed"}
            reply["output"].append({**message, "content": content})

    def gather(self, reply: Json, event: Json) -> tuple[str, int] | None:
        items, place = reply["output"], event.get("output_index", len(reply["output"]))
        if "item" in event:
            items[place : place + 1] = begun = [event["item"]]
        else:
            response = event.get("response") or {}
            reply.update(response, output=response.get("output") or items)
            begun, place = reply["output"][len(items) :], len(items)
        return next(((item.get("name", ""), place) for item in begun if "call_id" in item), None)

    def events(self, reply: Json, first_part: int | None = None) -> Iterator[Json]:
        for number, event in enumerate(self._events(reply, first_part)):
            yield {**event, "type": f"response.{event['type']}", "sequence_number": number}

    def _events(self, reply: Json, first_part: int | None) -> Iterator[Json]:
        if first_part is None:
            yield {"type": "created", "response": {**reply, "status": "in_progress", "output": [], "usage": None}}
        for index, item in list(enumerate(reply["output"]))[first_part:]:
            is_message = item["type"] == "message"
            begun = {**item, "content": []} if is_message else item
            yield {"type": "output_item.added", "output_index": index, "item": begun}
            for number, part in enumerate(item["content"] if is_message else ()):
                place, text = {"output_index": index, "content_index": number, "item_id": item["id"]}, part.get("text")
                yield {"type": "content_part.added", **place, "part": {**part, "text": ""}}
                yield {"type": "output_text.delta", **place, "delta": text, "logprobs": []}
                yield {"type": "output_text.done", **place, "text": text, "logprobs": []}
                yield {"type": "content_part.done", **place, "part": part}
            yield {"type": "output_item.done", "output_index": index, "item": item}
        yield {"type": "completed", "response": reply}


class Messages:
    history = "messages"
    no_tools: object = {"type": "none"}

    def empty_reply(self, model: str) -> Json:
        head = {"id": _new_id("msg_"), "type": "message", "role": "assistant", "model": model, "content": []}
        return {**head, "stop_reason": None, "stop_sequence": None, "usage": {"input_tokens": 0, "output_tokens": 0}}

    def items(self, reply: Json) -> list[Json]:
        return [{"role": "assistant", "content": reply["content"]}]

    def leave_out(self, reply: Json, call_ids: Collection[str | None], closing: str | None) -> None:
        reply["content"] = [block for block in reply["content"] if block.get("id", "") not in call_ids]
        if closing is not None:
            reply["content"].append({"type": "text", "text": closing})
            reply["stop_reason"] = "end_turn"

    def gather(self, reply: Json, event: Json) -> tuple[str, int] | None:
        kind, blocks = event.get("type"), reply["content"]
        if kind == "message_start":
            reply.update(event["message"], content=[])
        elif kind == "message_delta":
            counts = {key: count for key, count in (event.get("usage") or {}).items() if count is not None}
            reply.update(event["delta"], usage={**(reply["usage"] or {}), **counts})
        elif kind == "content_block_start":
            blocks.append(dict(event["content_block"]))
            return (blocks[-1]["name"], len(blocks) - 1) if blocks[-1]["type"] == "tool_use" else None
        elif kind == "content_block_delta":
            for key in ("text", "thinking", "signature", "partial_json"):
                _append(blocks[event["index"]], key, event["delta"].get(key))
        elif kind == "content_block_stop" and (arguments := blocks[event["index"]].pop("partial_json", None)):
            try:
                blocks[event["index"]]["input"] = json.loads(arguments)
            except ValueError:  # the reply was cut short
                blocks[event["index"]]["input"] = arguments
        return None

    def events(self, reply: Json, first_part: int | None = None) -> Iterator[Json]:
        if first_part is None:
            yield {"type": "message_start", "message": {**reply, "content": [], "stop_reason": None}}
        for index, block in list(enumerate(reply["content"]))[first_part:]:
            delta = None
            if block["type"] == "text":
                block, delta = {**block, "text": ""}, {"type": "text_delta", "text": block["text"]}
            elif "input" in block:
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
                block = {**block, "input": {}}
            yield {"type": "content_block_start", "index": index, "content_block": block}
            if delta is not None:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        ending = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": ending, "usage": reply["usage"]}
        yield {"type": "message_stop"}


CHAT, RESPONSES, MESSAGES = ChatCompletions(), Responses(), Messages()


def finish_reason(reply: Json) -> str | None:
    if "choices" in reply:
        return reply["choices"][0].get("finish_reason")  # type: ignore[no-any-return]
    return reply.get("stop_reason") or (reply.get("incomplete_details") or {}).get("reason")


def _choice_at(choices: list[Json], index: int) -> Json:
    """It is added, if this is the first that is heard of it."""
    if (choice := next((each for each in choices if each["index"] == index), None)) is None:
        choice = {"index": index, "message": {"role": "assistant", "content": None}, "finish_reason": None}
        choices.append(choice)
    return choice


def _append(fields: Json, key: str, text: object) -> None:
    if text and isinstance(text, str):
        fields[key] = (fields.get(key) or "") + text


def _new_id(prefix: str) -> str:
    return f"{prefix}loopguard{secrets.token_hex(12)}"
