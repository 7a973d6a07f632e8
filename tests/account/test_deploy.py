import json
import sys
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from sagetext.account.aws.cdk import cdk_command
from sagetext.contract.errors import SagetextError
from sagetext.models.sources.hub import HubUnreachableError
from tests.account.aws import ACCOUNT, DENIED, NAME, THROTTLED

PIN = "sagetext:model:acme/writer"


@pytest.fixture
def key(account, stage):
    """The stand-in CDK makes nothing, so the stacks are there already."""
    account.bootstrap()
    return account.deployment(url=stage.url)


def cdk_runs(app):
    path = app / "cdk-runs"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def test_it_deploys_waits_out_a_new_key_and_prints_the_curl_command(
    sagetext, app, key, stage, in_tokyo
):
    stage.statuses[:] = [403, 403, 503, 200]
    persona = 'persona=i say "$(hi)" & bye'
    ran = sagetext("deploy", "-c", persona)
    assert ran.status == 0
    (run,) = cdk_runs(app)
    assert run["words"][:2] == ["deploy", "--all"] and run["words"][-2:] == ["--context", persona]
    assert [request.headers["x-api-key"] for request in stage.requests] == [key] * 4
    assert stage.requests[-1].url.path == "/stage/gettext"
    assert f"curl {stage.url}/gettext" in ran.out and "f00d" in ran.out
    assert "JST (in 1d)" in ran.out
    assert key not in ran.out + ran.err
    assert "the CDK's own output" in ran.err and "CDK" not in ran.out
    assert ran.err.index("Estimated cost") < ran.err.index("the CDK's own output")


def test_the_real_proxy_and_server_take_its_request(sagetext, account, stage_url):
    account.bootstrap()
    account.deployment(url=stage_url)
    reply = httpx.post(f"{stage_url}/gettext", json={"input": "Hi", "length": 1}, timeout=120)
    assert sagetext("deploy", "--json").json["weights"] == reply.headers["x-sagetext-weights"]


def test_a_deploy_with_no_change_restarts_the_clock(sagetext, account, key):
    def age(reply, _):
        for stack in reply["Stacks"]:
            stack["CreationTime"] -= timedelta(hours=23)

    def left(*words):
        expiry = datetime.fromisoformat(sagetext(*words, "--json").json["expires_at"])
        return round((expiry - datetime.now(UTC)) / timedelta(hours=1))

    account.amend("DescribeStacks", age)
    assert left("status") == 1
    assert left("deploy", "--no-wait") == 24


def test_a_clock_that_cannot_be_restarted_is_reported(sagetext, account, key):
    account.scripts["PutParameter"] = DENIED
    ran = sagetext("deploy", "--no-wait")
    assert ran.status == 0 and "The expiry still counts from" in ran.err


def test_a_failed_check_stops_it_before_anything_changes(sagetext, app, account, key):
    ran = sagetext("deploy", "-c", "instance_type=ml.m5.large")
    assert ran.status == 1 and "ml.m5.large for endpoint usage" in ran.err
    assert not cdk_runs(app) and not account.called("PutParameter")
    assert sagetext("deploy", "-c", "instance_type=ml.m5.large", "--skip-check").status == 0


@pytest.mark.parametrize("operation", ["ListServiceQuotas", "ListEndpoints", "DescribeStacks"])
def test_a_throttled_check_stops_it(sagetext, app, account, key, operation):
    account.scripts[operation] = THROTTLED
    ran = sagetext("deploy")
    assert ran.status == 1 and "Try again in a minute, or pass --skip-check" in ran.err
    assert not cdk_runs(app)
    sagetext("deploy", "--skip-check")
    assert cdk_runs(app)


def test_the_stack_of_a_deleted_endpoint_is_replaced_unless_it_is_protected(sagetext, app, account):
    account.bootstrap()
    account.deployment(EnableTerminationProtection=True)
    account.client("sagemaker").delete_endpoint(EndpointName=f"{NAME}-endpoint")
    ran = sagetext("deploy", "--no-wait")
    assert ran.status == 1 and "--no-enable-termination-protection" in ran.err
    assert f"{NAME}-Endpoint" in account.stacks() and not cdk_runs(app)

    account.amend(
        "DescribeStacks",
        lambda reply, _: reply["Stacks"][0].update(EnableTerminationProtection=False),
    )
    account.scripts["DeleteStack"] = DENIED
    assert sagetext("deploy", "--no-wait").status == 1
    assert account.called("DeleteStack") and not cdk_runs(app)


def test_a_check_that_is_denied_does_not_stop_it(sagetext, account, key):
    account.scripts["ListServiceQuotas"] = DENIED
    ran = sagetext("deploy")
    assert ran.status == 0 and "unknown  quota" in ran.err


def test_it_bootstraps_only_with_consent(sagetext, app, account, stage):
    account.deployment(url=stage.url, region="eu-west-1")
    words = ("deploy", "--region", "eu-west-1")
    ran = sagetext(*words)
    assert ran.status == 1 and "Pass --yes" in ran.err
    assert sagetext(*words, answer="n").status == 1
    assert not cdk_runs(app)
    assert sagetext(*words, answer="y").status == 0
    first, second = cdk_runs(app)
    assert first["words"][:2] == ["bootstrap", f"aws://{ACCOUNT}/eu-west-1"]
    assert (second["words"][0], second["region"]) == ("deploy", "eu-west-1")


