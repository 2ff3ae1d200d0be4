"""Policies from TOML files and from the environment."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ._engine import checks
from ._engine.checks import PolicyError, checked
from ._engine.detectors.defaults import DETECTORS_BY_NAME
from ._engine.detectors.protocol import Detector
from ._engine.policy import Policy, Price, check_mode
from ._engine.tool_policy import ToolPolicy
from ._toml import TomlError, read_toml

FORMAT_VERSION = 1

_VALUES = ("mode", "long_wait_seconds")
_SECTIONS = ("budget", "convergence")
_LOOP_KEYS = (*_VALUES, *_SECTIONS, "detectors", "tools", "prices")
_CODE_ONLY = ("normalize", "embedder")
_check_version = checks.whole_number(f"the number {FORMAT_VERSION}", least=0)

PolicySource = Policy | str | os.PathLike[str] | None


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Read a policy from a TOML file. Raises `PolicyError`, naming the file and the key, if anything is wrong."""
    try:
        table = read_toml(Path(path))
        version = checked("version", table.pop("version", FORMAT_VERSION), _check_version)
        if version != FORMAT_VERSION:
            raise PolicyError(
                f"version {version!r} is unknown. This release reads version {FORMAT_VERSION}: upgrade it"
            )
        _check_keys(table, (*_LOOP_KEYS, "loops", "version"), "")
        base = _policy(table, Policy(), "")
        loops = _table(table, "loops", "")
        overrides = {name: _override(_table(loops, name, "loops."), base, f"loops.{name}.") for name in loops}
        return replace(base, loops=overrides)
    except (PolicyError, TomlError) as error:
        raise PolicyError(f"{os.fspath(path)}: {error}") from None


def resolve_policy(source: PolicySource) -> Policy:
    """The argument, else `LOOPGUARD_POLICY`, else the defaults; with `LOOPGUARD_MODE` applied."""
    if source is not None and not isinstance(source, Policy | str | os.PathLike):
        raise PolicyError(f"policy must be a Policy or the path of a TOML file, not {source!r}")
    path = source or os.environ.get("LOOPGUARD_POLICY")
    policy = path if isinstance(path, Policy) else load_policy(path) if path else Policy()
    mode: Any = os.environ.get("LOOPGUARD_MODE", "").strip().lower()
    if not mode:
        return policy
    checked("LOOPGUARD_MODE", mode, check_mode)
    if source is not None:
        return policy if "mode" in policy._given() else replace(policy, mode=mode)
    loops = {name: replace(each, mode=mode) if "mode" in each._given() else each for name, each in policy.loops.items()}
    return replace(policy, mode=mode, loops=loops)


def _override(table: Mapping[str, Any], base: Policy, where: str) -> Policy:
    _check_keys(table, _LOOP_KEYS, where)
    return _policy(table, base, where)


def _policy(table: Mapping[str, Any], base: Policy, where: str) -> Policy:
    """A policy of only what the table sets. Inside a section, each key that is left out comes from `base`."""
    settings = {key: table[key] for key in _VALUES if key in table}
    for key in _SECTIONS:
        if key in table:
            settings[key] = _section(getattr(base, key), _table(table, key, where), f"{where}{key}.")
    if "detectors" in table:
        settings["detectors"] = _detectors(_table(table, "detectors", where), base, f"{where}detectors.")
    tools, prices = _table(table, "tools", where), _table(table, "prices", where)
    settings["tools"] = {
        name: _section(ToolPolicy(), _table(tools, name, f"{where}tools."), f"{where}tools.{name}.") for name in tools
    }
    settings["prices"] = {name: _price(prices, name, f"{where}prices.") for name in prices}
    try:
        return Policy(**settings)
    except PolicyError as error:
        raise PolicyError(f"{where}{error}") from None


def _detectors(table: Mapping[str, Any], base: Policy, where: str) -> list[Detector]:
    _check_keys(table, DETECTORS_BY_NAME, where)
    chosen = []
    for name, default in DETECTORS_BY_NAME.items():
        inherited = next((each for each in base.detectors if type(each) is type(default)), None)
        settings = dict(_table(table, name, where))
        enabled = settings.pop("enabled", name in table or inherited is not None)
        checked(f"{where}{name}.enabled", enabled, checks.flag)
        detector = _section(inherited or default, settings, f"{where}{name}.")
        if enabled:
            chosen.append(detector)
    return chosen


def _price(prices: Mapping[str, Any], name: str, where: str) -> Price:
    table = _table(prices, name, where)
    price: Price = _section(Price(input=0, output=0), table, f"{where}{name}.")
    if "input" not in table or "output" not in table:
        raise PolicyError(f"{where}{name} needs both input and output, in US dollars per million tokens")
    return price


def _section(base: Any, table: Mapping[str, Any], where: str) -> Any:
    _check_keys(table, [each.name for each in fields(base) if each.name not in _CODE_ONLY], where)
    # TOML has no null, so a limit is turned off with false.
    settings = {key: None if value is False and key.startswith("max_") else value for key, value in table.items()}
    try:
        return replace(base, **settings)
    except PolicyError as error:
        raise PolicyError(f"{where}{error}") from None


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
