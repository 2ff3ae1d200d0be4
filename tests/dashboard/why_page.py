"""Makes the reasons part of docs/why.md from `_explanations.py`. Run it after a change there:

python -m tests.dashboard.why_page
"""

import re
import textwrap

from otel_loopguard._explanations import EXPLANATIONS, PATTERNS, policy_lines
from tests.support.rig import ROOT

PAGE = ROOT / "docs" / "why.md"
_REASONS_PART = re.compile(r"(?<=<!-- reasons: python -m tests.dashboard.why_page -->\n).*(?=<!-- end -->)", re.DOTALL)


def _section(reason, explanation):
    def prose(text):
        return textwrap.fill(text, 120, break_on_hyphens=False)

    def policy(evidence):
        lines = policy_lines(reason, evidence)
        return lines and f"```toml\n{lines}\n```"

    parts = [f"### `{reason}`", prose(explanation.meaning), prose(f"**If this was wrong:** {explanation.if_wrong}")]
    parts.append(policy(explanation.example))
    for pattern in explanation.loosenings_by_pattern:
        parts.append(prose(f"If the evidence's `pattern` is `{pattern}` ({PATTERNS[pattern]}), use this instead:"))
        parts.append(policy({"pattern": pattern}))
    return "".join(f"\n{part}\n" for part in parts if part)


def up_to_date_text():
    reasons = "".join(_section(*each) for each in EXPLANATIONS.items()) + "\n"
    text, count = _REASONS_PART.subn(lambda _: reasons, PAGE.read_text(encoding="utf-8"))
    assert count == 1, "the comments around the reasons are gone"
    return text


if __name__ == "__main__":
    PAGE.write_text(up_to_date_text(), encoding="utf-8")