def test_a_profile_reaches_the_cdk_and_the_curl_command(sagetext, app, key, monkeypatch):
    (app / "credentials").write_text("[my team]\naws_access_key_id=a\naws_secret_access_key=b\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(app / "credentials"))
    ran = sagetext("deploy", "--profile", "my team")
    assert cdk_runs(app)[0]["words"][-2:] == ["--profile", "my team"]
    assert "$(aws --profile 'my team' apigateway" in ran.out


def test_the_pin_is_recorded_moved_and_kept(sagetext, app, key, hub):
    context = app / "cdk.context.json"
    context.write_text('{"vpc": {"id": 1}}', encoding="utf-8-sig")

    def pin(*words):
        assert sagetext("deploy", "-c", "model=acme/writer", "--no-wait", *words).status == 0
        return json.loads(context.read_text())[PIN]

    assert pin("--keep-pin") == "a" * 40
    hub["acme/writer"] = "b" * 40
    assert pin("--keep-pin") == "a" * 40
    assert pin() == "b" * 40
    hub["acme/writer"] = HubUnreachableError("Cannot reach the Hub.")
    assert pin() == "b" * 40
    assert json.loads(context.read_text())["vpc"] == {"id": 1}


def test_a_pin_is_written_through_a_link_and_keeps_the_files_mode(sagetext, app, key):
    shared = app / "shared.json"
    shared.write_text("{}")
    shared.chmod(0o640)
    (app / "cdk.context.json").symlink_to(shared)
    assert sagetext("deploy", "--no-wait", "-c", "model=acme/writer").status == 0
    assert "a" * 40 in shared.read_text()
    assert shared.stat().st_mode & 0o777 == 0o640


def test_an_s3_model_is_pinned_and_a_broken_context_file_is_not_overwritten(
    sagetext, app, account, key
):
    (version,) = account.upload("model.tar.gz", bucket="models")
    words = ("deploy", "-c", "model=s3://models/model.tar.gz", "--no-wait")
    context = app / "cdk.context.json"
    context.write_text("<<<<<<< HEAD")
    assert "is not valid JSON" in sagetext(*words).err
    assert context.read_text() == "<<<<<<< HEAD"
    context.unlink()
    sagetext(*words)
    assert json.loads(context.read_text()) == {"sagetext:model:s3://models/model.tar.gz": version}


def test_an_image_whose_tag_has_moved_is_copied_again(sagetext, app, account, key, new_app):
    from sagetext.settings.file import load_settings
    from stacks.deployment import add_deployment
    from tests.fixtures.synthesis import read_assembly

    repository = f"{ACCOUNT}.dkr.ecr.eu-west-1.amazonaws.com/team/writer"
    image = {"image": f"{repository}:latest"}
    jobs = []
    for digest in (f"sha256:{letter * 64}" for letter in "ab"):
        account.scripts["DescribeImages"] = {"imageDetails": [{"imageDigest": digest}]}
        ran = sagetext("deploy", "--no-wait", "-c", f"image={image['image']}")
        assert ran.status == 0 and f"to {digest}" in ran.err
        cdk_app = new_app()
        add_deployment(cdk_app, load_settings(app / "sagetext.toml", image))
        jobs.append(read_assembly(cdk_app)["Image"].one("Custom::SagetextJob"))
        assert jobs[-1]["Source"] == f"{repository}@{digest}"
    assert jobs[0]["Name"] != jobs[1]["Name"]


def test_a_failure_of_the_cdk_is_a_failure(sagetext, app, key, stage):
    (app / "cdk-fails").touch()
    ran = sagetext("deploy")
    assert ran.status == 1 and "`cdk deploy` failed" in ran.err
    assert not ran.out and not stage.requests


@pytest.mark.parametrize("status", [400, 403, 503])
def test_a_url_that_never_answers_is_a_failure(sagetext, key, stage, status):
    stage.statuses[:] = [status]
    ran = sagetext("deploy")
    assert ran.status == 1 and "deployed, and billing" in ran.err and f"Said {status}." in ran.err
    assert (len(stage.requests) == 1) == (status == 400)


@pytest.mark.parametrize(
    ("setting", "statuses", "paths"),
    [
        ("task=text-classification", [200], ["predict"]),
        ("handler=mine.py:Model", [200], ["health"]),
        ("existing_endpoint=theirs", [400, 200], ["gettext", "health"]),
    ],
)
def test_the_request_suits_what_is_deployed(sagetext, account, stage, setting, statuses, paths):
    account.bootstrap()
    account.deployment()
    account.endpoint("theirs")
    stage.statuses[:] = statuses
    assert sagetext("deploy", "-c", setting, "--url", stage.url).status == 0
    assert [request.url.path for request in stage.requests] == [f"/stage/{p}" for p in paths]


def test_it_needs_an_app(sagetext, app, account):
    assert "`cdk deploy -c ci=true`" in sagetext("deploy", "-c", "ci=true").err
    (app / "cdk.json").unlink()
    assert "sagetext init" in sagetext("deploy", "-c", f"name={NAME}").err
    assert not account.calls


@pytest.mark.skipif(sys.platform == "win32", reason="it makes programs by their mode")
def test_the_cdk_is_the_apps_own_else_on_the_path_else_pinned_through_npx(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(name):
        (tmp_path / name).touch(0o755)
        return str(tmp_path / name)

    with pytest.raises(SagetextError, match="Install Node"):
        cdk_command(tmp_path)
    node = install("node")
    with pytest.raises(SagetextError, match="npm install"):
        cdk_command(tmp_path)
    (tmp_path / "package.json").write_text('{"devDependencies": {"aws-cdk": "2.1.0"}}')
    assert [install("npx"), "--yes", "--package", "aws-cdk@2.1.0", "cdk"] == cdk_command(tmp_path)
    assert [install("cdk")] == cdk_command(tmp_path)
    (tmp_path / "node_modules/aws-cdk/bin").mkdir(parents=True)
    assert [node, install("node_modules/aws-cdk/bin/cdk")] == cdk_command(tmp_path)
