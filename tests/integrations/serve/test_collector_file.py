"""What can be checked without the Collector."""

import yaml

from tests.support.rig import ROOT

CONFIG = yaml.safe_load((ROOT / "collector-config" / "loopguard-serve.yaml").read_text())


def test_it_uses_what_it_defines():
    pipelines = CONFIG["service"]["pipelines"].values()
    for kind in ("receivers", "processors", "exporters"):
        assert {each for pipeline in pipelines for each in pipeline[kind]} == CONFIG[kind].keys()
