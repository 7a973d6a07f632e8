"""The settings that each model has for itself: its weights, engine, hosting and image."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from sagetext.catalog.hosting import Hosting, hosting_for
from sagetext.settings.generation import GenerationSettings
from sagetext.settings.values import (
    Arn,
    Count,
    CountFromZero,
    Image,
    Lower,
    Percentage,
    Sentences,
    Words,
    matching,
)

STARTER_MODEL = "openai-community/gpt2@607a30d783dfa663caf39e06633721c8d4cfcd7e"
Backend = Literal["sagetext", "marketplace", "huggingface", "torchserve", "triton", "vllm"]
Task = Literal["text-generation", "text-classification", "embedding", "rerank"]
InstanceType = Annotated[
    str,
    Lower,
    matching(r"serverless|ml\.[a-z0-9-]+\.[a-z0-9]+", "a type such as ml.m5.large, or serverless"),
]
SageMakerName = Annotated[
    str, matching(r"(?=.{1,63}$)[A-Za-z0-9](-*[A-Za-z0-9])*", "its name in SageMaker, not its ARN")
]


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, str_strip_whitespace=True, use_attribute_docstrings=True
    )


class ModelKeys(Table):
    model: Annotated[str, Field(min_length=1)] = STARTER_MODEL
    """A Hub id, a folder, an archive, a GGUF or `.nemo` file, or an `s3://` address. It may be a
    LoRA adapter. `none` serves a `handler` alone."""
    base_model: Annotated[str, Field(min_length=1)] | None = None
    """A LoRA adapter's base, in any form that `model` takes. Set it where `adapter_config.json`
    names a path that is gone, or no revision."""
    hub_token_secret: Annotated[str, matching(r"[\w/+=.@:-]+", "a secret's name")] | None = None
    """The Secrets Manager secret that holds a token for a private Hub model."""
    backend: Annotated[Backend, Lower] = "sagetext"
    """The model server: `sagetext`, `marketplace`, `huggingface`, `torchserve`, `triton` or
    `vllm`."""
    precision: Annotated[Literal["exact", "fast", "small"], Lower] = "exact"
    """`exact` gives the tokens of transformers in fp32. `fast` is 8-bit on a CPU and half precision
    on a GPU. `small` is 4-bit, on a CPU."""
    draft_model: Annotated[str, Field(min_length=1)] | None = None
    """A smaller model with the same vocabulary, in any form that `model` takes, for speculative
    decoding. It changes no text."""
    task: Annotated[Task, Lower] = "text-generation"
    """`text-generation`, `embedding`, `rerank`, or `text-classification`, which is served at
    `/predict`."""
    persona: Sentences = ()
    """The default persona for `/chat`, as a list of sentences. 1,024 bytes at most as JSON. An
    empty string is no persona."""
    generation: GenerationSettings = GenerationSettings()
    """Defaults for requests, in transformers' names. They win over those that the model was saved
    with. 1,024 bytes at most as JSON."""
    saved_defaults: bool = True
    """Apply the defaults in the model's `generation_config.json`. `false` gives the routes' own."""
    handler: (
        Annotated[str, matching(r"[^\n]+\.py:[A-Za-z_]\w*", "the form file.py:Class")] | None
    ) = None
    """Your own class, as `file.py:Class`, served at `/predict`."""
    handler_requirements: str | None = None
    """The handler's pip requirements file."""
    handler_files: Words = ()
    """Files and folders that the handler needs."""
    handler_models: Words = ()
    """Hub models that the handler loads."""
    model_package: Arn | None = None
    """For `marketplace`: the ARN of a model package."""
    triton_model: (
        Annotated[str, matching(r"\w[\w.-]{0,63}", "a model's folder in the Triton repository")]
        | None
    ) = None
    """For `triton`: the model to serve from a Triton repository of your own."""
    existing_endpoint: SageMakerName | None = None
    """Put the API in front of this endpoint, which sagetext never changes or deletes. `backend`
    names its protocol. Set `instance_type = "serverless"` if it is serverless."""
    existing_component: SageMakerName | None = None
    """The inference component to call on `existing_endpoint`."""

    max_batch_size: Count | None = None
    """The most sequences that are generated at once."""
    max_queue: Count | None = None
    """The most sequences that may wait in the queue. Past it, callers get 429."""
    max_prompt_tokens: Count | None = None
    """The longest prompt, in tokens."""
    max_new_tokens: Count | None = None
    """The longest output, in tokens."""
    threads: Count | None = None
    """CPU threads for the model."""

    instance_type: InstanceType = "ml.t2.medium"
    """A SageMaker hosting type, or `serverless`."""
    fallback_instance_type: InstanceType | None = None
    """The type that SageMaker starts where it has no capacity for `instance_type`."""
    min_instances: CountFromZero = 1
    """The fewest instances. 0 scales to zero."""
    max_instances: Count = 1
    """The most instances. A value above `min_instances` turns autoscaling on."""
    target_concurrency: Count = 8
    """The autoscaling target: concurrent requests on each instance."""
    serverless_memory: Count = 3072
    """A serverless endpoint's memory in MB: 1024 to 6144, in steps of 1024."""
    serverless_concurrency: Count = 2
    """Requests that a serverless endpoint runs at once: 1 to 200."""
    component_memory: Annotated[Count, Field(ge=128)] | None = None
    """MB that a copy of the model reserves where `min_instances` is 0, by default 1024. It is a
    reservation, not a limit."""
    inference_ami_version: (
        Annotated[str, Lower, matching(r"al\d+-ami-[a-z0-9-]+", "one of SageMaker's AMI versions")]
        | None
    ) = None
    """SageMaker's machine image. A GPU type gets the one whose driver runs CUDA 13."""
    rollback_on_alarm: bool = False
    """Watch each update of the endpoint, and roll it back if the new instances fail requests."""

    image: Image = "codebuild"
    """Where the image comes from: `codebuild`, `docker` to build on your machine, or the URI of an
    ECR image."""
    build_size: Annotated[
        Literal["auto", "small", "medium", "large", "xlarge", "2xlarge"], Lower
    ] = "auto"
    """CodeBuild's compute size: `auto`, `small`, `medium`, `large`, `xlarge` or `2xlarge`. `auto`
    is the smallest that the model needs."""
    # With only one, a new build would delete the image that the endpoint still runs.
    keep_images: Annotated[Count, Field(ge=2)] = 5
    """How many of the newest images are kept. At least 2."""

    @property
    def hosting(self) -> Hosting:
        return hosting_for(
            self.instance_type,
            min_instances=self.min_instances,
            max_instances=self.max_instances,
            target_concurrency=self.target_concurrency,
            reserved_mb=self.component_memory,
            memory_mb=self.serverless_memory,
            concurrency=self.serverless_concurrency,
            fallback_type=self.fallback_instance_type,
        )


