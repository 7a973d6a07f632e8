"""The Dockerfile's main step: install what this model needs, and prepare it into /opt/model.

Every setting comes from build.json and is passed on as one argument, never through a shell.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from sagetext.contract.attributes import FINGERPRINT_LABEL
from sagetext.contract.errors import SagetextError
from sagetext.contract.variables import ServerVariable
from sagetext.engine.kernels.library import compile_all
from sagetext.host.wheels import TORCH, torch_cpu_index
from sagetext.models.families import needs_torch
from sagetext.models.fetch import fetch_model
from sagetext.models.fingerprint import fingerprint
from sagetext.models.sources.address import parse_optional_source, parse_source
from sagetext.models.tokenizing.tokenizer import needs_transformers
from sagetext.sizing.dimensions import Dimensions
from sagetext.sizing.fitting import Workload, check_fits, read_build_limits

CONTAINER = Path(__file__).resolve().parent
CONTEXT = CONTAINER.parent
HUB_TOKEN = Path("/run/secrets/hub_token")
APP = "/opt/app"
MODEL = "/opt/model"
PINNED = ("--no-deps", "--only-binary", ":all:")


def main() -> None:
    plan = json.loads((CONTEXT / "build.json").read_text(encoding="utf-8"))
    read_hub_token()
    torch = transformers = False
    if source := parse_optional_source(plan["source"], CONTEXT, plan.get("base")):
        files = fetch_model(source, plan["task"])
        torch, transformers = (
            needs_torch(files.config, plan["task"]),
            needs_transformers(files.folder),
        )
        draft = None
        if "draft" in plan:
            draft_files = fetch_model(parse_source(plan["draft"], CONTEXT))
            transformers = transformers or needs_transformers(draft_files.folder)
            draft = Dimensions.of(draft_files)
        hosting, limits = read_build_limits(plan)
        model = Dimensions.of(files)
        check_fits(Workload(model, plan["precision"], limits, plan["task"], draft=draft), hosting)
        print(FINGERPRINT_LABEL, fingerprint(files), flush=True)

    install_libraries(plan, torch=plan["torch"] or torch, transformers=transformers)
    if requirements := plan.get("handler_requirements"):
        # Otherwise a package that asks for torch would bring in gigabytes of CUDA.
        cpu_builds = [] if wants_cuda(plan) else ["--extra-index-url", torch_cpu_index()]
        pip_install(*cpu_builds, "-r", requirements)

    # The Dockerfile has done this, unless the handler's requirements changed llvmlite.
    print("Compiling the kernels for each kind of processor", flush=True)
    compile_all()
    prepare(plan)
    run("Making the files readable", ["chmod", "-R", "a+rX", APP, MODEL])


def read_hub_token() -> None:
    if HUB_TOKEN.is_file() and (token := HUB_TOKEN.read_text(encoding="utf-8").strip()):
        os.environ["HF_TOKEN"] = token


def wants_cuda(plan: dict[str, Any]) -> bool:
    return (os.environ.get("TORCH_BUILD") or ("cuda" if plan["gpu"] else "cpu")) == "cuda"


def install_libraries(plan: dict[str, Any], *, torch: bool, transformers: bool) -> None:
    if torch or transformers:
        pip_install(*PINNED, "-r", str(CONTAINER / "requirements-torch.txt"))
    if torch:
        install_torch(cuda=wants_cuda(plan))


def install_torch(*, cuda: bool) -> None:
    if cuda:
        pip_install(*PINNED, "-r", str(CONTAINER / "requirements-cuda.txt"), TORCH)
    else:
        pip_install(*PINNED, "--index-url", torch_cpu_index(), f"{TORCH}+cpu")


def prepare(plan: dict[str, Any]) -> None:
    variables = {
        ServerVariable.PRECISION: plan["precision"],
        ServerVariable.TASK: plan["task"],
        ServerVariable.INSTANCE_TYPE: plan["instance_type"],
        ServerVariable.SAVED_DEFAULTS: json.dumps(plan.get("saved_defaults", True)),
        ServerVariable.HANDLER: plan.get("handler"),
    }
    os.environ.update({name: value for name, value in variables.items() if value})
    options = [f"--handler-file={path}" for path in plan.get("handler_files", [])]
    options += [f"--handler-model={model}" for model in plan.get("handler_models", [])]
    options += [f"--base={plan['base']}"] if "base" in plan else []
    options += [f"--draft={plan['draft']}"] if "draft" in plan else []
    command = [sys.executable, "-m", "sagetext.server", "prepare", *options, plan["source"], MODEL]
    run("Preparing the model", command)


def pip_install(*arguments: str) -> None:
    run("Installing packages", [sys.executable, "-m", "pip", "install", *arguments])


def run(step: str, command: list[str]) -> None:
    status = subprocess.run(command, cwd=CONTEXT, check=False).returncode
    if status == -signal.SIGKILL:
        raise SagetextError(
            f"{step} ran out of memory. Deploy with `sagetext deploy`, which sizes the builder, or "
            'set a larger build_size. With image = "docker", give Docker more memory.'
        )
    if status:
        raise SagetextError(f"{step} failed.")


if __name__ == "__main__":
    try:
        main()
    except SagetextError as error:
        sys.exit(str(error))
