"""Longer stories in the emulator, through the real CDK CLI, with small models."""

import json
import os
import shutil
from datetime import timedelta

import httpx

from tests.emulator import registry
from tests.emulator.deployment import Deployment, dog_by_transformers
from tests.fixtures.models import edit_weights, make_small, pack
from tests.fixtures.server import wait_for

HOUR = timedelta(hours=1)


def small_app(cloud, folder, name, **settings):
    make_small(folder / name / "model")
    return Deployment(cloud, folder / name, name=name, model="./model", **settings)


def test_a_warm_synthesis_is_that_of_app_py(cloud, tmp_path):
    app = small_app(cloud, tmp_path, "warm")

    def templates():
        app.cdk("synth", "--quiet")
        return {path.name: path.read_text() for path in app.folder.glob("cdk.out/*.template.json")}

    first, bias = templates(), "transformer.ln_f.bias"
    edit_weights(app.folder / "model", lambda weights: weights | {bias: weights[bias] + 2})
    second = templates()
    shutil.rmtree(app.folder / "cdk.out")
    app.run_app_py()
    assert first != second == templates()


def test_each_kind_of_teardown_spares_a_neighbour_and_the_next_deploy_works(cloud, tmp_path):
    neighbour = small_app(cloud, tmp_path, "shop-2", idle_after="1h")
    neighbour.deploy()
    call_neighbour = neighbour.caller()
    with_neighbour_alone = cloud.inventory()
    shop = small_app(cloud, tmp_path, "shop", idle_after="1h", expires_after="never")
    shop.deploy()
    call = shop.caller()
    expected = [dog_by_transformers(shop.folder / "model")]

    cloud.pass_time(2 * HOUR)
    shop.sagetext("teardown", "--postpone", "4h")
    assert call_neighbour().json()["output"] == expected
    assert cloud.fire_schedules("shop", "shop-2") == ["not_due", "not_due"]
    cloud.pass_time(5 * HOUR)
    assert call_neighbour().status_code == 200
    assert cloud.fire_schedules("shop", "shop-2") == ["deleting", "not_due"]
    wait_for(lambda: not shop.has_endpoint, "the endpoint stack to go")
    assert call().status_code == 503
    assert shop.status()["last_teardown"]["reason"] == "idle"
    shop.deploy_again()
    assert call().json()["output"] == expected

    shop.sagetext("teardown", "--yes")
    assert call().status_code == 503
    shop.deploy_again()
    assert call().json()["output"] == expected

    # It leaves the logs that no stack owns, which must not be in the next deploy's way.
    shutil.rmtree(shop.folder / "model")
    shutil.copytree(shop.folder / "cdk.out", tmp_path / "kept")
    shop.cdk("destroy", "--all", "--force")
    assert set(cloud.stacks()) == with_neighbour_alone["stacks"]
    shutil.rmtree(shop.folder / "cdk.out")
    shutil.copytree(tmp_path / "kept", shop.folder / "cdk.out")
    shop.deploy_again()
    assert shop.caller()().json()["output"] == expected

    for _ in range(2):
        shop.sagetext("teardown", "--all", "--yes")
        assert cloud.inventory() == with_neighbour_alone
    shop.deploy_again()
    assert shop.caller()().json()["output"] == expected
    assert call_neighbour().json()["output"] == expected


def test_a_released_deployment_upgrades_with_its_url_and_key(cloud, tmp_path):
    # An upgrade keeps the app's settings, and the released starter's had this.
    app = small_app(cloud, tmp_path, "demo-gpt2", auth="key")
    expected = [dog_by_transformers(app.folder / "model")]
    app.deploy_as_released()
    url, key, call = app.url, app.key, app.caller()
    api_id, gateway = url.split("/")[-2], cloud.client("apigateway")
    assert len(gateway.get_resources(restApiId=api_id, limit=500)["items"]) > 20
    assert call().json()["output"] == expected

    app.settings["auth"] = "none"
    refusal = app.sagetext("check", status=1).stdout
    app.settings["auth"] = "key"
    assert "Deploy once with those three as they were" in " ".join(refusal.split())
    app.deploy_again()
    assert (app.url, app.key) == (url, key)
    assert len(gateway.get_resources(restApiId=api_id, limit=500)["items"]) == 3
    assert call().json()["output"] == expected
    assert httpx.post(f"{url}/gettext", json={}).status_code == 403
    assert "/gettext" in app.caller("v1/nothing")().json()["error"]["message"]
    app.sagetext("teardown", "--all", "--yes")


