"""Starting real programs on loopback, and reading the files that configure them."""

import contextlib
import json
import re
import subprocess
import time
import urllib.parse
import urllib.request

import yaml

from tests.support.rig import ROOT

CONFIG = ROOT / "collector-config"
DASHBOARD = json.loads((CONFIG / "grafana" / "loopguard.json").read_text())


def read_yaml(name):
    return yaml.safe_load((CONFIG / name).read_text())


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def eventually(find, seconds=60):
    """The first true result."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if found := find():
                return found
        time.sleep(0.1)
    found = find()
    assert found
    return found


def get_data(url, **query):
    with urllib.request.urlopen(f"{url}?{urllib.parse.urlencode(query)}" if query else url, timeout=10) as response:
        return json.load(response)["data"]


def panel(title):
    (found,) = (each for each in DASHBOARD["panels"] if each["title"] == title)
    return found


def fill(template, values):
    """Grafana's `$name` and `${name:format}`. An unknown name is an error."""

    def value_of(match):
        value = str(values[match[1] or match[3]])
        return urllib.parse.quote(value, safe="") if match[2] == "percentencode" else value

    return re.sub(r"\$\{([\w.]+)(?::(\w+))?\}|\$(\w+)", value_of, template)
