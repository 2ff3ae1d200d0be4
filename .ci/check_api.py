"""Fails when the public API breaks against the commit that .ci/released names, unless .ci/accepted-breaks lists it."""

import sys
from pathlib import Path

import griffe


def is_private(breakage: griffe.Breakage) -> bool:
    """griffe takes `__slots__`, a dataclass's private fields and private base classes for part of the API."""
    if breakage.kind is griffe.BreakageKind.CLASS_REMOVED_BASE:
        return all("._" in base.canonical_path for base in breakage.old_value if base not in breakage.new_value)
    is_parameter = isinstance(breakage.old_value, griffe.Parameter)
    return breakage.old_value.name.startswith("_") if is_parameter else breakage.obj.name == "__slots__"


def name_of(breakage: griffe.Breakage) -> str:
    name = f"{breakage.obj.parent.name}.{breakage.obj.name}"
    return f"{name}({breakage.old_value.name})" if isinstance(breakage.old_value, griffe.Parameter) else name


release = Path(__file__).with_name("released").read_text(encoding="utf-8").strip()
accepted = Path(__file__).with_name("accepted-breaks").read_text(encoding="utf-8").splitlines()
old = griffe.load_git("otel_loopguard", ref=release, resolve_aliases=True)
new = griffe.load("otel_loopguard", search_paths=["."], resolve_aliases=True)
breakages = [each for each in griffe.find_breaking_changes(old, new) if not is_private(each)]
sys.exit("\n".join(each.explain() for each in breakages if name_of(each) not in accepted) or None)
