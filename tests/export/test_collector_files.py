import re

from tests.support.rig import ROOT


def test_retries_towards_serve_have_an_end():
    text = (ROOT / "collector-config" / "loopguard-serve.yaml").read_text()
    retries = re.findall(r"^( +)retry_on_failure:\n\1  enabled: true\n((?:\1  .*\n)*)", text, re.MULTILINE)
    assert ["max_elapsed_time: 60s" in settings for _, settings in retries] == [True]
