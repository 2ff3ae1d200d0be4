"""A hand-written tool loop for each API, with the real clients."""

import asyncio
import inspect
import json
import uuid

import anthropic
import openai

SCHEMA = {"type": "object", "properties": {}, "additionalProperties": True}
NAMES = ("search", "refund")
FACTS = {
    "tides": "The moon pulls the sea twice a day.",
    "comets": "Ice and dust on long orbits.",
    "moss": "It has no roots, and likes shade.",
    "jazz": "Born in New Orleans from blues and ragtime.",
    "granite": "A coarse rock of quartz and feldspar.",
    "sonnets": "Fourteen lines with a turn.",
}


class Agent:
    """`prepare` is given the client, and returns the one to use."""

    def __init__(self, url, prepare=lambda client: client, *, is_streamed=False, is_async=False, **client_options):
        self.is_streamed, self.is_async, self.options = is_streamed, is_async, {}
        self.history, self.ran, self.reply = [], [], None
        self.client = prepare(self.connect(url, **{"api_key": "sk-test-of-the-guardrail", **client_options}))

    def connect(self, url, **options):
        return (openai.AsyncOpenAI if self.is_async else openai.OpenAI)(base_url=f"{url}/v1", **options)

    def run(self, script, steps=20):
        self.history.append({"role": "user", "content": f"What is our refund policy? [{script}]"})
        return self.go_on(steps)

    def go_on(self, steps=20):
        for _ in range(steps):
            self.reply = self.ask()
            if not (calls := self.keep(self.reply)):
                break
            self.ran += [name for _, name, _ in calls]
            self.add_results([(id_, FACTS.get(given.get("query"), "Nothing found.")) for id_, _, given in calls])
        return self.reply

    def ask(self):
        resource, request = self.request()
        request |= self.options
        if self.is_async:
            return EVENT_LOOP.run_until_complete(self._ask_async(resource, request))
        if not self.is_streamed:
            return resource.create(**request)
        with resource.stream(**request) as stream:
            return getattr(stream, self.final)()

    async def _ask_async(self, resource, request):
        if not self.is_streamed:
            return await resource.create(**request)
        async with resource.stream(**request) as stream:
            final = getattr(stream, self.final)()
            return await final if inspect.isawaitable(final) else final


class Chat(Agent):
    final = "get_final_completion"

    def request(self):
        tools = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in NAMES]
        return self.client.chat.completions, {"model": "gpt-4o-mini", "messages": self.history, "tools": tools}

    def keep(self, reply):
        message = reply.choices[0].message
        self.text = message.content
        self.history.append(message.model_dump(exclude_none=True))
        return [(call.id, call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]

    def add_results(self, results):
        self.history += [{"role": "tool", "tool_call_id": id_, "content": text} for id_, text in results]


def calls_by_choice(reply):
    return [[call.function.name for call in each.message.tool_calls or ()] for each in reply.choices]


class Responses(Agent):
    final = "get_final_response"

    def request(self):
        tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in NAMES]
        return self.client.responses, {"model": "gpt-4o-mini", "input": self.history, "tools": tools}

    def keep(self, reply):
        self.text = reply.output_text
        self.history += [item.model_dump(exclude_none=True) for item in reply.output]
        calls = [item for item in reply.output if item.type == "function_call"]
        return [(call.call_id, call.name, json.loads(call.arguments)) for call in calls]

    def add_results(self, results):
        self.history += [{"type": "function_call_output", "call_id": id_, "output": text} for id_, text in results]


class StoredResponses(Responses):
    def keep(self, reply):
        calls = super().keep(reply)
        self.history, self.options["previous_response_id"] = [], reply.id
        return calls


class Conversations(Responses):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.options["conversation"] = f"conv_{uuid.uuid4().hex}"

    def keep(self, reply):
        calls, self.history = super().keep(reply), []
        return calls


class Messages(Agent):
    final = "get_final_message"

    def connect(self, url, **options):
        return (anthropic.AsyncAnthropic if self.is_async else anthropic.Anthropic)(base_url=url, **options)

    def request(self):
        tools = [{"name": name, "input_schema": SCHEMA} for name in NAMES]
        request = {"model": "claude-opus-4-6", "max_tokens": 2048, "thinking": {"type": "adaptive"}, "tools": tools}
        return self.client.messages, {**request, "messages": self.history}

    def keep(self, reply):
        self.text = "".join(block.text for block in reply.content if block.type == "text")
        self.history.append({"role": "assistant", "content": reply.content})
        return [(block.id, block.name, block.input) for block in reply.content if block.type == "tool_use"]

    def add_results(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": id_, "content": text} for id_, text in results]
        self.history.append({"role": "user", "content": blocks})


EVENT_LOOP = asyncio.new_event_loop()
APIS = [Chat, Responses, StoredResponses, Messages]
