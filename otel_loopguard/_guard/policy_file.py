"""Policies from TOML files and from the environment."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from .._core import checks
from .._core.checks import InputError, PolicyError, checked
from .._core.detectors.defaults import DETECTORS_BY_NAME
from .._core.detectors.protocol import Detector
from .._core.judge.settings import KEY_VARIABLE, Judge
from .._core.policy import PRESETS, TOP_LEVEL_ONLY, Policy, Price, check_mode
from .._core.quota import Quota
from .._core.risk import Risk
from .._core.tool_policy import ToolPolicy
from .._core.webhook import Webhook
from .._system.faults import Problems
from .._system.toml import read_toml

FORMAT_VERSION = 1

_VALUES = ("mode", "long_wait_seconds", "refuse_warned_calls", "record_excerpts", "max_refusals", "unenforced_share")
_SECTIONS = ("budget", "convergence")
_LOOP_KEYS = (*_VALUES, *_SECTIONS, "preset", "risk", "judge", "detectors", "tools", "prices")
_CODE_ONLY = ("normalize", "embedder", "ask")
_check_version = checks.whole_number(f"the number {FORMAT_VERSION}", least=0)
_EMPTY = "the file has no settings. If you want the defaults, write version = 1 in it"
_problems = Problems()

PolicySource = Policy | str | os.PathLike[str] | None


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Read a policy from a TOML file. Raises `PolicyError`, naming the file and the key, if anything is wrong."""
    return _load(path, may_be_empty=True)


def _load(path: str | os.PathLike[str], *, may_be_empty: bool) -> Policy:
    try:
        table = read_toml(Path(path))
        if not table:
            if not may_be_empty:
                raise PolicyError(_EMPTY)
            _problems.warn(f"{os.fspath(path)}: {_EMPTY}.")
        return policy_of(table)._from(("file", str(Path(path).absolute())))
    except InputError as error:
        raise PolicyError(f"{os.fspath(path)}: {error}") from None


def policy_of(table: Mapping[str, Any]) -> Policy:
    """From what a file holds."""
    version = checked("version", table.get("version", FORMAT_VERSION), _check_version)
    if version != FORMAT_VERSION:
        raise PolicyError(f"version {version!r} is unknown. This release reads version {FORMAT_VERSION}: upgrade it")
    _check_keys(table, (*_LOOP_KEYS, *TOP_LEVEL_ONLY, "loops", "version"), "")
    base = _policy(table, Policy(), "")
    loops = _table(table, "loops", "")
    overrides = {name: _override(_table(loops, name, "loops."), base, f"loops.{name}.") for name in loops}
    return replace(base, loops=overrides, **_top_level(table))


def policy_path(source: PolicySource) -> str | os.PathLike[str] | None:
    """The file that the policy comes from, if any."""
    return None if isinstance(source, Policy) else source or os.environ.get("LOOPGUARD_POLICY")


