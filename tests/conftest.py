import json
import os
import shlex
import signal
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Tests share compiled programs with each other, and leave the user's own cache alone.
    os.environ["XDG_CACHE_HOME"] = str(ROOT / ".test_cache")
    os.environ["PYTHONPATH"] = str(ROOT)  # commands that tests start can import tests.tasks
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # tests import onnxruntime themselves
    signal.signal(signal.SIGINT, signal.default_int_handler)  # children must not inherit "ignore"
    from canter.core.device import configure

    configure()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capfd):
    """Run a command line in this process, and return its JSON."""
    from canter.cli.main import main

    def run(line, status=0):
        capfd.readouterr()
        assert main([*shlex.split(line), "--json"]) == status
        return json.loads(capfd.readouterr().out)

    return run
