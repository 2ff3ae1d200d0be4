"""The cost of a model call that does not state its own."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping

from .._core.policy import Price
from .._core.steps import Usage

Catalogue = Callable[[str, Usage, str | None], float | None]
"""From a model, its usage and its provider to US dollars."""

_RELEASE_SUFFIX = re.compile(r"[-@](?:\d{4}-?\d\d-?\d\d|latest)$")
_BEDROCK_MODEL = re.compile(r"(?:[a-z-]+\.)?(?:amazon|anthropic|cohere|deepseek|meta|mistral|openai|qwen)\.")
# Names that the catalogue would not know, or would take for another provider's.
_PROVIDER_IDS = {"x_ai": "x-ai", "azure.ai.openai": "azure", "az.ai.openai": "azure", "azure_openai": "azure"}
_REMEMBERED_MODELS = 256


def cost_of(
    model: str, usage: Usage, prices: Mapping[str, Price], catalogue: Catalogue | None, provider: str | None = None
) -> float | None:
    if prices:
        bare = model.rpartition("/")[2]
        for name in (f"{provider}/{model}", model, bare, _RELEASE_SUFFIX.sub("", model), _RELEASE_SUFFIX.sub("", bare)):
            if name in prices:
                return prices[name]._cost_usd(usage)
    return catalogue(model, usage, provider) if catalogue else None


@functools.cache
def load_catalogue() -> Catalogue | None:
    """genai-prices with the data that it ships, if it is installed. This reads files, so never call it in a hook."""
    try:
        import genai_prices
    except ImportError:
        return None

    def price(name: str, provider_id: str | None, usage: Usage) -> float | None:
        counts = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cached_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        try:
            return float(genai_prices.calc_price(counts, name, provider_id=provider_id).total_price)
        except (LookupError, ValueError):
            return None

    @functools.lru_cache(_REMEMBERED_MODELS)
    def find(model: str, provider: str | None) -> tuple[str, str | None] | None:
        return next((entry for entry in _entries(model, provider) if price(*entry, Usage()) is not None), None)

    def look_up(model: str, usage: Usage, provider: str | None) -> float | None:
        entry = find(model, provider)
        return None if entry is None else price(*entry, usage)

    find("gpt-4o", None)  # the first call loads the data
    return look_up


def _entries(model: str, provider: str | None) -> Iterator[tuple[str, str | None]]:
    """The model names and providers under which the catalogue may list a model, the most exact first."""
    prefix, _, rest = model.partition("/")
    bare = model.rpartition("/")[2]
    if provider:
        provider = _PROVIDER_IDS.get(provider.lower(), provider)
        yield model, provider
        # Vercel's AI SDK adds the API, as in "groq.chat".
        yield model, provider.partition(".")[0]
    if rest:
        yield rest, prefix
        yield bare, prefix
    if _BEDROCK_MODEL.match(bare):
        yield bare, "aws"
    # The provider on a span is often that of the client library, whichever server it calls.
    yield model, None
    yield bare, None
