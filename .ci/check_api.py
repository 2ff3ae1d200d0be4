"""Fails when the public API breaks against the commit that .ci/released names."""

import sys
from pathlib import Path

import griffe


def is_private(breakage: griffe.Breakage) -> bool:
    """griffe takes `__slots__`, and a dataclass's private fields, for part of the API."""
    is_parameter = isinstance(breakage.old_value, griffe.Parameter)
    return breakage.old_value.name.startswith("_") if is_parameter else breakage.obj.name == "__slots__"


release = Path(__file__).with_name("released").read_text(encoding="utf-8").strip()
old = griffe.load_git("otel_loopguard", ref=release, resolve_aliases=True)
new = griffe.load("otel_loopguard", search_paths=["."], resolve_aliases=True)
breakages = [each.explain() for each in griffe.find_breaking_changes(old, new) if not is_private(each)]
sys.exit("\n".join(breakages) or None)
