"""Makes the reasons part of docs/why.md from `_core/explanations.py`. Run it after a change there:

python -m tests.dashboard.why_page
"""

import itertools
import re
import textwrap

from otel_loopguard._core.explanations import EXPLANATIONS, PATTERNS, policy_lines
from tests.support.rig import ROOT

PAGE = ROOT / "docs" / "why.md"
_REASONS_PART = re.compile(r"(?<=<!-- reasons: python -m tests.dashboard.why_page -->\n).*(?=<!-- end -->)", re.DOTALL)


def _prose(text):
    return textwrap.fill(text, 120, break_on_hyphens=False)


def _policy(*examples):
    first, *others = (policy_lines(*example).splitlines() for example in examples)
    lines = first + [line for other in others for line in other if line not in first]
    return "\n".join(["```toml", *lines, "```"]) if lines else ""


def _section(if_wrong, explained):
    """Reasons that have the same cure share a section."""
    meanings = [f"- `{reason}`: {each.meaning}" for reason, each in explained.items()]
    parts = [
        "### " + ", ".join(f"`{reason}`" for reason in explained),
        "\n".join(meanings) if len(explained) > 1 else _prose(next(iter(explained.values())).meaning),
        _prose(f"**If this was wrong:** {if_wrong}"),
        _policy(*((reason, each.example) for reason, each in explained.items())),
    ]
    for reason, each in explained.items():
        for pattern in each.loosenings_by_pattern:
            parts.append(_prose(f"If the evidence's `pattern` is `{pattern}` ({PATTERNS[pattern]}), use this instead:"))
            parts.append(_policy((reason, {"pattern": pattern})))
    return "".join(f"\n{part}\n" for part in parts if part)


def up_to_date_text():
    groups = itertools.groupby(EXPLANATIONS.items(), lambda item: item[1].if_wrong)
    reasons = "".join(_section(if_wrong, dict(group)) for if_wrong, group in groups) + "\n"
    text, count = _REASONS_PART.subn(lambda _: reasons, PAGE.read_text(encoding="utf-8"))
    assert count == 1, "the comments around the reasons are gone"
    return text


if __name__ == "__main__":
    PAGE.write_text(up_to_date_text(), encoding="utf-8")
