"""Token counts, from the usage object of any model provider. Nothing here raises, whatever the value."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._core.steps import Usage

MAX_COUNT = 10**15

_INPUT = ("prompt_tokens", "input_tokens", "inputTokens", "promptTokenCount", "prompt_token_count")
_OUTPUT = ("completion_tokens", "output_tokens", "outputTokens", "candidatesTokenCount", "candidates_token_count")
_INPUT_DETAILS = ("prompt_tokens_details", "input_tokens_details", "input_token_details")
# Some providers count the cache inside the input. Anthropic and Bedrock count it beside.
_CACHED_INSIDE = (
    "cached_input_tokens",
    "cachedInputTokens",
    "cachedContentTokenCount",
    "cached_content_token_count",
    "prompt_cache_hit_tokens",
)
_CACHED_BESIDE = ("cache_read_input_tokens", "cacheReadInputTokens")
_WRITTEN_BESIDE = ("cache_creation_input_tokens", "cacheWriteInputTokens", "cacheCreationInputTokens")
_TOTAL = ("total_tokens", "totalTokens", "totalTokenCount", "total_token_count")
# Gemini counts thinking beside the output.
_OUTPUT_BESIDE = ("thoughtsTokenCount", "thoughts_token_count")


def provider_usage(counts: object, cost_usd: float | None = None) -> Usage | None:
    """Usage as OpenAI, Anthropic, Gemini, Bedrock, LangChain or Langfuse reports it. None if there is none."""
    if not isinstance(counts, Mapping):
        return make_usage(None, None, cost_usd=cost_usd)
    if first_amount(counts, "input", "output") is not None:
        return _usage_by_type(counts, cost_usd)
    details: Mapping[str, Any] = next((d for key in _INPUT_DETAILS if isinstance(d := counts.get(key), Mapping)), {})
    cached = first_amount(details, "cached_tokens", "cache_read") or first_amount(counts, *_CACHED_INSIDE)
    written = first_amount(details, "cache_write_tokens", "cache_creation", "cache_creation_tokens")
    cached_beside = first_amount(counts, *_CACHED_BESIDE) or 0
    written_beside = first_amount(counts, *_WRITTEN_BESIDE) or 0
    used, made = first_amount(counts, *_INPUT), first_amount(counts, *_OUTPUT)
    # A gateway that answers in OpenAI's form has added the cache in already, and keeps Anthropic's keys too.
    if "prompt_tokens" not in counts and cached_beside + written_beside:
        used = (used or 0) + cached_beside + written_beside
    if thinking := first_amount(counts, *_OUTPUT_BESIDE):
        made = (made or 0) + thinking
    total = first_amount(counts, *_TOTAL)
    usage = make_usage(used, made, cached or cached_beside, written or written_beside, cost_usd, total)
    kept = each if isinstance(each := counts.get("cache_creation"), Mapping) else details
    tier = "fast" if counts.get("speed") == "fast" else counts.get("service_tier")
    return with_rates(usage, first_amount(kept, "ephemeral_1h_input_tokens"), tier)


def make_usage(
    input_tokens: float | None,
    output_tokens: float | None,
    cached: float | None = None,
    cache_write: float | None = None,
    cost_usd: float | None = None,
    total: float | None = None,
) -> Usage | None:
    """What a total has beyond the other counts is output, such as Gemini's thinking."""
    if input_tokens is None and output_tokens is None and cost_usd is None and not total:
        return None
    used, made, cached, cache_write = (int(each or 0) for each in (input_tokens, output_tokens, cached, cache_write))
    cache, total = cached + cache_write, int(total or 0)
    if cache > used or total == used + made + cache:  # so the input left the cache out
        used += cache
    if input_tokens is None:
        used = max(used, total - made)
    return Usage(used, max(made, total - used), cached, cache_write, cost_usd)


def with_rates(usage: Usage | None, cache_write_1h: float | None, tier: object) -> Usage | None:
    """Add what makes the same tokens cost more, or less."""
    if usage is not None:
        usage.cache_write_1h_tokens = min(int(cache_write_1h or 0), usage.cache_write_tokens)
        usage.tier = tier.lower()[:32] if isinstance(tier, str) else None
    return usage


def first_amount(values: Mapping[str, Any], *keys: str) -> float | None:
    """The first of these keys that holds a number of zero or more, or the text of one."""
    for key in keys:
        if key not in values:
            continue
        value = values[key]
        if isinstance(value, str):
            try:
                value = float(value[:400])
            except ValueError:
                continue
        if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < MAX_COUNT:
            return value
    return None


def _usage_by_type(counts: Mapping[Any, Any], cost_usd: float | None) -> Usage | None:
    """Langfuse's form, in which `input` and `output` are what is left after types such as `output_reasoning`."""
    amounts = {key: first_amount(counts, key) or 0 for key in counts if isinstance(key, str)}

    def total_of(*words: str) -> float:
        return sum(amount for key, amount in amounts.items() if any(word in key for word in words))

    used, made = amounts.get("input", 0), amounts.get("output", 0)
    if used + made != amounts.get("total"):  # otherwise the other types are parts of these two
        used, made = total_of("input"), total_of("output")
    return make_usage(used, made, total_of("cached", "cache_read"), total_of("cache_creation", "cache_write"), cost_usd)
