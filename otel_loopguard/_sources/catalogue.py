"""Models' list prices, from the data that genai-prices ships. Loading it is too slow for a span hook."""

import _thread
import atexit
import functools
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from .._core.steps import Usage

_BEDROCK_MODEL = re.compile(r"(?:[a-z-]+\.)?(?:amazon|anthropic|cohere|deepseek|meta|mistral|openai|qwen)\.")
# Names that the catalogue would not know, or would take for another provider's.
_PROVIDER_IDS = {"x_ai": "x-ai", "azure.ai.openai": "azure", "az.ai.openai": "azure", "azure_openai": "azure"}
_TIER_KEYS = ("service_tier", "speed", "processing")
_REMEMBERED_MODELS = 256
_MAX_WAITING = 10_000

_loading = threading.RLock()
_waiting: deque[Callable[[], None]] = deque(maxlen=_MAX_WAITING)
_is_loaded = False
_loading_process = 0


def list_price(model: str, usage: Usage, provider: str | None) -> float | None:
    """In US dollars, or None for a model that is not listed. It loads the catalogue if nothing has yet."""
    if not _is_loaded:
        load()
    entry = _find(model, provider)
    return None if entry is None else _price(*entry, usage)


def is_loaded() -> bool:
    return _is_loaded


def load() -> None:
    """This reads files, so call it before a span hook needs a price."""
    global _is_loaded
    with _loading:
        _find("gpt-4o", None)
        _is_loaded = True
        while _waiting:
            # It stays in the queue meanwhile, so that a question on another thread waits for it.
            (work := _waiting[0])()
            with suppress(ValueError):
                _waiting.remove(work)


def when_loaded(work: Callable[[], None]) -> None:
    """For a span hook: load on another thread, and then do the work. It must not raise, and may be run twice."""
    global _loading_process
    _waiting.append(work)
    if _is_loaded or _loading_process != os.getpid():
        _loading_process = os.getpid()
        # `threading` takes locks, which a hook that has interrupted its own thread could wait on for ever.
        with suppress(RuntimeError):  # the interpreter is exiting
            _thread.start_new_thread(load, ())


def finish_waiting_work() -> None:
    if _waiting:
        load()


def _price(name: str, provider_id: str | None, usage: Usage) -> float | None:
    try:
        import genai_prices
    except ImportError:  # a broken install must not lose the call's tokens, and a limit then has the high price
        return None
    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        cache_write_1h_tokens=usage.cache_write_1h_tokens or None,
    )
    context = dict.fromkeys(_TIER_KEYS, usage.tier) if usage.tier else None
    try:
        return float(genai_prices.calc_price(counts, name, provider_id=provider_id, price_context=context).total_price)
    except (LookupError, ValueError):
        return None


@functools.lru_cache(_REMEMBERED_MODELS)
def _find(model: str, provider: str | None) -> tuple[str, str | None] | None:
    return next((entry for entry in _entries(model, provider) if _price(*entry, Usage()) is not None), None)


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
    yield bare, "openai"  # the catalogue cannot tell its embedding models by their names


# Neither an exit nor a fork may cut an import short: a child would inherit the locks of half-loaded modules.
atexit.register(finish_waiting_work)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)
