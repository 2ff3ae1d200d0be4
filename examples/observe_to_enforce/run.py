"""A research agent with a scripted model, to make the runs that docs/observe-to-enforce.md works on.

Most questions can be answered. On the others the agent seldom repeats itself: it rewords its search, finds less and
less that is new, and gives up after 20 to 30 steps. Now and then the search is down for a while, and the agent rightly
asks again. The guard is set up by the LOOPGUARD_* variables alone.
"""

import argparse
import json
import logging
import random

from opentelemetry.sdk.trace import TracerProvider

from otel_loopguard import LoopGuardProcessor, should_stop

STARTS = ("bal", "cor", "dun", "fen", "gar", "hol", "kir", "lam")
WORDS = [start + end for start in STARTS for end in ("by", "ton", "wick", "ford", "mere", "stead", "holm", "dale")]
DOLLARS_A_TOKEN = 3e-6


def scripted_steps(chance, is_answerable):
    """Yields each step's thought, query and search result."""
    length = chance.randint(3, 7) + int(chance.expovariate(1 / 3)) if is_answerable else chance.randint(20, 30)
    topic, seen = chance.sample(WORDS, 4), []
    familiarity = chance.uniform(0.0, 0.35) if is_answerable else chance.uniform(0.3, 0.7)
    if chance.random() < 0.05:
        yield from [("I will search.", " ".join(topic), "The index is being rebuilt.")] * chance.randint(5, 7)
    for _ in range(length):
        query = " ".join(chance.choice(topic if chance.random() < familiarity else WORDS) for _ in range(3))
        new_lines = [" ".join(chance.sample(WORDS, 7)) for _ in range(6)]
        lines = [chance.choice(seen) if seen and chance.random() < familiarity else line for line in new_lines]
        seen += lines
        yield f"I will look for {query}.", query, "\n".join(lines)


def run_agent(tracer, chance, verbosity, reviews):
    """Returns whether the question was answered, how many steps ran, and whether the guard stopped the run."""
    is_answerable = chance.random() < 0.7
    steps, needs_review = list(scripted_steps(chance, is_answerable)), chance.random() < 0.1
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "researcher"}
    with tracer.start_as_current_span("invoke_agent researcher", attributes=agent) as span:
        for done, (thought, query, result) in enumerate(steps):
            if should_stop():
                span.set_attribute("loopguard.success", False)
                return False, done, True
            call_model(tracer, thought * verbosity, input_tokens=2000 + 300 * done)
            call_tool(tracer, query, result)
        if reviews and needs_review:  # its outcome is known only later
            print(f"{span.get_span_context().trace_id:032x}", "success" if is_answerable else "failure", file=reviews)
        else:
            span.set_attribute("loopguard.success", is_answerable)
    return is_answerable, len(steps), False


def call_model(tracer, thought, input_tokens):
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [{"type": "text", "content": thought}]}]),
        "gen_ai.usage.input_tokens": input_tokens,
        "gen_ai.usage.output_tokens": 50,
        "gen_ai.usage.cost": input_tokens * DOLLARS_A_TOKEN,
    }
    tracer.start_span("chat", attributes=attributes).end()


def call_tool(tracer, query, result):
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "search",
        "gen_ai.tool.call.arguments": json.dumps({"query": query}),
        "gen_ai.tool.call.result": result,
    }
    tracer.start_span("execute_tool search", attributes=attributes).end()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1, help="another seed asks other questions")
    parser.add_argument("--new-model", action="store_true", help="a model that writes three times as much")
    parser.add_argument("--reviews", type=argparse.FileType("w"), help="put some outcomes here, and not on the spans")
    options = parser.parse_args()
    logging.getLogger("otel_loopguard").setLevel(logging.ERROR)

    provider = TracerProvider()
    provider.add_span_processor(LoopGuardProcessor(tracer_provider=provider))
    tracer, chance = provider.get_tracer("researcher"), random.Random(options.seed)
    runs = [run_agent(tracer, chance, 3 if options.new_model else 1, options.reviews) for _ in range(options.runs)]
    provider.shutdown()
    answered, steps, stopped = map(sum, zip(*runs, strict=True))
    print(f"{options.runs} runs: {answered} answered, {stopped} stopped, {steps:,} steps")


if __name__ == "__main__":
    main()
