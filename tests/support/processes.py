"""Runs a piece of a test in a Python of its own."""

import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(*parts, timeout=300):
    command = [sys.executable, "-c", "\n".join(map(textwrap.dedent, parts))]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, cwd=ROOT)


def assert_runs(*parts, timeout=300):
    result = run_python(*parts, timeout=timeout)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
