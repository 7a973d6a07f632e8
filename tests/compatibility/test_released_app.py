"""The app that `sagetext init` 0.1.0 wrote, on today's package, before and after an upgrade."""

import json
import runpy
import sys
from pathlib import Path

import aws_cdk
import pytest

from sagetext.app import synthesis
from sagetext.contract.errors import SagetextError
from sagetext.settings import Settings
from sagetext.settings.released import RELEASED_SETTINGS, SERVER_SETTINGS, refuse_newer_settings
from sagetext.starter.upgrade import upgrade_app
from tests.fixtures.synthesis import read_assembly
from tests.infra.matrix import BACKENDS, COMPANY, EXISTING, GPU_TO_ZERO

# By case and stack, the logical ids that 0.1.0 gave. A new id would replace the resource.
# API Gateway's resources, methods and deployment are left out: they follow the route table, and
# hold no state.
RELEASED_IDS = json.loads(Path(__file__).with_name("released_ids.json").read_bytes())
CASES = {
    "starter": {},
    "company": COMPANY,
    "gpu-to-zero": GPU_TO_ZERO,
    "triton": BACKENDS["triton"],
    "existing": EXISTING,
}
# An endpoint config is immutable and holds no state. Its id changes on purpose with autoscaling
# and rollback, because SageMaker refuses an update to the config that is already in use.
RENAMED = {"company": {"EndpointConfig24AD0A28"}}
NEWER = {"base_model": "openai-community/gpt2"}
ADVICE = "'base_model' is newer.*Run `sagetext init --upgrade`"


@pytest.fixture
def run(released_app, new_app, monkeypatch):
    """Runs the folder's own app.py in this process, with its own `stacks` package."""

    def forget_stacks(drop):
        for name in [name for name in sys.modules if name.partition(".")[0] == "stacks"]:
            drop(name)

    def run_app(**context):
        apps = []
        flags = json.loads((released_app / "cdk.json").read_bytes())["context"]

        def make_app(**_):
            apps.append(new_app(context, flags=flags))
            return apps[-1]

        with monkeypatch.context() as patch:
            patch.setenv("CDK_DEFAULT_REGION", "us-east-1")
            patch.setattr(aws_cdk, "App", make_app)
            patch.setattr(synthesis, "App", make_app)
            patch.setattr(sys, "dont_write_bytecode", True)
            patch.syspath_prepend(released_app)
            forget_stacks(lambda name: patch.delitem(sys.modules, name))
            try:
                runpy.run_path(str(released_app / "app.py"))
                assert sys.modules["stacks"].__file__.startswith(str(released_app))
            finally:
                forget_stacks(sys.modules.pop)
        return read_assembly(apps[-1])

    return run_app


def logical_ids(result):
    """Without the bucket and role for batch jobs, which only an upgraded image stack has."""
    return {
        name: {each for each in template["Resources"] if not each.startswith("Batch")}
        for name, template in result.templates.items()
    }


def edit(folder, *names):
    for name in names:
        with (folder / name).open("a") as file:
            file.write("# Ours.\n")


@pytest.mark.parametrize("case", CASES)
def test_it_has_the_released_ids_and_those_of_todays_app(run, synthesize, case):
    ids = logical_ids(run(**CASES[case]))
    today = logical_ids(synthesize(**CASES[case]))
    if case == "company":
        # It never expires, so only today's app has a schedule, which removes dropped models.
        teardown = today["demo-gpt2-prod-Teardown"]
        teardown -= {each for each in teardown if each.startswith("TeardownSchedule")}
    assert ids == today
    gone = [set(released) - ids[stack] for stack, released in RELEASED_IDS[case].items()]
    assert set().union(*gone) == RENAMED.get(case, set())


def test_its_ci_stack_has_the_released_ids(run):
    ids = logical_ids(run(ci="true", github_repository="o/r"))
    assert set(RELEASED_IDS["ci"]["demo-gpt2-Ci"]) <= ids["demo-gpt2-Ci"]


def test_it_stops_at_a_newer_setting_but_can_still_be_destroyed(run):
    with pytest.raises(SystemExit, match=ADVICE):
        run(**NEWER)
    with pytest.raises(SystemExit, match=ADVICE):
        run(**NEWER, ci="true", github_repository="o/r")
    listed = run(**NEWER, **EXISTING, **{"aws:cdk:bundling-stacks": []})
    assert "demo-gpt2-Api" in listed.templates


def test_the_advice_works(run, released_app, synthesize):
    upgrade_app(released_app)
    assert run().templates == synthesize().templates
    assert "demo-gpt2-Api" in run(**NEWER, **EXISTING).templates


@pytest.mark.parametrize(
    "edited",
    [
        ["stacks/api.py", "stacks/endpoint.py", "stacks/image.py", "stacks/teardown.py"],
        ["stacks/deployment.py"],
        ["stacks/base.py"],
    ],
    ids=lambda names: names[0],
)
def test_edited_files_work_beside_upgraded_ones_and_ignore_no_setting(
    run, released_app, synthesize, edited
):
    edit(released_app, *edited)
    assert not upgrade_app(released_app).blockers
    assert logical_ids(run()) == logical_ids(synthesize())
    with pytest.raises(SystemExit, match=ADVICE):
        run(**NEWER, **EXISTING)


def test_a_setting_that_is_added_later_is_refused_by_default():
    class Later(Settings):
        colour: str = "red"

    refuse_newer_settings(Later(colour="red", threads=2))
    with pytest.raises(SagetextError, match="'colour' is newer"):
        refuse_newer_settings(Later(colour="blue"))


def test_a_newer_value_of_a_released_setting_is_refused():
    with pytest.raises(SagetextError, match='model = "none" is newer'):
        refuse_newer_settings(Settings(model="None", handler="handler.py:Ours"))


def test_no_released_setting_has_gone_and_each_exception_is_read_for_the_server():
    assert Settings.model_fields.keys() >= RELEASED_SETTINGS
    read = set()

    class Watched(Settings):
        def __getattribute__(self, name):
            read.add(name)
            return super().__getattribute__(name)

    settings = Watched()
    read.clear()
    assert settings.server_environment
    assert SERVER_SETTINGS & Settings.model_fields.keys() <= read