# A further model never inherits these, which say which weights it has.
OWN_KEYS = frozenset(
    {
        "model",
        "base_model",
        "draft_model",
        "model_package",
        "triton_model",
        "existing_endpoint",
        "existing_component",
    }
)
# Only our own server reads these.
ENGINE_SETTINGS = frozenset(
    {"persona", "max_batch_size", "max_queue", "max_prompt_tokens", "max_new_tokens", "threads"}
)
HANDLER_KEYS = ("handler", "handler_requirements", "handler_files", "handler_models")
# A further model inherits only these where its backend is another.
HOSTING_KEYS = frozenset(
    {
        *("instance_type", "fallback_instance_type"),
        *("min_instances", "max_instances", "target_concurrency"),
        *("serverless_memory", "serverless_concurrency", "component_memory", "rollback_on_alarm"),
    }
)


class ModelSettings(ModelKeys):
    """A further model behind the same URL."""

    traffic: Percentage = 0
    """Its percentage of the requests that choose no model. The main model has the rest."""
    endpoint: Annotated[str, Lower] | None = None
    """Run on the endpoint of this other model, such as `main`, and get no instance. A LoRA adapter
    of that model also shares its weights and its batch."""

    @model_validator(mode="before")
    @classmethod
    def _cleared(cls, values: Any) -> Any:
        """TOML has no null, so an empty string drops an optional setting that is inherited."""
        if not isinstance(values, dict):
            return values
        optional = {key for key, field in cls.model_fields.items() if field.default is None}
        return {k: None if value == "" and k in optional else value for k, value in values.items()}
