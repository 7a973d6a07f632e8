"""One user's app, deployed to the emulator by the commands that the user would type."""

import json
import re
import shutil
import sys

import httpx

from sagetext.lifecycle.names import DEFAULT_KEY, Names, Output, key_id_output
from sagetext.starter.create import create_app
from tests.emulator import registry
from tests.fixtures.hub import DOG_PROMPT, DOG_TOKENS
from tests.fixtures.synthesis import Template
from tests.infra.updates import released_templates

DOG_REQUEST = {"input": DOG_PROMPT, "length": DOG_TOKENS, "temperature": 0}


def dog_by_transformers(folder):
    """The right output for DOG_REQUEST."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(DOG_PROMPT, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    (ids,) = model.generate(**prompt, max_new_tokens=DOG_TOKENS, do_sample=False)
    return tokenizer.decode(ids[prompt.input_ids.shape[1] :], skip_special_tokens=True)


class Deployment:
    """The starter app in `folder`. `settings` override its own, and may be changed later."""

    def __init__(self, cloud, folder, **settings):
        self.cloud = cloud
        self.folder = folder
        self.settings = settings
        self.names = Names(settings.get("name", "demo-gpt2"))
        self._variables = {"SAGETEXT_PYTHON": str(cloud.warm_python)}
        create_app(folder)

    def run_app_py(self):
        """From now on, each synthesis is the app's own script in a new process, as a user's is."""
        self._variables = {}

    @property
    def _context(self):
        return [f"--context={key}={value}" for key, value in self.settings.items()]

    def cdk(self, *arguments, **options):
        return self.cloud.cdk(self.folder, *arguments, *self._context, **self._variables | options)

    def sagetext(self, *arguments, **options):
        command = [sys.executable, "-m", "sagetext", *arguments, *self._context]
        return self.cloud.run(command, self.folder, **self._variables | options)

    def deploy(self, **options):
        return self.cdk("deploy", "--all", "--require-approval=never", **options)

    def deploy_again(self):
        """From the last assembly, which spares a synthesis."""
        return self.cdk("deploy", "--all", "--require-approval=never", "--app=cdk.out")

    def deploy_as_released(self):
        """The released templates, with today's assets standing in. It leaves today's in cdk.out."""
        self.cdk("synth", "--quiet")
        assembly = shutil.copytree(self.folder / "cdk.out", self.folder / "released.out")
        image = Template(json.loads((assembly / "demo-gpt2-Image.template.json").read_text()))
        digest = "[0-9a-f]{64}"
        hashes = {
            "FUNCTIONS_HASH": re.search(digest, str(image.one("Lambda::Function")["Code"]))[0],
            "SOURCE_HASH": re.search(digest, str(image.one("CodeBuild::Project")["Source"]))[0],
            "WEIGHTS_HASH": re.search(rf"({digest})\.safetensors", str(image))[1],
            "IMAGE_HASH": image.one("Custom::SagetextJob")["Name"],
        }
        # Each template is uploaded under its own hash, which the released one must not take.
        for stack, template in released_templates(hashes).items():
            (assembly / f"{stack}.template.json").write_text(json.dumps(template))
            assets = json.loads((assembly / f"{stack}.assets.json").read_text())["files"]
            (own,) = (k for k, a in assets.items() if a["source"]["path"].endswith("template.json"))
            for listing in (assembly / "manifest.json", assembly / f"{stack}.assets.json"):
                listing.write_text(listing.read_text().replace(own, own[::-1]))
        return self.cdk("deploy", "--all", "--require-approval=never", "--app=released.out")

    def build(self, **options):
        """Deploys the image stack alone."""
        stack = self.names.image_stack
        return self.cdk("deploy", "--exclusively", stack, "--require-approval=never", **options)

    def build_failure(self):
        """The CDK's error, on one line: it wraps the text, and under CI=true prints no other."""
        return " ".join(self.build(status=1).stderr.split())

    def status(self):
        return json.loads(self.sagetext("status", "--json", "--show-key").stdout)

    @property
    def image_uri(self):
        return self.cloud.outputs(self.names.image_stack)["ImageUri"]

    @property
    def manifest(self):
        return registry.pull(self.cloud.client("ecr"), *registry.place(self.image_uri))

    @property
    def image(self):
        """What the engine's `run` takes."""
        return self.manifest["config"]["digest"]

    @property
    def has_endpoint(self):
        return self.names.endpoint_stack in self.cloud.stacks()

    @property
    def url(self):
        """The emulator's address for the stage. The stack's own is at amazonaws.com."""
        return self.cloud.reach(self.cloud.outputs(self.names.api_stack)[Output.URL])

    @property
    def key(self):
        key_id = self.cloud.outputs(self.names.api_stack)[key_id_output(DEFAULT_KEY)]
        return self.cloud.client("apigateway").get_api_key(apiKey=key_id, includeValue=True)[
            "value"
        ]

    def caller(self, route="gettext"):
        """Keeps today's URL and key, as a user's program does."""
        url, headers = f"{self.url}/{route}", {"x-api-key": self.key}
        return lambda body=DOG_REQUEST: httpx.post(url, json=body, headers=headers, timeout=120)
