import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from sagetext.catalog.backends import BACKENDS
from tests.fixtures.tools import conda_programs

WORKFLOWS = Path(__file__).resolve().parents[2] / ".github" / "workflows"
LINTERS = ["actionlint=1.7.12", "shellcheck"]


@pytest.fixture(scope="module")
def linters():
    """A PATH that has actionlint, and the shellcheck with which it reads each step's script."""
    if shutil.which("actionlint") and shutil.which("shellcheck"):
        return os.environ["PATH"]
    if not shutil.which("micromamba"):
        pytest.skip("needs actionlint and shellcheck, or micromamba to install them")
    return f"{conda_programs('actionlint', *LINTERS)}{os.pathsep}{os.environ['PATH']}"


def job(name):
    return yaml.safe_load((WORKFLOWS / f"{name}.yml").read_text("utf-8"))["jobs"][name]


def test_actionlint_passes_the_workflows_and_would_notice_a_fault(linters, tmp_path):
    def lint(*command):
        environment = os.environ | {"PATH": linters}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    result = lint("actionlint", *WORKFLOWS.glob("*.yml"))
    assert (result.returncode, result.stdout) == (0, "")
    assert lint("shellcheck", WORKFLOWS / "install.sh").returncode == 0
    broken = tmp_path / "broken.yml"
    broken.write_text((WORKFLOWS / "teardown.yml").read_text().replace("inputs.every", "inputs.x"))
    assert "xthing" in lint("actionlint", broken).stdout


def test_jobs_that_reach_aws_idle_without_a_role_and_change_it_one_at_a_time():
    for name in ("deploy", "diff", "teardown"):
        (role,) = re.findall(r" (vars\.AWS_\w+_ROLE) }}", str(job(name)["steps"]))
        assert job(name)["if"].startswith(f"{role} != ''")
        assert ("READ" in role) == (name == "diff") == ("environment" not in job(name))
    for name in ("deploy", "teardown"):
        chosen = re.search(r"DEPLOY_BY_BRANCH && \((.*)\) \|\| ''", job(name)["environment"])[1]
        turns = {"group": f"aws-${{{{ {chosen} }}}}", "cancel-in-progress": False}
        assert job(name)["concurrency"] == turns
    assert "permissions" not in job("test")


@pytest.mark.parametrize("name", ["deploy", "diff", "teardown"])
@pytest.mark.parametrize("environment", ["", "dev; $(false) x"])
def test_each_step_gives_sagetext_options_that_it_takes(name, environment, tmp_path):
    import typer

    from sagetext.cli import build_app

    recorder = tmp_path / "sagetext"
    recorder.write_text('#!/bin/sh\nprintf "%s\\n" "$@" >"$WORDS"\n')
    recorder.chmod(0o755)
    variables = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "WORDS": str(tmp_path / "words"),
        "GITHUB_STEP_SUMMARY": os.devnull,
        "ENVIRONMENT": environment,
        "EVERYTHING": environment,
    }
    scripts = [step.get("run", "") for step in job(name)["steps"]]
    assert not any("${{" in script for script in scripts)
    ours = [script for script in scripts if script.startswith("sagetext ")]
    assert ours
    for script in ours:
        subprocess.run(["bash", "-eo", "pipefail", "-c", script], env=variables, check=True)
        command, *words = (tmp_path / "words").read_text().splitlines()
        parser = typer.main.get_command(build_app((command,))).commands[command]
        given = parser.make_context(command, words).params
        assert list(given["context"] or ()) == ([f"env={environment}"] if environment else [])
        assert given.get("everything", False) == (command == "teardown" and bool(environment))


def test_a_job_that_runs_the_cdk_itself_is_not_refused_for_an_evaluation():
    scripts = [step.get("run", "") for name in ("test", "diff") for step in job(name)["steps"]]
    direct = [script for script in scripts if script.startswith("cdk ")]
    assert len(direct) == 2 and all(" -c evaluation=" in script for script in direct)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_extra_is_installed_where_the_settings_need_it(backend, tmp_path):
    from sagetext.infra.backends import backend_for
    from sagetext.infra.backends.base import ImageBackend

    programs = tmp_path / ".venv" / "bin"
    programs.mkdir(parents=True)
    for name in ("python", "python3", "npm"):
        (programs / name).write_text('#!/bin/sh\necho "$@"\n')
        (programs / name).chmod(0o755)
    settings = f'# backend = "vllm"\n[env.dev]\nbackend="{backend}"\r\n'
    metric = "chrF" if backend == "sagetext" else "exact"
    (tmp_path / "sagetext.toml").write_text(f'{settings}evaluation = {{metric = "{metric}"}}\n')
    variables = {"PATH": f"{programs}{os.pathsep}{os.defpath}", "GITHUB_PATH": os.devnull}
    ran = subprocess.check_output(["bash", WORKFLOWS / "install.sh"], cwd=tmp_path, env=variables)
    managed_image = backend != "sagetext" and isinstance(backend_for(backend), ImageBackend)
    assert (b"install sagetext[sagemaker]" in ran) == managed_image
    assert (b"install sagetext[eval]" in ran) == (metric == "chrF")
