"""`loopguard serve` in a process of its own, on loopback."""

import re
import subprocess
import sys

import requests

from tests.replay.recordings import protobuf


class Client:
    def __init__(self, url, token=None):
        self._url = url
        self.http = requests.Session()
        self.http.trust_env = False
        self.http.headers.update({"authorization": f"Bearer {token}"} if token else {})

    @property
    def url(self):
        return self._url

    def send(self, spans):
        self.post(protobuf(spans))

    def post(self, body, content_type="application/x-protobuf"):
        self.http.post(f"{self.url}/v1/traces", body, headers={"content-type": content_type}).raise_for_status()

    def ask(self, key):
        path = f"/{key:032x}" if isinstance(key, int) else f"?loop_id={key}"
        reply = self.http.get(f"{self.url}/v1/decisions{path}")
        reply.raise_for_status()
        return reply.json()


class Replica(Client):
    def __init__(self, *options, token=None):
        command = [sys.executable, "-m", "otel_loopguard", "serve", "--port", "0", *map(str, options)]
        self.process = subprocess.Popen(command + ["--token", token] * bool(token), stderr=subprocess.PIPE, text=True)
        super().__init__(None, token)

    @property
    def url(self):
        """Waits for the server to listen."""
        if self._url is None:
            line = self.process.stderr.readline()
            assert "http://" in line, line + self.process.stderr.read()
            self._url = re.search(r"http://\S+", line)[0]
        return self._url

    def close(self):
        """Returns what it wrote to standard error."""
        self.http.close()
        self.process.terminate()
        return "" if self.process.stderr.closed else self.process.communicate(timeout=60)[1]
