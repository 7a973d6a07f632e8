"""The app as the CDK's command line runs it."""

import json
import math
import os
import shutil
import subprocess
import sys

import pytest

from sagetext.app import synthesis as entry
from sagetext.contract.errors import SagetextError
from stacks.ci import add_ci
from stacks.deployment import add_deployment
from tests.fixtures.hub import GPT2, hub_folder
from tests.fixtures.synthesis import ROOT, flatten, read_assembly
from tests.infra.matrix import KEY_ARN, SERVERLESS

ACCOUNT = "123456789012"
# The CLI's way of saying that it wants only the stacks' names, as `cdk destroy` does.
NAMES_ONLY = {"aws:cdk:bundling-stacks": []}
UNPINNED = {"model": "distilbert/distilgpt2"}


def cdk(*arguments, python=sys.executable):
    script = ROOT / "node_modules" / "aws-cdk" / "bin" / "cdk"
    return subprocess.run(
        ["node", script, *arguments, "--no-notices", "--no-color"],
        cwd=ROOT,
        env=os.environ | {"SAGETEXT_PYTHON": python},
        capture_output=True,
        text=True,
    )


@pytest.fixture
def run_app(new_app, monkeypatch):
    """What app.py does, in this process. Returns the synthesis."""

    def run(context, account=None, region="us-east-1"):
        apps = []
        monkeypatch.setattr(entry, "App", lambda **_: apps.append(new_app(context)) or apps[-1])
        entry.synthesize(
            ROOT / "sagetext.toml", add_deployment, add_ci, account=account, region=region
        )
        return read_assembly(apps[-1])

    return run


