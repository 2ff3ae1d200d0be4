"""The real LiteLLM proxy as a process on loopback, with no settings but its own."""

import os
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.support.ports import free_port
from tests.support.redis_server import wait_until

KEY = "sk-test-of-the-guardrail"
GUARDRAIL = "otel_loopguard.integrations.litellm.LoopGuardGuardrail"
_KEPT = ("PATH", "PYTHONPATH", "PYTHONPYCACHEPREFIX")


def write_config(folder, provider_url, guardrails, **general_settings):
    """`guardrails` has the settings of each by its name. A request picks one, unless it is `default_on`."""
    models = {"openai/gpt-4o-mini": f"{provider_url}/v1", "anthropic/claude-opus-4-6": provider_url}
    config = {
        "model_list": [
            {"model_name": model.partition("/")[2], "litellm_params": {"model": model, "api_base": url, "api_key": "x"}}
            for model, url in models.items()
        ],
        "guardrails": [
            {
                "guardrail_name": name,
                "litellm_params": {"guardrail": GUARDRAIL, "mode": ["pre_call", "post_call"], **own},
            }
            for name, own in guardrails.items()
        ],
        "general_settings": {"master_key": KEY, **general_settings},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


class Proxy:
    def __init__(self, config, folder):
        port = free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", folder / f"{port}.log"
        environment = {name: os.environ[name] for name in _KEPT if name in os.environ}
        environment |= {"HOME": str(folder), "LITELLM_TELEMETRY": "False", "LOOPGUARD_RAISE_FAULTS": "1"}
        environment |= {f"LITELLM_LOCAL_{name}": "True" for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS")}
        command = [
            Path(sys.executable).with_name("litellm"),
            "--config",
            config,
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
        ]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log)

    def is_up(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            urllib.request.urlopen(f"{self.url}/health/liveliness", timeout=30).close()
        except OSError:
            return False
        return True


@contextmanager
def proxies(folder, *configs):
    started = [Proxy(config, folder) for config in configs]
    try:
        wait_until(lambda: all(each.is_up() for each in started), seconds=280)
        yield started
    finally:
        for each in started:
            each.process.kill()
            each.process.wait()
