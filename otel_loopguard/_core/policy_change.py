"""Where the setting behind a verdict was made, and how to give the loop more room in that same place."""

from __future__ import annotations

import re
import shlex
from typing import Literal, NamedTuple

from msgspec import Struct

from .decision import Evidence
from .explanations import Key, settings_for
from .policy import Policy

_IN_LOOP_FILE: dict[Key, tuple[str, ...]] = {
    ("budget", "max_iterations"): ("trigger.max_iterations", "budget.max_iterations"),
    ("budget", "max_tokens"): ("budget.max_tokens",),
    ("budget", "max_cost_usd"): ("budget.max_cost_usd",),
    ("budget", "max_seconds"): ("budget.max_seconds",),
    ("convergence", "patience"): ("verify.patience",),
    ("convergence", "divergence_patience"): ("verify.divergence_patience",),
}


class Origin(Struct, frozen=True, omit_defaults=True):
    source: Literal["default", "file", "code", "loop", "run"] = "default"
    """"loop" is code that gives `loop()` a policy, and "run" a `loop.toml`."""
    file: str | None = None
    override: str | None = None
    tools: tuple[str, ...] = ()
    """Those of the evidence that have settings there."""


class Change(NamedTuple):
    how: str
    text: str
    """A command, or Python."""


def origin_of(policy: Policy, reason: str, evidence: Evidence) -> Origin | None:
    """Of the policies that were laid over one another, the one whose setting holds."""
    if not (keys := list(settings_for(reason, evidence))):
        return None
    layers, section = policy._layers or (policy,), keys[0][0]

    def tools_of(layer: Policy) -> tuple[str, ...]:
        return tuple(key[1] for key in keys if section == "tools" and key[1] in layer.tools)

    setters = (each for each in layers if (tools_of(each) if section == "tools" else section in each._given()))
    layer = next(setters, layers[-1])
    overrides = ((each, name) for each in layers for name, override in each.loops.items() if override is layer)
    whole, name = next(overrides, (layer, None))
    source, file = whole._source or ("code" if whole is layers[-1] else "loop", None)
    return Origin(source, file, name, tools_of(layer))


def change_for(reason: str, evidence: Evidence, origin: Origin | None) -> Change | None:
    origin = origin or Origin()
    settings = {
        key: value
        for key, value in settings_for(reason, evidence).items()
        if not origin.tools or key[1] in origin.tools
    }
    if settings and origin.source in ("code", "loop"):
        taker = "`loop()`" if origin.source == "loop" else "the guard"
        return Change(f"Put this before you give `policy` to {taker}:", _python(settings, origin.override))
    if origin.source == "run":
        words = [f"{name}={value}" for key, value in settings.items() for name in _IN_LOOP_FILE.get(key, ())]
    else:
        table = () if origin.override is None else ("loops", origin.override)
        words = [f"{'.'.join(map(_toml_key, table + key))}={value}" for key, value in settings.items()]
    how = "Run this:" if origin.file else "Run this, and start the program with `LOOPGUARD_POLICY` set to that file:"
    file = re.sub("^-", "./-", origin.file or "policy.toml")
    return Change(how, shlex.join(["loopguard", "set", file, *words])) if words else None


def _python(settings: dict[Key, float], override: str | None) -> str:
    own, imports, lines = "policy" if override is None else "override", ["from dataclasses import replace"], []
    for (section, *rest), value in settings.items():
        new = str(value)
        if section == "tools":
            imports.append("from otel_loopguard import ToolPolicy")
            lines.append(f"tool = replace({own}.tools.get({rest[0]!r}, ToolPolicy()), {rest[1]}={value})")
            new = f"{{**{own}.tools, {rest[0]!r}: tool}}"
        elif section == "detectors":
            kind = rest[0].title().replace("_", "")
            imports.append(f"from otel_loopguard.detectors import {kind}")
            new = f"[replace(d, {rest[1]}={value}) if isinstance(d, {kind}) else d for d in {own}.detectors]"
        elif rest:
            new = f"replace({own}.{section}, {rest[0]}={value})"
        lines.append(f"{own} = replace({own}, {section}={new})")
    if override is not None:
        lines.insert(0, f"override = policy.loops[{override!r}]")
        lines.append(f"policy = replace(policy, loops={{**policy.loops, {override!r}: override}})")
    return "\n".join([*dict.fromkeys(imports), *lines])


def _toml_key(name: str) -> str:
    if re.fullmatch(r"[A-Za-z0-9_-]+", name):
        return name
    escaped = (each if each.isprintable() and each not in '"\\' else f"\\U{ord(each):08x}" for each in name)
    return f'"{"".join(escaped)}"'