def test_a_changed_weight_changes_the_answer_behind_the_same_url(cloud, tmp_path):
    app = small_app(cloud, tmp_path, "tuned")
    model = app.folder / "model"
    original = shutil.copyfile(model / "model.safetensors", tmp_path / "original")
    app.deploy()
    call = app.caller()
    before = call()
    assert before.json()["output"] == [dog_by_transformers(model)]

    bias = "transformer.ln_f.bias"
    edit_weights(model, lambda weights: weights | {bias: weights[bias] + 2})
    app.sagetext("deploy", "--yes", "--skip-check", "--url", app.url)
    after = call()
    assert after.json()["output"] == [dog_by_transformers(model)] != before.json()["output"]
    assert after.headers["x-sagetext-weights"] != before.headers["x-sagetext-weights"]
    left = cloud.inventory()
    assert len(left["list_models"]) == len(left["list_endpoints"])

    builds = len(cloud.codebuild.logs)
    shutil.copyfile(original, model / "model.safetensors")
    app.deploy()
    assert call().json()["output"] == before.json()["output"]
    assert len(cloud.codebuild.logs) == builds


def test_a_failed_first_build_says_why_keeps_its_log_and_can_be_repaired(cloud, tmp_path):
    s3 = cloud.client("s3")
    s3.create_bucket(Bucket="training")
    app = Deployment(cloud, tmp_path, name="trained", model="s3://training/job 1/model.tar.gz")
    assert "Cannot read s3://training/job 1/model.tar.gz" in app.build_failure()
    kept = cloud.client("logs").filter_log_events(logGroupName="/sagetext/trained/image-build")
    assert any("Cannot read" in event["message"] for event in kept["events"])

    model = make_small(tmp_path / "model")
    pack(model, tmp_path / "model.tar.gz")
    s3.upload_file(tmp_path / "model.tar.gz", "training", "job 1/model.tar.gz")
    app.deploy_again()
    assert app.caller()().json()["output"] == [dog_by_transformers(model)]


def test_prod_keeps_the_very_image_that_docker_built_for_dev(cloud, tmp_path):
    builds = len(cloud.codebuild.logs)
    dev = small_app(cloud, tmp_path, "dev", image="docker")
    dev.build()
    verified = dev.manifest
    assert verified["mediaType"] == registry.DOCKER

    prod = Deployment(cloud, tmp_path / "prod", name="prod", image=dev.image_uri)
    prod.build()
    assert prod.manifest == verified
    dev.sagetext("teardown", "--all", "--yes")
    prod.settings["keep_images"] = 2
    prod.deploy()
    assert prod.caller()().json()["output"] == [dog_by_transformers(dev.folder / "model")]
    assert len(cloud.codebuild.logs) == builds


def test_weights_of_over_a_gibibyte_are_published_once_and_reach_the_build(cloud, tmp_path):
    app = small_app(cloud, tmp_path, "large")
    weights = app.folder / "model" / "model.safetensors"
    add_unused_tensor(weights, int(1.1 * 2**30))
    app.build()
    assert "as inputs/model/model.safetensors" in cloud.codebuild.logs[-1]

    def uploads():
        bucket = cloud.outputs("CDKToolkit")["BucketName"]
        listed = cloud.client("s3").list_objects_v2(Bucket=bucket)["Contents"]
        return [entry for entry in listed if entry["Size"] > 2**30]

    (upload,) = uploads()
    assert upload["Size"] == weights.stat().st_size
    os.utime(weights)
    app.settings["keep_images"] = 2
    app.build()
    assert uploads() == [upload]


def add_unused_tensor(path, size):
    """A head that serving ignores, as a hole in the file, so that it costs no time to write."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    data, count = content[end:], size // 4
    place = [len(data), len(data) + 4 * count]
    extra = {"dtype": "F32", "shape": [1, count], "data_offsets": place}
    header = json.loads(content[8:end]) | {"multiple_choice_head.summary.weight": extra}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + data)
        file.truncate(file.tell() + 4 * count)
