"""Builds and runs an "image" with no container, for tests that are not about the Dockerfile."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from sagetext.contract.attributes import FINGERPRINT_LABEL
from sagetext.contract.errors import SagetextError
from sagetext.engine.kernels import processors
from sagetext.engine.kernels.library import machine_code
from sagetext.engine.prepare import prepare_cached
from sagetext.host.paths import PACKAGE
from sagetext.models.fetch import fetch_model
from sagetext.models.fingerprint import fingerprint
from sagetext.models.sources.address import parse_source
from tests.emulator.registry import digest_of
from tests.fixtures.server import running_server
from tests.fixtures.tools import made_once

_COMPILED = "engine/kernels/__pycache__"


def _copy_of(package):
    """Images with the same code share one copy, and so its bytecode, which a real image holds."""

    def copy(folder):
        shutil.copytree(package, folder / "sagetext")
        machine_code(processors.chosen())
        shutil.copytree(PACKAGE / _COMPILED, folder / "sagetext" / _COMPILED)

    files = sorted(path for path in package.rglob("*") if path.is_file())
    content = [(str(path.relative_to(package)), digest_of(path.read_bytes())) for path in files]
    return made_once("server-code", repr(content), copy)


class HostEngine:
    """The server's code and the model come from the build's context, the libraries from here."""

    def __init__(self, folder):
        self._folder = folder
        self._variables = {}

    def build(self, context, options, variables, *, docker_format, host=None):
        """The image's config, or None where it fails, and the output. `host` is built upon."""
        if host:
            return self._add_guests(context, options, self._variables[host])
        plan = json.loads((context / "build.json").read_text("utf-8"))
        try:
            source = parse_source(plan["source"], context, plan.get("base"))
            files = fetch_model(source, plan["task"])
            model = prepare_cached(files, precision=plan["precision"]).folder
        except SagetextError as error:
            return None, str(error)
        app = str(_copy_of(context / "sagetext"))
        own = {"PYTHONPATH": app, "PYTHONSAFEPATH": "1", "SAGETEXT_MODEL": str(model)}
        return self._config(options, own), f"{FINGERPRINT_LABEL} {fingerprint(files)}"

    def _add_guests(self, context, options, host):
        """The step of guests.Dockerfile that follows its installing of libraries."""
        model = Path(tempfile.mkdtemp(dir=self._folder, prefix="layer-"), "model")
        shutil.copytree(host["SAGETEXT_MODEL"], model)
        own = host | {"SAGETEXT_MODEL": str(model)}
        done = subprocess.run(
            [sys.executable, context / "container" / "bake_guests.py", model],
            env=os.environ | own,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return None if done.returncode else self._config(options, own), done.stdout

    def _config(self, options, own):
        config = json.dumps({"architecture": options.platform.split("/")[1], "Env": own}).encode()
        self._variables[digest_of(config)] = own
        return config

    def run(self, image, variables):
        """A context manager for a server that has `.url`. `image` is its config's digest."""
        logs = Path(tempfile.mkdtemp(dir=self._folder, prefix="server-"))
        return running_server(self._variables[image] | variables, logs)
