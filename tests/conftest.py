"""Keeps every AWS call on loopback, and loads the fixtures in `tests/fixtures`."""

import functools
import gc
import os
import signal
import socket
from pathlib import Path

import botocore.session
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

# Each new session would read AWS's service models again, which takes longer than most tests do.
botocore.session.create_loader = functools.cache(botocore.session.create_loader)

# A shell starts a background job with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# One fixture module may import another before pytest has loaded it as a plugin.
pytest.register_assert_rewrite("tests.fixtures")
pytest_plugins = [
    f"tests.fixtures.{path.stem}" for path in sorted((ROOT / "tests" / "fixtures").glob("*.py"))
]

# One worker runs each of these groups, and they start in this order, so that no long one is last.
# The files of a group share a costly fixture. Every other file is a group of its own.
_LONGEST_GROUPS = [
    ("system/test_image", "system/test_install"),
    ("system/test_capture_story",),
    ("system/test_emulator",),
    ("system/test_backends_exports", "system/test_backends_generate"),
    ("system/test_teams",),
    ("system/test_conformance",),
    ("system/test_sharing_story",),
    ("system/test_clients",),
    ("system/test_arm",),
    ("system/test_bills",),
    ("system/test_tutorial",),
    ("emulator/test_deploy",),
]
_RANKS = {file: rank for rank, group in enumerate(_LONGEST_GROUPS) for file in group}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def file_of(item):
        return item.path.relative_to(ROOT / "tests").with_suffix("").as_posix()

    def order(item):
        """The rest of tests/system comes next, since its files take longer than the others."""
        return _RANKS.get(file := file_of(item), len(_RANKS)), not file.startswith("system/")

    for item in items:
        file = file_of(item)
        if file.startswith("system/"):
            item.add_marker("slow")
        group = _LONGEST_GROUPS[_RANKS[file]][0] if file in _RANKS else file
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=order)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public test vectors and schemas, which the project does not hold."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test vectors are not in ../shared/data")
    return folder
