"""Makes the reasons part of docs/why.md from `_explanations.py`. Run it after a change there:

python -m tests.dashboard.why_page
"""

import re
import textwrap

from otel_loopguard._explanations import EXPLANATIONS, policy_lines
from tests.support.rig import ROOT

PAGE = ROOT / "docs" / "why.md"
_REASONS_PART = re.compile(r"(?<=<!-- reasons: python -m tests.dashboard.why_page -->\n).*(?=<!-- end -->)", re.DOTALL)


def _section(reason, explanation):
    paragraph = f"{explanation.meaning} **If this was wrong:** {explanation.if_wrong}"
    lines = policy_lines(reason, explanation.example)
    prose = textwrap.fill(paragraph, 120, break_on_hyphens=False)
    return f"\n### `{reason}`\n\n{prose}\n" + (f"\n```toml\n{lines}\n```\n" if lines else "")


def up_to_date_text():
    reasons = "".join(_section(*each) for each in EXPLANATIONS.items()) + "\n"
    text, count = _REASONS_PART.subn(lambda _: reasons, PAGE.read_text(encoding="utf-8"))
    assert count == 1, "the comments around the reasons are gone"
    return text


if __name__ == "__main__":
    PAGE.write_text(up_to_date_text(), encoding="utf-8")
