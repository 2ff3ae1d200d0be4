"""Token counts and prices, as providers and instrumentors write them."""

import json

import pytest

from otel_loopguard import Budget, Policy, Price, decision

# Each says: 1,000 tokens in, of which 600 were read from the cache and 100 written to it, and 50 tokens out.
USAGE_OBJECTS = {
    "openai": {
        "prompt_tokens": 1000,
        "completion_tokens": 50,
        "prompt_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 100},
        "completion_tokens_details": {"reasoning_tokens": 30},
    },
    "anthropic": {
        "input_tokens": 300,
        "cache_read_input_tokens": 600,
        "cache_creation_input_tokens": 100,
        "output_tokens": 50,
    },
    "gateway": {
        "prompt_tokens": 1000,
        "cache_read_input_tokens": 600,
        "cache_creation_input_tokens": 100,
        "completion_tokens": 50,
    },
    "bedrock": {"inputTokens": 300, "cacheReadInputTokens": 600, "cacheWriteInputTokens": 100, "outputTokens": 50},
    "langchain": {
        "input_tokens": 1000,
        "output_tokens": 50,
        "input_token_details": {"cache_read": 600, "cache_creation": 100},
    },
    "langfuse": {
        "input": 280,
        "input_audio": 20,
        "input_cache_read": 600,
        "input_cache_creation_5m": 100,
        "output": 20,
        "output_reasoning": 30,
        "total": 1050,
    },
    "langfuse with overlapping types": {
        "input": 1000,
        "input_cache_read": 600,
        "input_cache_creation": 100,
        "output": 50,
        "output_reasoning": 30,
        "total": 1050,
    },
}
PRICES = {"mine": Price(input=1, cached_input=10, cache_write=100, output=1000)}
COST = (300 + 600 * 10 + 100 * 100 + 50 * 1000) / 1e6
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 50}


def totals(rig, attributes):
    with rig.span():
        rig.timed("call", attributes)
        return decision().totals


def generation(usage):
    fields = {"type": "generation", "model.name": "mine", "usage_details": json.dumps(usage)}
    return {f"langfuse.observation.{key}": value for key, value in fields.items()}


@pytest.mark.parametrize("provider", USAGE_OBJECTS)
def test_each_providers_usage_object(make_rig, provider):
    found = totals(make_rig(Policy(prices=PRICES)), generation(USAGE_OBJECTS[provider]))
    assert (found.input_tokens, found.output_tokens, found.cost_usd) == (1000, 50, pytest.approx(COST))


def test_geminis_thinking_is_output(rig):
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 20, "thoughtsTokenCount": 30}
    assert totals(rig, generation(usage)).output_tokens == 50


@pytest.mark.parametrize(
    "usage", [[], {"input": "many"}, {"input_tokens": -1}, {"prompt_tokens": True}, {"input": 1e99}]
)
def test_counts_that_make_no_sense_are_left_out(rig, usage):
    found = totals(rig, generation(usage))
    assert (found.steps, found.tokens) == (1, 0)


@pytest.mark.parametrize("key", ["cache_write.input_tokens", "cache_creation.input_tokens", "cache_write_input_tokens"])
def test_each_spelling_of_the_cache_write_count(make_rig, key):
    cache = {"gen_ai.usage.cache_read.input_tokens": 600, f"gen_ai.usage.{key}": 100, "gen_ai.request.model": "mine"}
    assert totals(make_rig(Policy(prices=PRICES)), CHAT | cache).cost_usd == pytest.approx(COST)


@pytest.mark.parametrize(
    ("provider", "model"),
    [
        ("aws.bedrock", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"),
        (None, "us.anthropic.claude-sonnet-4-5-20250929-v1:0"),
        (None, "groq/llama-3.3-70b-versatile"),
        ("openai", "claude-sonnet-4-5"),
        ("a gateway of ours", "gpt-4o"),
    ],
)
def test_the_catalogue_has_a_price(rig, provider, model):
    assert totals(rig, CHAT | {"gen_ai.provider.name": provider, "gen_ai.request.model": model}).cost_usd > 0


def test_the_cure_for_an_unknown_model_is_not_to_install_what_is_installed(make_rig, caplog):
    totals(make_rig(Policy(budget=Budget(max_cost_usd=1))), CHAT | {"gen_ai.request.model": "our-own"})
    assert "Policy(prices=...)" in caplog.text
    assert "install" not in caplog.text


def test_an_unknown_operation_uses_tokens_but_is_no_step(rig):
    found = totals(rig, CHAT | {"gen_ai.operation.name": "rerank"})
    assert (found.steps, found.tokens) == (0, 1050)


def test_an_unknown_operation_that_repeats_the_totals_inside_it_adds_nothing(rig):
    with rig.span():
        with rig.span("workflow", CHAT | {"gen_ai.operation.name": "invoke_workflow"}):
            rig.timed("chat", CHAT)
        assert decision().totals.tokens == 1050
