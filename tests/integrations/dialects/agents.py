"""The same small agent in each framework, as its own manual would have it. None of them knows of the guard.

Each function returns one that runs a task. Imports are inside, because no environment has every framework.
"""

import asyncio
import collections
import json

from opentelemetry import trace

MODEL = "gpt-4o-mini"
_polls = collections.Counter()


def search(query: str) -> str:
    """Search the help pages.

    Args:
        query: What to look for.
    """
    return "No results found." if "refund" in query else f"One page is about {query}."


def get_job_status(job_id: str) -> str:
    """Say how far a job has come.

    Args:
        job_id: The job.
    """
    _polls[job_id] += 1
    return ["queued", "running 40%", "running 85%", "done"][min(_polls[job_id], 4) - 1]


TOOLS = [search, get_job_status]
BY_NAME = {tool.__name__: tool for tool in TOOLS}


def _in_a_span(run):
    """A loop with no framework has no span around it, unless its author opens one."""
    return trace.get_tracer("app").start_as_current_span("agent")(run)


def _openai_loop(client, functions):
    tools = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in functions]

    def run(task):
        messages = [{"role": "user", "content": task}]
        while True:
            reply = client.chat.completions.create(model=MODEL, messages=messages, tools=tools).choices[0].message
            if not reply.tool_calls:
                return
            messages.append(reply.model_dump(exclude_none=True))
            for call in reply.tool_calls:
                result = functions[call.function.name](**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    return run


def openai_loop():
    from openai import OpenAI

    return _in_a_span(_openai_loop(OpenAI(), BY_NAME))


def openai_loop_with_mcp():
    from fastmcp import Client, FastMCP
    from openai import OpenAI

    async def call(name, arguments):
        async with Client(FastMCP("help", tools=TOOLS)) as client:
            return (await client.call_tool(name, arguments)).data

    functions = {name: lambda name=name, **arguments: asyncio.run(call(name, arguments)) for name in BY_NAME}
    return _in_a_span(_openai_loop(OpenAI(), functions))


def _langfuse():
    from langfuse import Langfuse
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    return Langfuse(public_key="pk", secret_key="sk", base_url="http://127.0.0.1", span_exporter=InMemorySpanExporter())


def openai_loop_with_langfuse():
    from langfuse import observe
    from langfuse.openai import OpenAI

    _langfuse()
    functions = {name: observe(as_type="tool")(tool) for name, tool in BY_NAME.items()}
    return observe(as_type="agent")(_openai_loop(OpenAI(), functions))


def anthropic_loop():
    from anthropic import Anthropic

    client, tools = Anthropic(), [{"name": name, "input_schema": {"type": "object"}} for name in BY_NAME]

    def run(task):
        messages = [{"role": "user", "content": task}]
        while True:
            reply = client.messages.create(model="claude-haiku-4-5", max_tokens=99, messages=messages, tools=tools)
            if reply.stop_reason != "tool_use":
                return
            results = [
                {"type": "tool_result", "tool_use_id": call.id, "content": BY_NAME[call.name](**call.input)}
                for call in reply.content
            ]
            said = [call.model_dump(exclude_none=True) for call in reply.content]
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": results}]

    return _in_a_span(run)


def langchain(**config):
    from langchain.agents import create_agent

    agent = create_agent(f"openai:{MODEL}", TOOLS, name="help_agent")
    return _in_a_span(lambda task: agent.invoke({"messages": [{"role": "user", "content": task}]}, config))


def langchain_with_langfuse():
    from langfuse.langchain import CallbackHandler

    _langfuse()
    return langchain(callbacks=[CallbackHandler()])


def pydantic_ai(**tools):
    from pydantic_ai import Agent

    Agent.instrument_all()
    return Agent(f"openai-chat:{MODEL}", name="helper", **(tools or {"tools": TOOLS})).run_sync


def _mcp_toolset():
    from fastmcp import FastMCP
    from pydantic_ai.mcp import MCPToolset

    return MCPToolset(FastMCP("help", tools=TOOLS))


def pydantic_ai_with_mcp():
    return pydantic_ai(toolsets=[_mcp_toolset()])


def pydantic_ai_with_prefixed_mcp():
    # The scripted model takes any tool whose name starts with the one that it wants.
    toolset = _mcp_toolset()
    own = [toolset.filtered(lambda _, tool, name=name: tool.name == name).prefixed(name) for name in BY_NAME]
    return pydantic_ai(toolsets=own)


def openai_agents():
    from agents import Agent, Runner, function_tool

    agent = Agent("helper", model=MODEL, tools=[function_tool(tool) for tool in TOOLS])
    return lambda task: Runner.run_sync(agent, task, max_turns=20)


def smolagents():
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    return ToolCallingAgent([tool(each) for each in TOOLS], OpenAIModel(MODEL), verbosity_level=-1).run


def autogen():
    from autogen_agentchat.agents import AssistantAgent
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    async def run(task):
        client = OpenAIChatCompletionClient(model=MODEL)
        await AssistantAgent("helper", client, tools=TOOLS, max_tool_iterations=20).run(task=task)
        await client.close()

    return lambda task: asyncio.run(run(task))


def agent_framework():
    from agent_framework import Agent
    from agent_framework.openai import OpenAIChatCompletionClient

    async def run(task):
        await Agent(OpenAIChatCompletionClient(model=MODEL), name="helper", tools=TOOLS).run(task)

    return lambda task: asyncio.run(run(task))


def agno():
    from agno.agent import Agent
    from agno.models.openai import OpenAIChat

    return lambda task: Agent(name="helper", model=OpenAIChat(MODEL), tools=TOOLS, telemetry=False).run(task)


def haystack():
    from haystack.components.agents import Agent
    from haystack.components.generators.chat import OpenAIChatGenerator
    from haystack.dataclasses import ChatMessage
    from haystack.tools import tool

    agent = Agent(chat_generator=OpenAIChatGenerator(model=MODEL), tools=[tool(each) for each in TOOLS])
    return lambda task: agent.run(messages=[ChatMessage.from_user(task)])


def haystack_traced():
    from haystack import tracing
    from haystack_integrations.tracing.opentelemetry import OpenTelemetryTracer

    tracing.enable_tracing(OpenTelemetryTracer(trace.get_tracer("haystack")))
    return haystack()


def llamaindex():
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.openai import OpenAI

    async def run(task):
        await FunctionAgent(llm=OpenAI(MODEL), tools=TOOLS, streaming=False).run(task)

    return lambda task: asyncio.run(run(task))


def llamaindex_traced():
    from llama_index.observability.otel import LlamaIndexOpenTelemetry
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider = trace.get_tracer_provider()
    LlamaIndexOpenTelemetry(tracer_provider=provider, span_exporter=InMemorySpanExporter()).start_registering()
    return llamaindex()


def strands():
    from strands import Agent, tool
    from strands.models.openai import OpenAIModel

    tools = [tool(each) for each in TOOLS]
    return lambda task: Agent(OpenAIModel(model_id=MODEL), tools=tools, callback_handler=None)(task)


def google_adk():
    from google.adk.agents import Agent
    from google.adk.models.lite_llm import LiteLlm
    from google.adk.runners import InMemoryRunner

    agent = Agent(name="helper", model=LiteLlm(f"openai/{MODEL}"), tools=TOOLS)
    return lambda task: asyncio.run(InMemoryRunner(agent).run_debug(task, quiet=True))


def crewai():
    from crewai import LLM, Agent, Crew, Task
    from crewai.tools import tool

    def run(task):
        tools = [tool(each) for each in TOOLS]
        agent = Agent(role="helper", goal="Help.", backstory="Helps.", llm=LLM(model=MODEL), tools=tools)
        Crew(agents=[agent], tasks=[Task(description=task, expected_output="An answer.", agent=agent)]).kickoff()

    return run