def blank_gpt2(folder, *, width, layers):
    """A checkpoint whose weights are all zero, in a sparse file that takes no space."""
    block = {"ln_1": [width], "ln_2": [width], "attn.c_attn": [width, 3 * width]}
    block |= {"attn.c_proj": [width, width], "mlp.c_fc": [width, 4 * width]}
    block |= {"mlp.c_proj": [4 * width, width]}
    shapes = {"wte.weight": [50257, width], "wpe.weight": [1024, width]}
    parts = {f"h.{n}.{name}": shape for n in range(layers) for name, shape in block.items()}
    for name, shape in (parts | {"ln_f": [width]}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    folder.mkdir()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    config = json.loads((hub_folder(GPT2) / "config.json").read_bytes())
    config |= {"n_embd": width, "n_layer": layers, "n_head": 4}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(hub_folder(GPT2) / "tokenizer.json", folder)
    return folder


@pytest.mark.slow
def test_the_real_cli_takes_dotted_keys_and_writes_the_same_bytes(tmp_path, synthesize):
    options = ["-c", "keys.bob.daily_quota=5", "-c", "canary_percent=10"]
    run = cdk("synth", "--output", tmp_path, "--no-path-metadata", "--no-asset-metadata", *options)
    assert run.returncode == 0, run.stderr
    assert "$0.056 an hour; at most $1.34 before it expires" in run.stderr
    (warning,) = (line for line in run.stderr.splitlines() if "warning" in line.lower())
    assert "'canary_percent' is not a setting" in warning
    assert "feature flag" not in run.stderr

    expected = synthesize(keys="{default = {}, bob = {daily_quota = 5}}")
    written = sorted(tmp_path.glob("*.template.json"))
    stacks = ("Api", "Endpoint", "Image", "Teardown")
    assert [path.name for path in written] == [f"demo-gpt2-{s}.template.json" for s in stacks]
    for path in written:
        template = json.loads(path.read_bytes())
        # Only a whole app records its settings, and it does so in these two stacks.
        recorded = template["Outputs"].pop("SettingsV1", None)
        assert bool(recorded) == ("-Endpoint" in path.name or "-Teardown" in path.name)
        answers = template["Outputs"].pop("AnswersV1", None)
        assert bool(answers) == ("-Endpoint" in path.name or "-Image" in path.name)
        same = json.loads((expected.folder / path.name).read_bytes())
        assert json.dumps(template) == json.dumps(same)


def test_a_local_model_is_named_as_it_was_typed(synthesize, small_original):
    typed = os.path.relpath(small_original, ROOT)
    synthesis = synthesize(model=typed)
    assert synthesis["Endpoint"].output("Model") == typed
    assert f'"{small_original}' not in json.dumps(synthesis.templates)


def test_the_app_is_short():
    files = [ROOT / "app.py", *ROOT.glob("stacks/*.*")]
    assert sum(len(path.read_text("utf-8").splitlines()) for path in files) < 200


@pytest.mark.slow
def test_a_bad_setting_stops_the_real_cli_with_one_line(tmp_path):
    run = cdk("synth", "--output", tmp_path, "-c", "timout=10s")
    assert run.returncode == 1
    assert "error: -c 'timout' is not a setting. Did you mean 'timeout'?" in run.stderr.splitlines()
    assert "Traceback" not in run.stderr


@pytest.mark.slow
def test_the_real_cli_finds_the_stacks_after_the_model_has_gone(tmp_path):
    run = cdk("list", "--output", tmp_path, "-c", "model=./gone")
    assert run.returncode == 0, run.stderr
    assert run.stdout.split() == [
        f"demo-gpt2-{s}" for s in ("Teardown", "Image", "Endpoint", "Api")
    ]


def test_a_missing_python_is_explained():
    run = subprocess.run(
        ["node", "stacks/launch.js", "app.py"],
        cwd=ROOT,
        env=os.environ | {"SAGETEXT_PYTHON": "no-such-python"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 1
    assert "tried no-such-python" in run.stderr


def test_stacks_without_their_model_cannot_be_deployed(run_app):
    with pytest.raises(SagetextError, match="gone"):
        run_app({"model": "./gone"})
    synthesis = run_app({"model": "./gone"} | NAMES_ONLY)
    assert len(synthesis.artifacts) == 4
    assert synthesis.warnings == []
    for stack in synthesis.artifacts:
        (message,) = synthesis.messages(stack, "error")
        assert "gone" in message


@pytest.mark.parametrize(
    ("context", "reason"),
    [
        ({"account": "210987654321"}, f"these credentials are for {ACCOUNT}"),
        ({"region": "eu-west-1"}, "Set AWS_REGION=eu-west-1"),
        ({"ci": "ture"}, "Write -c ci=true"),
        ({"ci": "true"}, "'github_repository' is needed"),
    ],
)
def test_the_wrong_place_is_refused(run_app, context, reason):
    with pytest.raises(SagetextError, match=reason):
        run_app(context, ACCOUNT)


@pytest.mark.slow
def test_the_ci_stack_stands_alone_and_passes_both_checkers(run_app, cfn_lint):
    settings = {"github_repository": "owner/repository", "github_branch": "trunk"}
    synthesis = run_app({"ci": "true", "kms_key": KEY_ARN} | settings)
    assert "ref:refs/heads/trunk" in json.dumps(synthesis["Ci"].all("IAM::Role"))
    assert KEY_ARN in synthesis["Ci"].allowed("kms:Decrypt")
    assert list(synthesis.templates) == ["demo-gpt2-Ci"]
    assert cfn_lint(synthesis) == []
    assert synthesis.nag() == []


def test_a_pin_takes_the_place_of_the_warning(synthesize, run_app, capsys):
    assert any("is not pinned" in warning for warning in synthesize(**SERVERLESS).warnings)
    pin = {"sagetext:model:distilbert/distilgpt2": "a" * 40}
    synthesis = run_app(UNPINNED | pin | {"expires_after": "never"})
    assert synthesis["Endpoint"].output("Model") == f"distilbert/distilgpt2@{'a' * 40}"
    assert synthesis.warnings == []
    assert "up to $40.88 a month" in capsys.readouterr().err


def test_an_adapters_base_is_pinned_too_and_changes_the_image(synthesize):
    settings = {"model": f"owner/adapter@{'a' * 40}", "base_model": "owner/base"}
    loose, pinned = (
        synthesize(**settings),
        synthesize(**settings, **{"sagetext:model:owner/base": "b" * 40}),
    )
    assert any("owner/base is not pinned" in warning for warning in loose.warnings)
    assert pinned.warnings == []
    assert pinned["Image"].output("ImageUri") != loose["Image"].output("ImageUri")


def test_a_handler_needs_no_model(tmp_path, synthesize):
    (tmp_path / "handler.py").write_text("class Echo:\n    def predict(self, input): ...\n")
    synthesis = synthesize(model="none", handler=f"{tmp_path / 'handler.py'}:Echo")
    assert synthesis["Endpoint"].output("Model") == "none"
    assert synthesis.warnings == []


def test_a_model_too_large_for_the_instance_is_refused(tmp_path, synthesize):
    folder = blank_gpt2(tmp_path / "xl", width=1600, layers=48)
    with pytest.raises(SagetextError, match=r"1,557,611,200 parameters.*ml\.r5\.large"):
        synthesize(model=folder)


def test_a_folder_with_no_tokenizer_is_refused(tmp_path, synthesize):
    folder = blank_gpt2(tmp_path / "model", width=8, layers=1)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(SagetextError, match="tokenizer"):
        synthesize(model=folder)


def test_new_weights_make_a_new_model_behind_the_same_url(tmp_path, synthesize):
    # CloudFormation would look up a secret for this name, if it reached a template as it is.
    folder = blank_gpt2(tmp_path / "my {{resolve}} model", width=8, layers=1)
    ours, starter = synthesize(model=folder), synthesize()

    def image(synthesis):
        return flatten(synthesis["Endpoint"].one("SageMaker::Model")["PrimaryContainer"]["Image"])

    assert image(ours) != image(starter)
    assert ours["Endpoint"]["Resources"].keys() == starter["Endpoint"]["Resources"].keys()
    assert ours["Api"] == starter["Api"]
    assert "{{" not in json.dumps(ours.templates)
