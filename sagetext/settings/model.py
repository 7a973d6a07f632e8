"""The settings model. `settings_file` fills it from `sagetext.toml`."""

import json
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PrivateAttr, model_validator

from sagetext.catalog.instances import Instance
from sagetext.contract.deadlines import BUFFERED_GATEWAY_LIMIT
from sagetext.contract.variables import ServerVariable
from sagetext.lifecycle.names import DEFAULT_KEY, Names
from sagetext.settings.values import (
    Account,
    Arn,
    Count,
    CountFromZero,
    Image,
    InstanceType,
    KeyArn,
    LayerArn,
    Lifetime,
    Lower,
    Name,
    Origin,
    PathWord,
    Rate,
    Region,
    RetentionDays,
    Tags,
    Timeout,
    Words,
    free_resource,
    matching,
    split_words,
    typed_on_command_line,
)

STARTER_MODEL = "openai-community/gpt2@607a30d783dfa663caf39e06633721c8d4cfcd7e"
# SageMaker's limit on one environment variable.
_MAX_PERSONA_BYTES = 1024

Backend = Literal["sagetext", "marketplace", "huggingface", "torchserve", "triton", "vllm"]
SageMakerName = Annotated[
    str, matching(r"(?=.{1,63}$)[A-Za-z0-9](-*[A-Za-z0-9])*", "its name in SageMaker, not its ARN")
]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)


class KeySettings(_Table):
    """One named API key."""

    rate: Rate | None = None
    daily_quota: Count | None = None
    # A key's value cannot be changed, so raising this replaces the key.
    version: Count = 1


