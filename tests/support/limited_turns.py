"""Random conversations with limited calls. No call may run more often than its limit, and each turn gets its own."""

import asyncio
import json
import random
from collections import Counter
from contextlib import ExitStack, suppress

from otel_loopguard import Policy, ToolPolicy

LIMITS = {"refund": 1, "mail": 2}
POLICY = Policy(
    tools={name: ToolPolicy(max_identical_calls=limit) for name, limit in LIMITS.items()},
    detectors=[],
    max_refusals=None,
)
_ENDINGS = {"done": None, "failed": ValueError, "timed out": TimeoutError, "cancelled": asyncio.CancelledError}


def tool_attributes(tool, order):
    arguments = json.dumps({"order": order})
    return {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool, "gen_ai.tool.call.arguments": arguments}


def play(seed, next_process):
    """`next_process` gives the rig that takes the next request."""
    dice, history = random.Random(seed), []
    for turn in range(3):
        history.append(_message("user", {"type": "text", "content": dice.choice(["Refund it.", "Again, please."])}))
        opening, effects = list(history), Counter()
        for request in range(4):
            rig = next_process()
            with rig.span("request", {"gen_ai.conversation.id": f"chat-{seed}"}):
                for agent in range(dice.randint(1, 2)):
                    # Or else it goes on: after a pause in a new request, or after a hand-over in the same one.
                    is_afresh = not (request or agent) or dice.random() < 0.3
                    with rig.agent(f"agent-{agent}"):
                        if is_afresh:
                            history = list(opening)
                            _ask_model(rig, history)
                        for _ in range(dice.randint(1, 3)):
                            _call(rig, dice, effects, f"seed {seed}, turn {turn}")
                            history.append(_message("tool", {"type": "tool_call_response", "id": "c", "response": "?"}))
                            _ask_model(rig, history)
            assert rig.guard.force_flush()
        history = [*opening, _message("assistant", {"type": "text", "content": "Done."})]


def _message(role, part):
    return {"role": role, "parts": [part]}


def _ask_model(rig, history):
    reply = _message("assistant", {"type": "tool_call", "id": "c", "name": "next", "arguments": {}})
    rig.chat(**{"gen_ai.input.messages": json.dumps(history), "gen_ai.output.messages": json.dumps([reply])})
    history.append(reply)


def _call(rig, dice, effects, where):
    tool, order, ending = dice.choice([*LIMITS]), dice.choice([7, 8]), dice.choice([*_ENDINGS])
    arguments, check = {"order": dice.choice([order, str(order), float(order)])}, None
    if dice.random() < 0.5:
        check = rig.guard.check_call(tool, arguments)
    if check is None or check.allowed:
        with suppress(*filter(None, _ENDINGS.values())), ExitStack() as stack:
            scopes = ["framework", "client"][: dice.randint(1, 2)]
            tracers = (rig.provider.get_tracer(scope) for scope in scopes)
            spans = [
                stack.enter_context(tracer.start_as_current_span(tool, attributes=tool_attributes(tool, order)))
                for tracer in tracers
            ]
            check = check or rig.guard.check_call(tool, arguments)
            if error := _ENDINGS[ending] if check else ValueError:
                raise error("no")
            for span in spans:
                span.set_attribute("gen_ai.tool.call.result", "done")
    assert check.allowed == (effects[tool, order] < LIMITS[tool]), where
    if check and ending != "failed":
        effects[tool, order] += 1
    elif check and dice.random() < 0.5:
        check.release()
