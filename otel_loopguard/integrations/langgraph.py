"""A hand-built LangGraph graph: `add_loopguard_router(builder, "tools", "model")` in place of that edge."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any, cast

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.runnables import Runnable, RunnableLambda
from langgraph.channels import LastValue
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Overwrite, Send

from .._core.decision import Decision
from .._guard.guard import Guard
from .._guard.policy_file import PolicySource
from . import _graph_messages as graph
from ._graph_messages import IS_FOLLOWED, MESSAGES, field_of, pending_calls, stop_decision
from ._graph_run import CURE, Sent, in_run, sent_for_reply
from ._hook import Hook, current_stop
from ._host import contained, guard_for, warn
from ._verdict import METADATA_KEY, Verdict
from ._words import OnStop, check_on_stop

__all__ = ["add_loopguard_router", "stop_decision"]

_Builder = StateGraph[Any, Any, Any, Any]
_START = "_loopguard_start"
_NOT_WRAPPED = (
    "This LangGraph does not let the router into a ToolNode, so its calls are not checked before they run. Make it as "
    "ToolNode(tools, wrap_tool_call=hook.wrap_tool_call, awrap_tool_call=hook.awrap_tool_call), with "
    "hook = otel_loopguard.integrations.langchain.LoopGuardMiddleware()."
)


def add_loopguard_router(
    builder: _Builder,
    source: str | None,
    target: str,
    *,
    on_stop: str | Callable[[Decision], str] = END,
    name: str = "loopguard",
    model: Runnable[Any, Any] | None = None,
    policy: PolicySource = None,
    guard: Guard | None = None,
) -> None:
    """Add a node that leads on to `target` until the guard says stop. It is asked at START and in each `ToolNode` too.

    Advice and the closing message go to the state's `messages`, if it has them. A key `loopguard` in the state
    gets the decision as a dict, on a new warning and on a stop, and otherwise None.

    Args:
        source: The node that leads to it. With None, route to `name` yourself.
        on_stop: "answer", "ask", "raise", a function from the decision to text, or the name of a node, which wins.
        model: The model that your node calls, for the final answer. Without it `target` is asked to, and no tool runs.
        policy: A `Policy` or the path of one. With neither this nor `guard`, the processor's applies, if there is one.
    """
    if not isinstance(on_stop, str):
        check_on_stop(on_stop, can_pause=True)  # now, and not in `compile`
    router = _Router(builder, name, (target,), on_stop, model, guard_for(policy, guard))
    builder.add_node(name, router.route)
    if source is not None:
        builder.add_edge(source, name)
    compile_graph = builder.compile

    def wire_and_compile(*args: Any, **kwargs: Any) -> Any:
        """Not before now are all the nodes and edges there."""
        router.wire()
        return compile_graph(*args, **kwargs)

    vars(builder)["compile"] = wire_and_compile


@dataclass
class _Router:
    builder: _Builder
    name: str
    targets: tuple[str, ...]
    on_stop: str | Callable[[Decision], str]
    model: Runnable[Any, Any] | None
    guard: Guard | None
    is_at_start: bool = False

    def wire(self) -> None:
        """A second call changes nothing."""
        nodes, ask = self.builder.nodes, f"{self.name}.ask"
        if self._hook.on_stop == "ask" and ask not in nodes:
            self.builder.add_node(ask, self.ask, destinations=(*self.targets, END))
        nodes[self.name] = replace(nodes[self.name], ends=(*self.targets, self._exit, *([ask] if ask in nodes else [])))
        for name, node in nodes.items():
            if isinstance(node.runnable, ToolNode):
                nodes[name] = replace(node, runnable=_guarded(node.runnable, self.guard))
        if not any(name.startswith(_START) for name in self.builder.branches[START]):
            self._wire_start()

    def route(self, state: Any) -> Command[Any]:
        with contained():
            history = field_of(state, MESSAGES) or []
            with in_run(self.guard, history):
                verdict = self._verdict(history)
            sent = sent_for_reply.get(next((each for each in reversed(history) if isinstance(each, AIMessage)), None))
            if verdict.ending == "ask":
                # A `Send` is stored, and the run goes on as a new loop, perhaps elsewhere, which knows of no stop.
                waiting = {"question": verdict.question, MESSAGES: history, "sent": sent}
                return Command(goto=Send(f"{self.name}.ask", waiting))
            return self._obey(verdict, history, sent)
        return Command(goto=self.targets)

    def ask(self, state: Any) -> Command[Any]:
        reply = graph.wait_for_reply(state["question"])
        with in_run(self.guard):
            verdict = self._hook.after_reply(state["question"], reply)
        if verdict.ending and self.model is None:  # nothing would keep the new loop from its tools
            verdict = replace(verdict, ending="close")
        return self._obey(verdict, state[MESSAGES], state.get("sent"))

    @property
    def _exit(self) -> str:
        is_ours = self.on_stop in ("answer", "ask", "raise") and self.on_stop not in self.builder.nodes
        return self.on_stop if isinstance(self.on_stop, str) and not is_ours else END

    @property
    def _hook(self) -> Hook:
        return Hook(None if self.on_stop == self._exit else cast(OnStop, self.on_stop), CURE, "model")

    def _wire_start(self) -> None:
        """A run goes by way of a node of ours if it is stopped already, as by a quota, or has an old stop to clear."""
        builder = self.builder
        firsts = sorted(end for start, end in builder.edges if start == START)
        builder.edges -= {(START, first) for first in firsts}
        start = replace(self, name=f"{self.name}.start", targets=tuple(firsts), is_at_start=True)
        branches = builder.branches.pop(START)
        # LangGraph cannot draw one edge both with a label and without.
        is_drawn = any(self._exit in (branch.ends or {}).values() for branch in branches.values())
        builder.add_node(start.name, start.route, destinations=() if is_drawn else (self._exit,))

        def is_diverted(state: Any) -> object:
            return current_stop() or stop_decision(state)

        for name, branch in branches.items():
            builder.branches[START][f"{_START} {name}"] = branch._replace(
                path=self._unless(is_diverted, [start.name], branch.path),
                ends=branch.ends and {**branch.ends, start.name: start.name},
            )
            builder.branches[start.name][name] = branch._replace(
                path=self._unless(lambda _: current_stop(), [], branch.path)
            )
        if firsts:
            builder.add_conditional_edges(START, self._unless(is_diverted, [start.name], firsts), [*firsts, start.name])

    def _unless(self, is_held: Callable[[Any], object], instead: list[str], way_on: Any) -> Runnable[Any, Any]:
        """The function of a conditional edge. `way_on` is a list of nodes, or the edge's own function."""

        def choose(state: Any) -> Any:
            with contained(), in_run(self.guard):  # which also finds the run before its first call
                if is_held(state):
                    return instead
            return way_on

        return RunnableLambda(choose, name=_START)

    def _verdict(self, history: Sequence[Any]) -> Verdict:
        if pending_calls(history) and current_stop() is None:  # advice cannot come between a call and its result
            return Verdict()
        has_results = graph.ends_with_result(history)
        return self._hook.before_model(has_called=not self.is_at_start, expects_spans=has_results)

    def _obey(self, verdict: Verdict, history: Sequence[Any], sent: Any) -> Command[Any]:
        update: dict[str, Any] = verdict.metadata if METADATA_KEY in self.builder.channels else {}
        has_messages = MESSAGES in self.builder.channels
        target_answers = verdict.ending == "answer" and self.model is None and graph.ends_with_result(history)
        if verdict.ending is None or (target_answers and not pending_calls(history)):
            edited = [_unfollowed(message) for message in history] if self.is_at_start else history
            if verdict.note and not pending_calls(history):
                edited = _with_verdict(edited, verdict)
            if has_messages and (edit := self._edit(history, edited)):
                update[MESSAGES] = edit
            return Command(update=update, goto=self.targets)
        if has_messages:
            update[MESSAGES] = self._ended(history, verdict, sent)
        return Command(update=update, goto=self._exit)

    def _ended(self, history: Sequence[Any], verdict: Verdict, sent: Any) -> object:
        """The update that adds the final answer, with the note that asked for it, or else the closing message."""
        added = graph.not_run(history)
        request = graph.noted([*history, *added], verdict.note or "")
        answer = None
        if self.model is not None and verdict.calls_model:
            with verdict.model_call():
                answer = self._final_answer(self.model, request, sent)
        last = answer or graph.closing(verdict)
        last.response_metadata.update(verdict.metadata)
        if self._exit != END:
            last.response_metadata[IS_FOLLOWED] = True
        if answer:
            edit = self._edit(history, request)
            return [*edit, last] if isinstance(edit, list) else Overwrite([*request, last])
        # Without a reducer, an update replaces the history.
        return [*history, *added, last] if isinstance(self.builder.channels[MESSAGES], LastValue) else [*added, last]

    def _final_answer(self, model: Any, history: list[Any], sent: Sent | None) -> AIMessage | None:
        """It needs the tools and the system prompt that the graph's own node has `sent`, or else a guess at them."""
        if isinstance(chat := getattr(model, "bound", model), BaseChatModel):
            options = dict(getattr(model, "kwargs", {}))
            tools, system = sent or (options.get("tools") or self._tools(), [])
            history = history if isinstance(history[0], SystemMessage) else [*system, *history]
            if tools:
                with suppress(NotImplementedError):
                    others = {key: value for key, value in options.items() if key not in ("tools", "tool_choice")}
                    model = chat.bind_tools(tools, tool_choice=graph.no_tool_of(chat)).bind(**others)
        reply = model.invoke(history)
        return reply if isinstance(reply, AIMessage) and reply.text.strip() and not reply.tool_calls else None

    def _tools(self) -> list[Any]:
        nodes = [node.runnable for node in self.builder.nodes.values() if isinstance(node.runnable, ToolNode)]
        return list({name: tool for node in nodes for name, tool in node.tools_by_name.items()}.values())

    def _edit(self, history: Sequence[Any], edited: Sequence[Any]) -> object:
        """An update that changes the history in such a way that `stream_mode="messages"` sees no new message."""
        changed = [new for new, old in zip_longest(edited, history) if new is not old]
        if not changed:
            return None
        channel = self.builder.channels[MESSAGES]
        if isinstance(channel, LastValue):
            if history and len(edited) > len(history):
                edited[-1].id = field_of(history[-1], "id")  # the stream goes by ids, and nothing else does here
            return edited
        trial = channel.copy()
        trial.update([changed, changed])
        if all(message.id for message in changed) and len(trial.get()) == len(changed):  # the reducer replaces by id
            return [message.model_dump() for message in changed]
        return Overwrite(edited)


