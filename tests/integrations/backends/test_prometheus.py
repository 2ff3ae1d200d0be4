"""The dashboard's queries and the rules, on a real Prometheus that scrapes the demo's loops."""

import contextlib
import json
import math
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from tests.integrations.backends.programs import (
    CONFIG,
    DASHBOARD,
    eventually,
    fill,
    get_data,
    panel,
    read_yaml,
    running,
)
from tests.support.ports import free_port

(GROUP,) = read_yaml("prometheus/rules.yaml")["groups"]
ALERTS = {rule["alert"] for rule in GROUP["rules"] if "alert" in rule}
DEFAULTS = {"service": ".*", "loop": ".*", "__range": "1800s", "__interval": "15s"}


class Scraped:
    def __init__(self, app, url):
        self._app, self.url = app, url

    def run(self, loops):
        self._app.stdin.write(f"{loops}\n")
        self._app.stdin.flush()
        assert self._app.stdout.readline().strip() == loops

    def wait_for(self, ended):
        eventually(lambda: self.query(f"sum(loopguard_loop_length_count) == {ended}"))
        # A scrape reads one metric after another, so the one that saw the last loop may have missed some counts.
        seen = time.time()
        eventually(lambda: self.query(f"timestamp(up) > {seen}"))

    def query(self, expression):
        return get_data(f"{self.url}/api/v1/query", query=expression)["result"]

    def shown(self, title, **variables):
        """What a panel shows, by legend. A chart's intervals are added up."""
        (target,) = panel(title)["targets"]
        values = {**DEFAULTS, **variables}
        query, end, step = fill(target["expr"], values), time.time(), int(values["__interval"][:-1])
        if target["instant"]:
            rows = [(each["metric"], [each["value"]]) for each in self.query(query)]
        else:
            found = get_data(f"{self.url}/api/v1/query_range", query=query, start=end - 120 * step, end=end, step=step)
            rows = [(each["metric"], each["values"]) for each in found["result"]]
        label = target.get("legendFormat", "").strip("{}")
        return {
            labels[label] if label else tuple(labels.values()): sum(float(value) for _, value in points)
            for labels, points in rows
        }

    def firing(self):
        return {each["metric"]["alertname"] for each in self.query('ALERTS{alertstate="firing"}')}


@contextlib.contextmanager
def scraping(folder):
    """The shipped configuration, but faster, and aimed at the application in place of the Collector."""
    app_port, port = free_port(), free_port()
    config = read_yaml("prometheus/prometheus.yaml")
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(CONFIG / "prometheus" / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{app_port}"]}]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    script = Path(__file__).with_name("scraped_app.py")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("LOOPGUARD_", "OTEL_"))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    options = "--config.file=prometheus.yaml", f"--web.listen-address=127.0.0.1:{port}"
    with running(sys.executable, script, str(app_port), env=environment, **pipes) as app:
        scraped = Scraped(app, f"http://127.0.0.1:{port}")
        scraped.run("demo")  # first, or Prometheus would extrapolate from a scrape in the middle of it
        with running("prometheus", *options, cwd=folder):
            scraped.wait_for(ended=8)
            yield scraped


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """Every series has its last value at its first scrape, as when the demo exports once and ends."""
    with scraping(tmp_path_factory.mktemp("prometheus")) as scraped:
        yield scraped


@pytest.mark.parametrize("title", [each["title"] for each in DASHBOARD["panels"]])
def test_one_demo_run_fills_the_panel(demo, title):
    values = demo.shown(title).values()
    assert values
    assert all(map(math.isfinite, values))
    assert any(values) != (title in ("Open loops by state", "Blind spots", "Faults"))


def test_the_figures_are_those_of_the_demo(demo):
    command = [sys.executable, "-m", "otel_loopguard", "demo", "--json"]
    loops = [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]
    decisions = [each["decision"] for each in loops]
    totals = [each["totals"] for each in decisions]
    assert demo.shown("Stops by reason") == {each["reason"]: 1 for each in decisions if each["reason"]}
    assert demo.shown("Loop length, mean") == {each["name"]: each["used"] for each in loops}
    assert demo.shown("Ended loops by state").keys() == {each["state"] for each in decisions}
    assert demo.shown("Cost") == {(): pytest.approx(sum(each["cost_usd"] or 0 for each in totals))}
    assert demo.shown("Tokens by type")["input"] == sum(each["input_tokens"] for each in totals)
    iterations = demo.shown("Iterations by state", __interval="2s")
    assert sum(iterations.values()) == sum(each["iterations"] for each in totals)
    gains = demo.shown("Loop gain, median")
    assert gains["solve-system"] < 0.3 < 1 < gains["fit-model"]


def test_the_filters_list_the_loops_and_narrow_the_panels(demo):
    listed = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            url = f"{demo.url}/api/v1/label/{label}/values"
            listed[variable["name"]] = get_data(url, **{"match[]": fill(selector, DEFAULTS)})
    assert len(listed["loop"]) == 8
    assert demo.shown("Stops by reason", service=listed["service"][0], loop="find-root") == {"oscillating": 1}
    assert demo.shown("Stopped short", loop="polling-agent") == {(): 0}
    assert demo.shown("Blind spots", service="absent") == {}


def test_the_demo_raises_no_alert_and_trouble_raises_them_all(tmp_path):
    with scraping(tmp_path) as scraped:
        eventually(lambda: scraped.query("sum(job:loopguard_loops_ended:increase15m) == 8"))
        assert scraped.firing() == set()
        scraped.run("trouble")
        scraped.wait_for(ended=11)
        eventually(lambda: scraped.firing() == ALERTS)
        assert [rule for rule in GROUP["rules"] if not scraped.query(rule["expr"])] == []
        assert scraped.shown("Blind spots") == {"bad_value": 3}
        assert scraped.shown("Faults")["callback"] == 3


def test_the_python_exporter_gives_the_names_that_the_collector_would(demo, rig):
    """The Collector's rule: dots become underscores, a unit in braces adds nothing, and a counter gains _total."""
    rig.run_errors([3, 2, 0])
    with rig.agent():
        rig.chat(**{"gen_ai.usage.cost": 1.0})
    (scope,) = rig.reader.get_metrics_data().resource_metrics[0].scope_metrics
    expected = set()
    for metric in scope.metrics:
        assert re.fullmatch(r"\{\w+\}", metric.unit)
        is_counter = getattr(metric.data, "is_monotonic", None)
        for suffix in {True: ["_total"], False: [""], None: ["_bucket", "_sum", "_count"]}[is_counter]:
            labels = frozenset(key.replace(".", "_") for key in metric.data.data_points[0].attributes)
            expected.add((metric.name.replace(".", "_") + suffix, labels))
    series = [each["metric"] for each in demo.query('{__name__=~"loopguard_.+"}')]
    assert {(each["__name__"], frozenset(key for key in each if "loopguard" in key)) for each in series} == expected


@pytest.mark.parametrize("arguments", ["check config prometheus.yaml", "test rules rules_test.yaml"])
def test_promtool_passes(arguments):
    assert subprocess.run(["promtool", *arguments.split()], cwd=CONFIG / "prometheus").returncode == 0


def test_every_alert_has_a_promtool_test():
    cases = [case for test in read_yaml("prometheus/rules_test.yaml")["tests"] for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == ALERTS
