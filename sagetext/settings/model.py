"""The settings model, which `file.py` fills from `sagetext.toml`.

The docstring under a field is its description in the JSON Schema and in docs/settings.md.
"""

import json
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PrivateAttr, model_validator

from sagetext.catalog.backends import BACKENDS, capabilities
from sagetext.catalog.instances import Instance
from sagetext.contract.deadlines import BUFFERED_GATEWAY_LIMIT
from sagetext.contract.request.table import takes
from sagetext.contract.variables import ServerVariable
from sagetext.lifecycle.names import DEFAULT_KEY, Names
from sagetext.models.generation_config import Notes, SavedDefaults
from sagetext.models.source import NO_MODEL
from sagetext.settings.generation import GenerationSettings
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
    Sentences,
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
_MAX_VARIABLE_BYTES = 1024

Backend = Literal["sagetext", "marketplace", "huggingface", "torchserve", "triton", "vllm"]
SageMakerName = Annotated[
    str, matching(r"(?=.{1,63}$)[A-Za-z0-9](-*[A-Za-z0-9])*", "its name in SageMaker, not its ARN")
]


class _Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, str_strip_whitespace=True, use_attribute_docstrings=True
    )


class KeySettings(_Table):
    """One named API key."""

    rate: Rate | None = None
    """This key's limit in requests a second."""
    daily_quota: Count | None = None
    """This key's limit in requests a day."""
    version: Count = 1
    """Raise it to rotate the key, which gives it a new value."""