class Settings(_Table):
    """One deployment. docs/settings.md says what each key means."""

    name: Name = "demo-gpt2"
    account: Account | None = None
    region: Region | None = None

    model: Annotated[str, Field(min_length=1)] = STARTER_MODEL
    base_model: Annotated[str, Field(min_length=1)] | None = None
    hub_token_secret: Annotated[str, matching(r"[\w/+=.@:-]+", "a secret's name")] | None = None
    backend: Annotated[Backend, Lower] = "sagetext"
    precision: Annotated[Literal["exact", "fast"], Lower] = "exact"
    task: Annotated[Literal["text-generation", "text-classification"], Lower] = "text-generation"
    persona: Annotated[tuple[str, ...], typed_on_command_line(lambda text: [text])] = ()
    handler: (
        Annotated[str, matching(r"[^\n]+\.py:[A-Za-z_]\w*", "the form file.py:Class")] | None
    ) = None
    handler_requirements: str | None = None
    handler_files: Words = ()
    handler_models: Words = ()
    model_package: Arn | None = None
    triton_model: (
        Annotated[str, matching(r"\w[\w.-]{0,63}", "a model's folder in the Triton repository")]
        | None
    ) = None
    existing_endpoint: SageMakerName | None = None
    existing_component: SageMakerName | None = None

    max_batch_size: Count | None = None
    max_queue: Count | None = None
    max_prompt_tokens: Count | None = None
    max_new_tokens: Count | None = None
    threads: Count | None = None

    instance_type: InstanceType = "ml.t2.medium"
    min_instances: CountFromZero = 1
    max_instances: Count = 1
    target_concurrency: Count = 8
    serverless_memory: Count = 3072
    serverless_concurrency: Count = 2
    component_memory: Annotated[Count, Field(ge=128)] | None = None
    inference_ami_version: (
        Annotated[str, Lower, matching(r"al\d+-ami-[a-z0-9-]+", "one of SageMaker's AMI versions")]
        | None
    ) = None
    rollback_on_alarm: bool = False

    image: Image = "codebuild"
    build_size: Annotated[Literal["small", "medium", "large"], Lower] = "small"
    # A new image must not push out the one that the endpoint still runs.
    keep_images: Annotated[Count, Field(ge=2)] = 5

    timeout: Timeout = timedelta(seconds=29)
    streaming: bool | None = None
    web_adapter_layer: LayerArn | None = None
    auth: Annotated[Literal["key", "bearer", "iam", "none"], Lower] = "key"
    keys: Annotated[
        dict[Name, KeySettings],
        typed_on_command_line(lambda text: {name: {} for name in split_words(text)}),
        Field(min_length=1),
    ] = {DEFAULT_KEY: KeySettings()}
    rate_limit: Rate = 10
    cors_origins: Annotated[tuple[Origin, ...], typed_on_command_line(split_words)] = ()
    stage: PathWord = "stage"
    resource: Annotated[PathWord, AfterValidator(free_resource)] = "gettext"

    expires_after: Lifetime = None
    idle_after: Lifetime = None
    notify_email: (
        Annotated[str, matching(r"[\w.%+'-]+@[\w-]+(\.[\w-]+)+", "an email address")] | None
    ) = None
    termination_protection: bool = False

    monitoring: bool = True
    log_retention_days: RetentionDays = 14
    access_logs: bool = False
    create_logging_role: bool = False
    kms_key: KeyArn | None = None
    permissions_boundary: (
        Annotated[str, matching(r"[\w+=,.@:/-]+", "a policy's name or ARN")] | None
    ) = None
    tags: Tags = {}

    github_repository: (
        Annotated[str, matching(r"[\w.-]+(@\d+)?/[\w.-]+(@\d+)?", "the form owner/repository")]
        | None
    ) = None
    github_oidc_provider: Arn | None = None

    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _environment: str | None = PrivateAttr(default=None)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        for key in ("handler_requirements", "handler_files", "handler_models"):
            if getattr(self, key) and not self.handler:
                raise ValueError(f'{key} is only for a handler. Set handler = "file.py:Class".')
        if self.handler and self.task != "text-generation":
            raise ValueError("handler and task both decide what /predict does. Keep one of them.")
        for key, backend in (("model_package", "marketplace"), ("triton_model", "triton")):
            if getattr(self, key) and self.backend != backend:
                raise ValueError(f'{key} is only for backend = "{backend}". Set that too.')
        if self.existing_component and not self.existing_endpoint:
            raise ValueError("existing_component needs the existing_endpoint that hosts it.")
        if (self.existing_endpoint or "").lower() == self.names.endpoint:
            raise ValueError(
                f"existing_endpoint is {self.names.endpoint}, which this deployment would own and "
                "tear down. Choose another name for the deployment."
            )
        if (size := len(self._persona_json)) > _MAX_PERSONA_BYTES:
            raise ValueError(
                f"persona takes {size} bytes as JSON, and SageMaker allows {_MAX_PERSONA_BYTES}. "
                "Shorten it, or send personality with each request."
            )
        return self

    @property
    def folder(self) -> Path:
        """The settings file's folder, from which relative paths count."""
        return self._folder

    @property
    def environment(self) -> str | None:
        """The `[env.NAME]` table in force."""
        return self._environment

    @property
    def names(self) -> Names:
        return Names(self.name)

    @property
    def instance(self) -> Instance:
        return Instance(self.instance_type)

    @property
    def prebuilt(self) -> bool:
        """Whether `image` names an image of ours, which holds its own weights."""
        return self.backend == "sagetext" and self.image not in ("codebuild", "docker")

    @property
    def streams(self) -> bool:
        if self.streaming is None:
            return self.timeout.total_seconds() > BUFFERED_GATEWAY_LIMIT
        return self.streaming

    @property
    def server_environment(self) -> dict[str, str]:
        """The server's variables, but for the model and the handler, which are paths."""
        values = {
            ServerVariable.NAME: self.name,
            ServerVariable.PRECISION: self.precision,
            ServerVariable.INSTANCE_TYPE: self.instance_type,
            ServerVariable.MAX_BATCH_SIZE: self.max_batch_size,
            ServerVariable.MAX_QUEUE: self.max_queue,
            ServerVariable.MAX_PROMPT_TOKENS: self.max_prompt_tokens,
            ServerVariable.MAX_NEW_TOKENS: self.max_new_tokens,
            ServerVariable.THREADS: self.threads,
            ServerVariable.PERSONA: self._persona_json if self.persona else None,
            ServerVariable.TASK: self.task,
        }
        return {key.value: str(value) for key, value in values.items() if value is not None}

    @property
    def _persona_json(self) -> str:
        # With no brace, neither the CDK nor CloudFormation can take a sentence for a reference.
        return json.dumps(self.persona).replace("{", "\\u007b")

    def path(self, written: str) -> Path:
        """A path in a setting. One written on Windows must work in a pipeline on Linux."""
        return self._folder / written.replace("\\", "/")

    def located(self, folder: Path, environment: str | None) -> "Settings":
        """A copy that knows where it was read from."""
        copy = self.model_copy()
        copy._folder, copy._environment = folder, environment
        return copy
