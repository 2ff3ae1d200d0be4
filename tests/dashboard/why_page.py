"""Makes the reasons part of docs/why.md from `_core/explanations.py`. Run it after a change there:

python -m tests.dashboard.why_page
"""

import itertools
import re

from otel_loopguard._core.explanations import EXPLANATIONS, settings_for
from tests.support.rig import ROOT

PAGE = ROOT / "docs" / "why.md"
_REASONS_PART = re.compile(r"(?<=<!-- reasons: python -m tests.dashboard.why_page -->\n).*(?=<!-- end -->)", re.DOTALL)


def _settings(explained):
    found = (
        key
        for reason, each in explained.items()
        for pattern in ("", *each.loosenings_by_pattern)
        for key in settings_for(reason, {"pattern": pattern, "tools": "NAME", "used": 1})
    )
    return ", ".join(f"`{'.'.join(key)}`" for key in dict.fromkeys(found))


def _row(explained):
    """Reasons that have the same cure share a row."""
    reasons = ", ".join(f"`{reason}`" for reason in explained)
    meanings = " ".join(dict.fromkeys(each.meaning for each in explained.values()))
    return f"| {reasons} | {meanings} | {_settings(explained)} |\n"


def up_to_date_text():
    # The runner's reasons are explained on its own page.
    explained = [(reason, each) for reason, each in EXPLANATIONS.items() if "`loopguard run`" not in each.meaning]
    groups = itertools.groupby(explained, lambda item: item[1].if_wrong)
    rows = "".join(_row(dict(group)) for _, group in groups)
    reasons = f"\n| Reason | Meaning | Settings to raise |\n|---|---|---|\n{rows}\n"
    text, count = _REASONS_PART.subn(lambda _: reasons, PAGE.read_text(encoding="utf-8"))
    assert count == 1, "the comments around the reasons are gone"
    return text


if __name__ == "__main__":
    PAGE.write_text(up_to_date_text(), encoding="utf-8")
