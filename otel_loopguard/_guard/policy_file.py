"""Policies from TOML files and from the environment."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from .._core.budget import Budget
from .._core.checks import InputError, PolicyError, closest, is_list_of, require
from .._core.convergence import Convergence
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
_SECTIONS = {"budget": Budget, "convergence": Convergence, "risk": Risk, "judge": Judge}
_LOOP_KEYS = (*_VALUES, *_SECTIONS, "preset", "detectors", "tools", "prices")
_CODE_ONLY = ("normalize", "embedder", "ask")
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


def policy_of(values: Mapping[str, Any]) -> Policy:
    """From what a file holds."""
    version = values.get("version", FORMAT_VERSION)
    require(type(version) is int and version >= 0, "version", f"the number {FORMAT_VERSION}", version)
    if version != FORMAT_VERSION:
        raise PolicyError(f"version {version!r} is unknown. This release reads version {FORMAT_VERSION}: upgrade it")
    table = _Table(values).only((*_LOOP_KEYS, *TOP_LEVEL_ONLY, "loops", "version"))
    base = _policy(table, Policy())
    overrides = {name: _policy(each.only(_LOOP_KEYS), base) for name, each in table["loops"].tables()}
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
    check_mode("LOOPGUARD_MODE", mode)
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


class _Table:
    """A table of the file. It knows its own name, which every error begins with."""

    def __init__(self, values: Mapping[str, Any], where: str = "") -> None:
        self.values, self.where = dict(values), where

    def __getitem__(self, key: str) -> _Table:
        """One that is left out is empty."""
        name, values = self.where + key, self.values.get(key, {})
        if not isinstance(values, dict):  # the value is not shown, since it may be a webhook's address
            raise PolicyError(f"{name} must be a table, written [{name}]")
        return _Table(values, f"{name}.")

    def tables(self) -> Iterator[tuple[str, _Table]]:
        return ((key, self[key]) for key in self.values)

    def only(self, known: Collection[str]) -> _Table:
        for key, value in self.values.items():
            if key not in known:
                close = closest(key, known)
                hint = f"Did you mean {close!r}?" if close else f"The keys here are {', '.join(known)}."
                if self.where.count(".") > 1 and isinstance(value, dict) and not close:
                    hint += ' A name with a dot needs quotes, as in [prices."gpt-4.1"].'
                raise PolicyError(f"unknown key {self.where}{key}. {hint}")
        return self

    def build(self, kind: Any, base: Any = None) -> Any:
        """Each key that is left out comes from `base`, or else has its default."""
        self.only([each.name for each in fields(kind) if each.init and each.name not in _CODE_ONLY])
        # TOML has no null, so a limit is turned off with false.
        limits = [key for key in self.values if key.startswith(("max_", "patience"))]
        settings = self.values | {key: None for key in limits if self.values[key] is False}
        try:
            return kind(**settings) if base is None else replace(base, **settings)
        except PolicyError as error:
            raise PolicyError(f"{self.where}{error}") from None


def _top_level(table: _Table) -> dict[str, Any]:
    settings = {key: value for key, value in table.values.items() if key in TOP_LEVEL_ONLY}
    quotas = settings.get("quotas", [])
    require(is_list_of(quotas, dict), "quotas", "a list of tables, each written [[quotas]]", quotas)
    settings["quotas"] = [_Table(each, f"quotas[{number}].").build(Quota) for number, each in enumerate(quotas, 1)]
    if "webhook" in settings:
        webhook = table["webhook"]
        webhook.values.setdefault("url", os.environ.get("LOOPGUARD_WEBHOOK_URL"))
        settings["webhook"] = webhook.build(Webhook)
    return settings


def _policy(table: _Table, base: Policy) -> Policy:
    """A policy of only what the table sets. Inside a section, each key that is left out comes from `base`."""
    given = table.values
    settings = {key: given[key] for key in _VALUES if key in given}
    if "api_key" in table["judge"].values:
        raise PolicyError(f"{table.where}judge.api_key does not belong in a file. Put the key in {KEY_VARIABLE}")
    for key, kind in _SECTIONS.items():
        if key in given:
            # A model of risk is fitted as a whole, so it inherits nothing.
            settings[key] = table[key].build(kind, None if kind is Risk else getattr(base, key))
    if "budget" in given and ("max_steps" in given["budget"] or not base.budget._has_default_steps):
        object.__setattr__(settings["budget"], "_file_sets_steps", True)
    if (preset := given.get("preset")) is not None:
        require(preset in tuple(PRESETS), f"{table.where}preset", f"one of {', '.join(PRESETS)}", preset)
        settings["detectors"] = PRESETS[preset]
    if "detectors" in given:
        settings["detectors"] = _detectors(table["detectors"], settings.get("detectors", base.detectors))
    settings["tools"] = {name: _tool(each, base.tools.get(name)) for name, each in table["tools"].tables()}
    settings["prices"] = {name: _price(each) for name, each in table["prices"].tables()}
    policy: Policy = _Table(settings, table.where).build(Policy)
    return policy


def _detectors(table: _Table, base: Sequence[Detector]) -> list[Detector]:
    table.only(DETECTORS_BY_NAME)
    chosen = []
    for name, default in DETECTORS_BY_NAME.items():
        own, inherited = table[name], next((each for each in base if type(each) is type(default)), None)
        enabled = own.values.pop("enabled", name in table.values or inherited is not None)
        require(isinstance(enabled, bool), f"{own.where}enabled", "true or false", enabled)
        detector = own.build(type(default), inherited or default)
        if enabled:
            chosen.append(detector)
    return chosen


def _tool(table: _Table, base: ToolPolicy | None) -> Any:
    """An override replaces a tool's settings for the detectors, but must not drop its guard against a side effect."""
    kept = base and ToolPolicy(max_identical_calls=base.max_identical_calls, ignore_arguments=base.ignore_arguments)
    return table.build(ToolPolicy, kept)


def _price(table: _Table) -> Any:
    price = table.build(Price, Price(input=0, output=0))
    if "input" not in table.values or "output" not in table.values:
        raise PolicyError(f"{table.where[:-1]} needs both input and output, in US dollars per million tokens")
    return price
