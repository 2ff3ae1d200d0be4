"""The cost of a model call that does not state its own."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping

from .._engine.policy import Price
from .._engine.steps import Usage

Catalogue = Callable[[str, Usage], float | None]

_RELEASE_SUFFIX = re.compile(r"[-@](?:\d{4}-?\d\d-?\d\d|latest)$")
_MAX_UNKNOWN_MODELS = 256


def cost_of(model: str, usage: Usage, prices: Mapping[str, Price], catalogue: Catalogue | None) -> float | None:
    if prices:
        bare = model.rpartition("/")[2]
        for name in (model, bare, _RELEASE_SUFFIX.sub("", model), _RELEASE_SUFFIX.sub("", bare)):
            if name in prices:
                return prices[name]._cost_usd(usage)
    return catalogue(model, usage) if catalogue else None


@functools.cache
def load_catalogue() -> Catalogue | None:
    """genai-prices with the data that it ships, if it is installed. This reads files, so never call it in a hook."""
    try:
        import genai_prices
    except ImportError:
        return None
    unknown: set[str] = set()

    def look_up(model: str, usage: Usage) -> float | None:
        if model in unknown:
            return None
        counts = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cached_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        provider, _, bare = model.rpartition("/")
        for name, provider_id in ((model, None), (bare, provider or None), (bare, None)):
            try:
                return float(genai_prices.calc_price(counts, name, provider_id=provider_id).total_price)
            except (LookupError, ValueError):
                continue
        if len(unknown) < _MAX_UNKNOWN_MODELS:
            unknown.add(model)
        return None

    look_up("gpt-4o", Usage())  # the first call loads the data
    return look_up
