"""A real Redis or Valkey server on loopback, which a test can freeze, kill and restart.

Import the `redis_server` fixture into a conftest.py. REDIS_SERVER names the program, or else it is found on PATH.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest
import redis

from otel_loopguard._sources.spans.open_spans import SpanTable
from otel_loopguard._stores.memory import MemoryStore
from tests.support.ports import free_port


def wait_until(condition, seconds=30):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
    return value


def begin_another_process(monkeypatch):
    """The next guard shares no memory with those before it."""
    modules = [module for name, module in sys.modules.items() if name.startswith("otel_loopguard.")]
    for name, own in {"process_store": MemoryStore(), "process_spans": SpanTable()}.items():
        for module in modules:
            if name in vars(module):
                monkeypatch.setattr(module, name, own)


class RedisServer:
    def __init__(self, folder, *options, password=None):
        self.port, self._folder, self._process = free_port(), folder, None
        self._options = [*options, *(["--requirepass", password] if password else [])]
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        # By default the guard goes on alone after a quarter of a second, which a busy machine can take to answer.
        self.patient_url = f"{self.url}?socket_timeout=20"
        self.client = redis.Redis.from_url(self.url, socket_timeout=10)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.client.close()
        self.kill()

    def start(self):
        """With no data, on the same port as before."""
        program = os.environ.get("REDIS_SERVER") or shutil.which("valkey-server") or shutil.which("redis-server")
        assert program, "install redis-server or valkey-server, or set REDIS_SERVER"
        settings = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--dir", str(self._folder)]
        self._process = subprocess.Popen([program, *settings, *self._options], stdout=subprocess.DEVNULL)
        wait_until(self._is_up)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def key_names(self):
        return sorted(key.decode() for key in self.client.scan_iter())

    def _is_up(self):
        assert self._process.poll() is None, "the server has exited"
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False


@contextmanager
def redis_cluster(folder):
    """Yields its three nodes."""
    with ExitStack() as stack:
        nodes, bus_ports = [], [free_port() for _ in range(3)]
        for bus_port in bus_ports:
            options = ["--cluster-config-file", f"{bus_port}.conf", "--cluster-port", str(bus_port)]
            nodes.append(stack.enter_context(RedisServer(folder, "--cluster-enabled", "yes", *options)))
        for node, slots in zip(nodes, [(0, 5000), (5001, 10000), (10001, 16383)], strict=True):
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, bus_ports[0])
        wait_until(lambda: all("cluster_state:ok" in _cluster_info(node) for node in nodes))
        yield nodes


def _cluster_info(node):
    info = node.client.execute_command("CLUSTER", "INFO")
    return info.decode() if isinstance(info, bytes) else str(info)


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server
