"""A shop's support chat: FastAPI and LangGraph, with a guard that refuses a second refund and ends a stuck run well."""

import json
import os
from collections.abc import AsyncIterator
from typing import Literal

from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command
from pydantic import BaseModel
from scripted_model import ScriptedModel

from otel_loopguard import Budget, Policy, ToolPolicy
from otel_loopguard.integrations.langgraph import add_loopguard_router

POLICY = Policy(tools={"refund": ToolPolicy(max_identical_calls=1)}, budget=Budget(max_steps=20))
INSTRUCTIONS = SystemMessage("You answer a shop's customers. Use the tools, and be brief.")

refunds: list[int] = []


def refund(order: int) -> str:
    """Pay an order back to the customer."""
    refunds.append(order)
    return f"Order {order} is refunded."


def track_parcel(order: int) -> str:
    """Ask the carrier where an order's parcel is."""
    return "The carrier has no record of this parcel."


def ask_warehouse(order: int) -> str:
    """Ask the warehouse about an order."""
    return f"Order {order} leaves the warehouse tomorrow."


TOOLS = [refund, track_parcel, ask_warehouse]
model = ChatOpenAI(model=name, stream_usage=True) if (name := os.environ.get("OPENAI_MODEL")) else ScriptedModel()
checkpointer = InMemorySaver()


async def call_model(state: MessagesState) -> dict:
    return {"messages": [await model.bind_tools(TOOLS).ainvoke([INSTRUCTIONS, *state["messages"]])]}


def build_graph(on_stop: str):
    builder = StateGraph(MessagesState)
    builder.add_node("model", call_model)
    builder.add_node("tools", ToolNode(TOOLS))
    builder.add_edge(START, "model")
    builder.add_conditional_edges("model", tools_condition)
    add_loopguard_router(builder, "tools", "model", on_stop=on_stop, model=model, policy=POLICY)
    return builder.compile(checkpointer)


graphs = {on_stop: build_graph(on_stop) for on_stop in ("answer", "ask")}
app = FastAPI()


class Message(BaseModel):
    text: str
    on_stop: Literal["answer", "ask"] = "answer"


class Approval(BaseModel):
    approved: bool
    guidance: str = ""


@app.post("/chats/{chat}/messages")
async def post_message(chat: str, message: Message) -> StreamingResponse:
    events = run(message.on_stop, {"messages": [HumanMessage(message.text)]}, chat)
    return StreamingResponse(events, media_type="application/x-ndjson")


@app.post("/chats/{chat}/approval")
async def post_approval(chat: str, approval: Approval) -> StreamingResponse:
    state = await graphs["ask"].aget_state(thread_of(chat))
    if not state.interrupts:
        raise HTTPException(409, "This chat is not waiting for an approval.")
    reply = approval.approved and (approval.guidance or True)
    return StreamingResponse(run("ask", Command(resume=reply), chat), media_type="application/x-ndjson")


@app.get("/refunds")
async def get_refunds() -> list[int]:
    return refunds


def thread_of(chat: str) -> dict:
    return {"configurable": {"thread_id": chat}}


async def run(on_stop: str, given: dict | Command, chat: str) -> AsyncIterator[str]:
    """A line of JSON for each piece of the answer, or one for the question that the run waits on."""
    async for mode, item in graphs[on_stop].astream(given, thread_of(chat), stream_mode=["messages", "updates"]):
        if mode == "messages" and isinstance(item[0], AIMessage) and item[0].text:
            yield json.dumps({"text": item[0].text}) + "\n"
        elif mode == "updates" and "__interrupt__" in item:
            yield json.dumps({"approval": item["__interrupt__"][0].value["question"]}) + "\n"
