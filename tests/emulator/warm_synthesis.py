"""A `python` for the CDK's CLI that has the app synthesized in the tests' own process.

A new process spends five seconds on starting Python and the CDK's library, and a long story
synthesizes a dozen times. The CLI, the context and the assembly are the real ones.
"""

import contextlib
import io
import json
from pathlib import Path
from unittest.mock import patch

from sagetext.contract.errors import SagetextError
from sagetext.settings.file import warn_once
from tests.emulator import rpc

_SCRIPT = """
# stacks/launch.js first asks whether this Python has sagetext.
if sys.argv[1:] == ["app.py"]:
    status, output = call("synthesize", os.getcwd(), dict(os.environ))
    print(output, end="", file=sys.stderr)
    sys.exit(status)
"""


def install(path, url):
    rpc.write_command(path, url, _SCRIPT)


def synthesize(folder, variables):
    """What app.py does in `folder`: its exit status, and what it prints."""
    from aws_cdk import App, AssetStaging

    from sagetext.app import synthesis
    from stacks.ci import add_ci
    from stacks.deployment import add_deployment

    def new_app(**options):
        context = json.loads(variables["CDK_CONTEXT_JSON"])
        return App(outdir=str(Path(folder, variables["CDK_OUTDIR"])), context=context, **options)

    # A new process would remember neither.
    AssetStaging.clear_asset_hash_cache()
    warn_once.cache_clear()
    with patch.object(synthesis, "App", new_app), contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            synthesis.synthesize(
                Path(folder, "sagetext.toml"),
                add_deployment,
                add_ci,
                account=variables.get("CDK_DEFAULT_ACCOUNT"),
                region=variables.get("CDK_DEFAULT_REGION"),
            )
        except SagetextError as error:
            return 1, f"{said.getvalue()}error: {error}\n"
    return 0, said.getvalue()
