"""Runs a peer's server on loopback."""

import socket
import subprocess
import time
from contextlib import contextmanager

import httpx

HOST = "127.0.0.1"


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, health_url, environment=None):
    """Start a server, wait until `health_url` answers, and stop the server on leaving."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(command, env=environment, **quiet)
    try:
        while not _is_ready(health_url):
            if server.poll() is not None:
                raise RuntimeError(f"The server has exited. Run it to see why: {command}")
            time.sleep(0.2)
        yield
    finally:
        server.terminate()
        server.wait()


def _is_ready(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False