def resolve_policy(
    source: PolicySource,
    *,
    is_from_environment: bool = False,
    is_replacement: bool = False,
    checking: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Policy:
    """The argument, else `LOOPGUARD_POLICY`, else the defaults; with the environment's settings applied.

    An empty file replaces no policy, because whatever writes it may be slow or may have failed. Each setting is read
    inside `checking`, and is left out if that suppresses its error.
    """
    if source is not None and not isinstance(source, Policy | str | os.PathLike):
        raise PolicyError(f"policy must be a Policy or the path of a TOML file, not {source!r}")
    policy = source if isinstance(source, Policy) else Policy()._from(("default", None))
    if path := policy_path(source):
        with checking():
            policy = _load(path, may_be_empty=not is_replacement)
    with checking():
        policy = _with_webhook_variables(policy)._from(policy._source)
    with checking():
        is_from_code = source is not None and not is_from_environment
        return _with_mode_variable(policy, is_from_code=is_from_code)._from(policy._source)
    return policy


def _with_mode_variable(policy: Policy, *, is_from_code: bool) -> Policy:
    mode: Any = os.environ.get("LOOPGUARD_MODE", "").strip().lower()
    if not mode:
        return policy
    checked("LOOPGUARD_MODE", mode, check_mode)
    if is_from_code:
        return policy if "mode" in policy._given() else replace(policy, mode=mode)
    # "observe" is a safety switch, so it reaches every loop. "enforce" leaves those that the file only observes.
    loops = (
        {name: replace(each, mode=mode) for name, each in policy.loops.items()} if mode == "observe" else policy.loops
    )
    return replace(policy, mode=mode, loops=loops)


def _with_webhook_variables(policy: Policy) -> Policy:
    """They fill in what the policy leaves out, so that a secret need not be in the file."""
    variables = {"secret": "LOOPGUARD_WEBHOOK_SECRET", "trace_url": "LOOPGUARD_TRACE_URL"}
    url = os.environ.get("LOOPGUARD_WEBHOOK_URL")
    try:
        webhook = policy.webhook or (Webhook(url=url) if url else None)
        if webhook is None:
            return policy
        given: dict[str, Any] = {
            key: getattr(webhook, key) or os.environ.get(name) or None for key, name in variables.items()
        }
        return replace(policy, webhook=replace(webhook, **given))
    except PolicyError as error:
        raise PolicyError(f"LOOPGUARD_WEBHOOK_URL, LOOPGUARD_WEBHOOK_SECRET or LOOPGUARD_TRACE_URL: {error}") from None


def _top_level(table: Mapping[str, Any]) -> dict[str, Any]:
    settings = {key: table[key] for key in TOP_LEVEL_ONLY if key in table}
    quotas = table.get("quotas", [])
    if not isinstance(quotas, list) or not all(isinstance(each, Mapping) for each in quotas):
        raise PolicyError(f"quotas must be a list of tables, each written [[quotas]], not {quotas!r}")
    settings["quotas"] = [_built(Quota, each, f"quotas[{number}].") for number, each in enumerate(quotas, 1)]
    if "webhook" in table:
        settings["webhook"] = _built(Webhook, {"url": None, **_table(table, "webhook", "")}, "webhook.")
    return settings


def _override(table: Mapping[str, Any], base: Policy, where: str) -> Policy:
    _check_keys(table, _LOOP_KEYS, where)
    return _policy(table, base, where)


def _policy(table: Mapping[str, Any], base: Policy, where: str) -> Policy:
    """A policy of only what the table sets. Inside a section, each key that is left out comes from `base`."""
    settings = _with_nulls({key: table[key] for key in _VALUES if key in table})
    for key in _SECTIONS:
        if key in table:
            settings[key] = _section(getattr(base, key), _table(table, key, where), f"{where}{key}.")
    if "risk" in table:
        settings["risk"] = _built(Risk, _table(table, "risk", where), f"{where}risk.")
    if "judge" in table:
        if "api_key" in (judge := _table(table, "judge", where)):
            raise PolicyError(f"{where}judge.api_key does not belong in a file. Put the key in {KEY_VARIABLE}")
        settings["judge"] = _built(Judge, judge, f"{where}judge.", base.judge)
    if "preset" in table:
        settings["detectors"] = PRESETS[checked(f"{where}preset", table["preset"], checks.one_of(*PRESETS))]
    if "detectors" in table:
        inherited = settings.get("detectors", base.detectors)
        settings["detectors"] = _detectors(_table(table, "detectors", where), inherited, f"{where}detectors.")
    tools, prices = _table(table, "tools", where), _table(table, "prices", where)
    settings["tools"] = {
        name: _section(_inherited_tool(base, name), _table(tools, name, f"{where}tools."), f"{where}tools.{name}.")
        for name in tools
    }
    settings["prices"] = {name: _price(prices, name, f"{where}prices.") for name in prices}
    try:
        return Policy(**settings)
    except PolicyError as error:
        raise PolicyError(f"{where}{error}") from None


def _detectors(table: Mapping[str, Any], base: Sequence[Detector], where: str) -> list[Detector]:
    _check_keys(table, DETECTORS_BY_NAME, where)
    chosen = []
    for name, default in DETECTORS_BY_NAME.items():
        inherited = next((each for each in base if type(each) is type(default)), None)
        settings = dict(_table(table, name, where))
        enabled = settings.pop("enabled", name in table or inherited is not None)
        checked(f"{where}{name}.enabled", enabled, checks.flag)
        detector = _section(inherited or default, settings, f"{where}{name}.")
        if enabled:
            chosen.append(detector)
    return chosen


def _inherited_tool(base: Policy, name: str) -> ToolPolicy:
    """An override replaces a tool's settings for the detectors, but must not drop its guard against a side effect."""
    tool = base.tools.get(name, ToolPolicy())
    return ToolPolicy(max_identical_calls=tool.max_identical_calls, ignore_arguments=tool.ignore_arguments)


def _price(prices: Mapping[str, Any], name: str, where: str) -> Price:
    table = _table(prices, name, where)
    price: Price = _section(Price(input=0, output=0), table, f"{where}{name}.")
    if "input" not in table or "output" not in table:
        raise PolicyError(f"{where}{name} needs both input and output, in US dollars per million tokens")
    return price


def _section(base: Any, table: Mapping[str, Any], where: str) -> Any:
    return _built(type(base), table, where, base)


def _built(kind: Any, table: Mapping[str, Any], where: str, base: Any = None) -> Any:
    _check_keys(table, [each.name for each in fields(kind) if each.init and each.name not in _CODE_ONLY], where)
    try:
        return kind(**_with_nulls(table)) if base is None else replace(base, **_with_nulls(table))
    except PolicyError as error:
        raise PolicyError(f"{where}{error}") from None


def _with_nulls(table: Mapping[str, Any]) -> dict[str, Any]:
    """TOML has no null, so a limit is turned off with false."""
    return {
        key: None if value is False and key.startswith(("max_", "patience")) else value for key, value in table.items()
    }


def _table(parent: Mapping[str, Any], key: str, where: str) -> Mapping[str, Any]:
    return checked(where + key, parent.get(key, {}), checks.table(where + key))


def _check_keys(table: Mapping[str, Any], known: Collection[str], where: str) -> None:
    for key, value in table.items():
        if key not in known:
            close = checks.closest(key, known)
            hint = f"Did you mean {close!r}?" if close else f"The keys here are {', '.join(known)}."
            if where.count(".") > 1 and isinstance(value, Mapping) and not close:
                hint += ' A name with a dot needs quotes, as in [prices."gpt-4.1"].'
            raise PolicyError(f"unknown key {where}{key}. {hint}")
