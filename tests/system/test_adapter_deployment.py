"""A LoRA adapter, as an uncompressed training job leaves it in S3, deployed in the emulator."""

import json

import torch
import transformers

from tests.emulator.deployment import Deployment, dog_by_transformers
from tests.fixtures.hub import DOG_PROMPT, DOG_TOKENS
from tests.fixtures.models import edit_json, make_adapter, make_small


def test_the_build_merges_it_and_it_answers_as_in_peft(cloud, tmp_path):
    base = make_small(tmp_path / "base")
    unmerged = make_adapter(tmp_path / "adapter", base, lora_alpha=32, added_tokens=["<sep>"])
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path="/opt/ml/base")
    s3 = cloud.client("s3")
    s3.create_bucket(Bucket="adapters")
    for path in (tmp_path / "adapter").iterdir():
        s3.upload_file(path, "adapters", f"job/output/model/{path.name}")
    model = "s3://adapters/job/output/model/"
    app = Deployment(cloud, tmp_path / "app", name="lora", model=model, base_model=base)
    app.sagetext("deploy", "--yes", "--skip-check", "--no-wait")
    assert f"sagetext:model:{model}" in json.loads((app.folder / "cdk.context.json").read_bytes())

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")
    prompt = tokenizer(DOG_PROMPT, return_tensors="pt")
    with torch.no_grad():
        (ids,) = unmerged.generate(**prompt, max_new_tokens=DOG_TOKENS, do_sample=False)
    expected = tokenizer.decode(ids[prompt.input_ids.shape[1] :], skip_special_tokens=True)
    assert app.caller()().json()["output"] == [expected] != [dog_by_transformers(base)]
    verified = app.sagetext("verify", "--url", app.url, "--api-key", app.key, "--json")
    report = json.loads(verified.stdout)
    assert report["passed"] and report["weights"]["local"] == report["weights"]["deployed"]
