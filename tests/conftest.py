"""Keeps every AWS call on loopback, and loads the fixtures in `tests/fixtures`."""

import gc
import os
import signal
import socket
from pathlib import Path

import pytest

from sagetext.local.loopback import loopback_environment

ROOT = Path(__file__).resolve().parent.parent

# Bound and never listening, so a call that no test redirected is refused at once.
_closed_port = socket.socket()
_closed_port.bind(("127.0.0.1", 0))
_environment = loopback_environment(os.environ, f"http://127.0.0.1:{_closed_port.getsockname()[1]}")
os.environ.clear()
os.environ.update(_environment, HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
# Beside another worker, torch's threads would spin on the core that the other one needs.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")
os.environ.setdefault("SAGETEXT_CACHE", str(ROOT / ".cache" / "tests"))

# A worker holds torch, the CDK and moto, and each full collection would visit all of their objects.
gc.set_threshold(100_000)

# A shell starts a background job with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# One fixture module may import another before pytest has loaded it as a plugin.
pytest.register_assert_rewrite("tests.fixtures")
pytest_plugins = [
    f"tests.fixtures.{path.stem}" for path in sorted((ROOT / "tests" / "fixtures").glob("*.py"))
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(ROOT / "tests" / "system"):
            item.add_marker("slow")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public test vectors and schemas, which the project does not hold."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test vectors are not in ../shared/data")
    return folder
