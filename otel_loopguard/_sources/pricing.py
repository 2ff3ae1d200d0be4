"""What a model call used and cost. Under a limit, what the call does not state is estimated, and marked so."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from .._core.loops.blind_spots import NO_USAGE, BlindSpot
from .._core.loops.reference import LoopRef
from .._core.policy import UNKNOWN_MODEL, Policy, Price
from .._core.steps import Usage
from . import catalogue

ReadText = Callable[[], tuple[str | None, str | None]]
"""Gives all that a model was sent, and all that it wrote. None is unknown."""

_UNSEEN_INPUT_TOKENS, _UNSEEN_OUTPUT_TOKENS = 2000, 500
_BYTES_IN_A_TOKEN = 4
# A picture or a PDF in base64 is far fewer tokens than its length suggests, so only its start counts.
_MEDIA = re.compile(r"((?:iVBORw0KGgo|/9j/|R0lGOD|UklGR|JVBERi0)[A-Za-z0-9+/]{6000})[A-Za-z0-9+/]+")
_CUT_OFF = re.compile(
    r"cancel|abort|disconnect|generatorexit|(?<!connect)(?<!connection)(?<!pool)timeout|timed out", re.IGNORECASE
)
_RELEASE_SUFFIX = re.compile(r"[-@](?:\d{4}-?\d\d-?\d\d|latest)$")


def price_call(
    loop: LoopRef,
    model: str | None,
    usage: Usage | None,
    *,
    provider: str | None = None,
    read_text: ReadText | None = None,
    may_load: bool = True,
) -> tuple[Usage | None, list[BlindSpot]]:
    """The usage to count for a call in this loop, and what to tell the user about any estimate in it.

    Leave `read_text` out for a call that may have used no tokens, such as one that the provider refused. With
    `may_load` false, a call that no limit needs a price for has none until the catalogue has been loaded.
    """
    spots = []
    needs_tokens = loop.limits_tokens or (loop.limits_cost and (usage is None or usage.cost_usd is None))
    if needs_tokens and read_text is not None and not (usage and usage.input_tokens and usage.output_tokens):
        usage = _with_estimates(usage or Usage(), *read_text())
        spots += [NO_USAGE] if usage.estimated_tokens else []
    if usage is None or usage.cost_usd is not None:
        return usage, spots
    cost = cost_of(model, usage, loop.policy.prices, provider, may_load or loop.limits_cost) if model else None
    if cost is not None:
        estimated = cost * usage.estimated_tokens / (usage.tokens or 1)
    elif loop.limits_cost and usage.tokens:
        cost = estimated = UNKNOWN_MODEL._cost_usd(usage)
        spots.append(no_price(model))
    else:
        return usage, spots
    return replace(usage, cost_usd=cost, estimated_cost_usd=estimated), spots


def is_cut_off(failure: str) -> bool:
    """A provider bills a call that the client gave up on, but not one that it refused."""
    return _CUT_OFF.search(failure) is not None


def was_cut_off_by(error: BaseException) -> bool:
    """A client's own exception often stands for several of its HTTP library's."""
    return is_cut_off(type(error.__cause__ or error).__name__)


def load_prices_for(policy: Policy) -> None:
    """Load the catalogue now if a limit will need it, so that the first call does not wait for it."""
    policies = (policy, *policy.loops.values())
    if any(each.budget.max_cost_usd for each in policies) or any(quota.max_cost_usd for quota in policy.quotas):
        catalogue.load()


def cost_of(
    model: str, usage: Usage, prices: Mapping[str, Price], provider: str | None = None, may_load: bool = True
) -> float | None:
    """By the user's prices, or else the catalogue's."""
    if prices:
        bare = model.rpartition("/")[2]
        for name in (f"{provider}/{model}", model, bare, _RELEASE_SUFFIX.sub("", model), _RELEASE_SUFFIX.sub("", bare)):
            if name in prices:
                return prices[name]._cost_usd(usage)
    return catalogue.list_price(model, usage, provider) if may_load or catalogue.is_loaded() else None


def _with_estimates(usage: Usage, sent: str | None, written: str | None) -> Usage:
    """A call that has one of its two counts gets the other only from text, since a count can truly be 0."""
    has_counts = usage.tokens > 0
    used = usage.input_tokens or _tokens_in(sent, 0 if has_counts else _UNSEEN_INPUT_TOKENS)
    made = usage.output_tokens or _tokens_in(written, 0 if has_counts else _UNSEEN_OUTPUT_TOKENS)
    return replace(usage, input_tokens=used, output_tokens=made, estimated_tokens=used + made - usage.tokens)


def _tokens_in(text: str | None, if_unknown: int) -> int:
    if text is None:
        return if_unknown
    return -(-len(_MEDIA.sub(r"\1", text).encode(errors="replace")) // _BYTES_IN_A_TOKEN)


def no_price(model: str | None) -> BlindSpot:
    if model is None:
        cause, cure = "A model call names neither its model nor its cost", "Set gen_ai.request.model on its span"
    else:
        cause, cure = f"Model {model!r} has no price", "Give its own, which may be 0, in Policy(prices=...)"
    return BlindSpot(
        "no_price",
        f"{cause}, so its cost is estimated at {UNKNOWN_MODEL.input:g} USD for a million input tokens and "
        f"{UNKNOWN_MODEL.output:g} for output. {cure}.",
    )