class Settings(_Table):
    """The settings of one deployment."""

    name: Name = "demo-gpt2"
    """The deployment's name: up to 40 letters, digits and hyphens. Gives the endpoint
    `NAME-endpoint` and the stacks `NAME-Teardown`, `NAME-Image`, `NAME-Endpoint` and `NAME-Api`. A
    new name is a new deployment, and the old one stays."""
    account: Account | None = None
    """The AWS account to deploy to. Credentials for another account are refused."""
    region: Region | None = None
    """The AWS region to deploy to. Credentials set up for another region are refused."""

    model: Annotated[str, Field(min_length=1)] = STARTER_MODEL
    """A Hub id (`@revision` optional), a folder, a `.tar.gz`, a `.nemo` file, or an `s3://` archive
    or prefix. It may be a LoRA adapter. `none` serves a `handler` alone. Synthesis checks a model
    on your machine; the build checks the others."""
    base_model: Annotated[str, Field(min_length=1)] | None = None
    """A LoRA adapter's base, in any form that `model` takes. Set it where `adapter_config.json`
    names a path that is gone, or no revision."""
    hub_token_secret: Annotated[str, matching(r"[\w/+=.@:-]+", "a secret's name")] | None = None
    """The Secrets Manager secret that holds a token for a private Hub model."""
    backend: Annotated[Backend, Lower] = "sagetext"
    """The model server: `sagetext`, `marketplace`, `huggingface`, `torchserve`, `triton` or
    `vllm`."""
    precision: Annotated[Literal["exact", "fast"], Lower] = "exact"
    """`exact` gives the tokens of transformers in fp32. `fast` is 8-bit on a CPU and half precision
    on a GPU."""
    task: Annotated[Literal["text-generation", "text-classification"], Lower] = "text-generation"
    """`text-generation`, or `text-classification`, which is served at `/predict`."""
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
    build_size: Annotated[Literal["small", "medium", "large"], Lower] = "small"
    """CodeBuild's compute size: `small`, `medium` or `large`."""
    # With only one, a new build would delete the image that the endpoint still runs.
    keep_images: Annotated[Count, Field(ge=2)] = 5
    """How many of the newest images are kept. At least 2."""

    timeout: Timeout = timedelta(seconds=29)
    """How long a caller waits for a reply: 3 s to 300 s. Some deployments have a lower limit."""
    streaming: bool | None = None
    """Whether API Gateway streams replies. On by default where `timeout` is above 29 s. When off, a
    stream's events arrive in one piece."""
    web_adapter_layer: LayerArn | None = None
    """The ARN of a Lambda Web Adapter layer for x86, which streaming needs. Required in China and
    GovCloud."""
    auth: Annotated[Literal["key", "bearer", "iam", "none"], Lower] = "key"
    """How callers authenticate: `key`, `bearer`, `iam` or `none`."""
    keys: Annotated[
        dict[Name, KeySettings],
        typed_on_command_line(lambda text: {name: {} for name in split_words(text)}),
        Field(min_length=1),
    ] = {DEFAULT_KEY: KeySettings()}
    """The API keys, by name."""
    rate_limit: Rate = 10
    """Requests a second from all callers together, counted separately for POST and for GET. Bursts
    may be twice that."""
    cors_origins: Annotated[tuple[Origin, ...], typed_on_command_line(split_words)] = ()
    """The sites whose pages may call the API, or `["*"]`."""
    stage: PathWord = "stage"
    """The first part of the URL's path."""
    resource: Annotated[PathWord, AfterValidator(free_resource)] = "gettext"
    """The path of the `/gettext` route."""

    expires_after: Lifetime = None
    """Delete the endpoint this long after the last deploy."""
    idle_after: Lifetime = None
    """Delete the endpoint after this long with no request."""
    notify_email: (
        Annotated[str, matching(r"[\w.%+'-]+@[\w-]+(\.[\w-]+)+", "an email address")] | None
    ) = None
    """An address to notify of expiries, teardowns and alarms, once it confirms AWS's subscription
    email."""
    termination_protection: bool = False
    """Protect every stack from deletion, even by `expires_after` and `idle_after`."""

    monitoring: bool = True
    """Create the alarms, the dashboard and the server's metrics."""
    log_retention_days: RetentionDays = 14
    """How long logs are kept: one of CloudWatch's periods, from 1 to 3653."""
    access_logs: bool = False
    """Have API Gateway log each request."""
    create_logging_role: bool = False
    """Make API Gateway's logging role, replacing the one that the region's APIs share."""
    kms_key: KeyArn | None = None
    """The ARN of a KMS key that encrypts images, volumes and logs."""
    permissions_boundary: (
        Annotated[str, matching(r"[\w+=,.@:/-]+", "a policy's name or ARN")] | None
    ) = None
    """The name or ARN of an IAM permissions boundary for every role."""
    tags: Tags = {}
    """A table of up to 40 tags for the stacks and their resources."""

    github_repository: (
        Annotated[str, matching(r"[\w.-]+(@\d+)?/[\w.-]+(@\d+)?", "the form owner/repository")]
        | None
    ) = None
    """`owner/repository`, for the stack that `-c ci=true` makes."""
    github_branch: (
        Annotated[str, matching(r"[A-Za-z0-9._/-]+", "one branch, such as main")] | None
    ) = None
    """Let only this branch's jobs deploy, in place of GitHub environments, which GitHub Free lacks
    in private repositories."""
    github_oidc_provider: Arn | None = None
    """The ARN of the account's GitHub OIDC provider, where it has one."""

    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _environment: str | None = PrivateAttr(default=None)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        for key in ("handler_requirements", "handler_files", "handler_models"):
            if getattr(self, key) and not self.handler:
                raise ValueError(f'{key} is only for a handler. Set handler = "file.py:Class".')
        if not self.has_model and not self.handler:
            raise ValueError('model = "none" needs a handler. Set handler, or name a model.')
        if not self.has_model and self.base_model:
            raise ValueError('base_model is for an adapter, and model is "none". Leave it out.')
        if self.handler and self.task != "text-generation":
            raise ValueError("handler and task both decide what /predict does. Keep one of them.")
        for backend, features in BACKENDS.items():
            for key in features.own_settings:
                if getattr(self, key) and self.backend != backend:
                    raise ValueError(f'{key} is only for backend = "{backend}". Set that too.')
        if self.existing_component and not self.existing_endpoint:
            raise ValueError("existing_component needs the existing_endpoint that hosts it.")
        if (self.existing_endpoint or "").lower() == self.names.endpoint:
            raise ValueError(
                f"existing_endpoint is {self.names.endpoint}, which this deployment would own and "
                "tear down. Choose another name for the deployment."
            )
        if (size := len(self._persona_json)) > _MAX_VARIABLE_BYTES:
            raise ValueError(
                f"persona takes {size} bytes as JSON, and SageMaker allows {_MAX_VARIABLE_BYTES}. "
                "Shorten it, or send personality with each request."
            )
        return self

    @model_validator(mode="after")
    def _generation_takes_effect(self) -> Self:
        stated, own_engine = self.generation.stated, capabilities(self.backend).own_engine
        if (size := len(self.generation.as_variable())) > _MAX_VARIABLE_BYTES:
            raise ValueError(
                f"generation takes {size} bytes as JSON, and SageMaker allows "
                f"{_MAX_VARIABLE_BYTES}. Put its long lists in the model's generation_config.json."
            )
        if stated and self.task != "text-generation":
            raise ValueError("generation means nothing to a classifier. Leave it out.")
        if self.existing_endpoint and own_engine and (stated or not self.saved_defaults):
            key = "generation" if stated else "saved_defaults"
            raise ValueError(f"{key} cannot reach an existing_endpoint's server. Leave it out.")
        for name in stated:
            if not own_engine and not takes(self.backend, name):
                raise ValueError(
                    f"generation.{name} has no counterpart in the {self.backend} backend. Leave "
                    "it out, or use the sagetext backend."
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
    def has_model(self) -> bool:
        """False where a handler is served alone."""
        return self.model.lower() != NO_MODEL

    @property
    def prebuilt(self) -> bool:
        """Whether `image` names an image of ours, which holds its own weights."""
        return BACKENDS[self.backend].own_server and self.image not in ("codebuild", "docker")

    @property
    def streams(self) -> bool:
        if self.streaming is None:
            return self.timeout.total_seconds() > BUFFERED_GATEWAY_LIMIT
        return self.streaming

    @property
    def server_environment(self) -> dict[str, str]:
        """The server's environment variables, except those that hold paths."""
        generation = self.generation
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
            ServerVariable.GENERATION: generation.as_variable() if generation.stated else None,
            ServerVariable.SAVED_DEFAULTS: None if self.saved_defaults else "false",
            ServerVariable.TASK: self.task,
        }
        return {key.value: str(value) for key, value in values.items() if value is not None}

    @property
    def _persona_json(self) -> str:
        # Braces are escaped, so that no sentence is read as a CDK token or a dynamic reference.
        return json.dumps(self.persona).replace("{", "\\u007b")

    def notes_on_defaults(self, saved: SavedDefaults) -> Notes:
        """Which of the defaults that the model was saved with apply, and which cannot."""
        if not self.saved_defaults or self.task != "text-generation":
            return Notes()
        other_backend = None if capabilities(self.backend).own_engine else self.backend
        return saved.notes(self.generation.stated, other_backend)

    def path(self, written: str) -> Path:
        """A path in a setting. One written on Windows must work in a pipeline on Linux."""
        return self._folder / written.replace("\\", "/")

    def located(self, folder: Path, environment: str | None) -> "Settings":
        """A copy that knows where it was read from."""
        copy = self.model_copy()
        copy._folder, copy._environment = folder, environment
        return copy