def _with_verdict(history: Sequence[Any], verdict: Verdict) -> list[Any]:
    *earlier, last = graph.noted(history, verdict.note or "")
    if verdict.ending:
        last.response_metadata = {**last.response_metadata, **verdict.metadata, IS_FOLLOWED: True}
    return [*earlier, last]


def _unfollowed(message: Any) -> Any:
    """What a new run adds after an earlier run's stop is no part of that ending."""
    metadata = getattr(message, "response_metadata", {})
    if not metadata.get(IS_FOLLOWED):
        return message
    return message.model_copy(update={"response_metadata": {**metadata, IS_FOLLOWED: False}})


def _guarded(node: ToolNode, guard: Guard | None) -> ToolNode:
    """A copy, since the node may be in other graphs too. Its own wrappers stay outside ours.

    A node takes wrappers only when it is made, and does not show the settings that a new one would need.
    """
    if any(str(getattr(value, "__module__", "")).startswith(f"{__package__}.") for value in vars(node).values()):
        return node  # it has a wrapper of ours
    guarded, ours = copy.copy(node), graph.ChecksTools(guard)
    try:
        vars(guarded).update(func=guarded._func, afunc=guarded._afunc)
        guarded._wrap_tool_call = _Around(node._wrap_tool_call, ours.wrap_tool_call)
        # With only a synchronous wrapper, the node uses that under `ainvoke` too.
        if node._awrap_tool_call or not node._wrap_tool_call:
            guarded._awrap_tool_call = _Around(node._awrap_tool_call, ours.awrap_tool_call)
    except AttributeError:
        warn(_NOT_WRAPPED)
        return node
    return guarded


@dataclass
class _Around:
    outer: Callable[..., Any] | None
    inner: Callable[..., Any]

    def __call__(self, request: Any, handler: Any) -> Any:
        inner = partial(self.inner, handler=handler)
        return self.outer(request, inner) if self.outer else inner(request)
