"""The settings model: what follows from its keys, for each model of a deployment."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, PrivateAttr, model_validator

from sagetext.catalog.backends import BACKENDS, capabilities
from sagetext.catalog.instances import Instance
from sagetext.contract.attributes import MAIN_MODEL
from sagetext.contract.deadlines import BUFFERED_GATEWAY_LIMIT
from sagetext.contract.errors import SagetextError, did_you_mean
from sagetext.contract.model_names import folded_name
from sagetext.contract.tasks import TASKS
from sagetext.contract.variables import ServerVariable
from sagetext.lifecycle.models import Routed
from sagetext.lifecycle.names import Names
from sagetext.models.generation_config import Notes, SavedDefaults
from sagetext.models.sources.adapters import adapters_prefix, list_prefix, same_place, under_prefix
from sagetext.models.sources.address import NO_MODEL, ModelSource, parse_source
from sagetext.models.sources.pins import pin_key, pinned
from sagetext.settings.agreement import check_agreement
from sagetext.settings.cdk_context import CONTEXT_FILE, read_json
from sagetext.settings.deployment_keys import DeploymentKeys
from sagetext.settings.guests import MAX_GUESTS, TASK_KEYS, Once, list_adapters
from sagetext.settings.hosted_model import HANDLER_KEYS, HOSTING_KEYS, OWN_KEYS, ModelKeys
from sagetext.settings.values import template_json

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_DEPLOYMENT_ONLY = ("models", "adapters")
_MACHINE_VARIABLES = (
    *(ServerVariable.NAME, ServerVariable.THREADS),
    *(ServerVariable.INSTANCE_TYPE, ServerVariable.SERVERLESS_MEMORY),
)


class Settings(DeploymentKeys):
    """The settings of one deployment."""

    adapters: Annotated[str, Field(min_length=1)] | None = None
    """A folder or an `s3://` prefix. Each subfolder is a LoRA adapter of the main model that runs
    on its endpoint, named as the subfolder is."""

    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _environment: str | None = PrivateAttr(default=None)
    # For a further model: the settings that it came from, and the model whose guest it is.
    _deployment: "Settings | None" = PrivateAttr(default=None)
    _host: str | None = PrivateAttr(default=None)
    _listing: Once[dict[str, str]] = PrivateAttr(default_factory=Once)
    _guests: "Once[dict[str, Settings]]" = PrivateAttr(default_factory=Once)

    def __copy__(self) -> Self:
        """A copy is made to be changed, so it finds its guests for itself."""
        copy = super().__copy__()
        copy._guests = Once()
        return copy

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        check_agreement(self)
        return self

    def for_model(self, name: str | None) -> "Settings":
        """The settings as one model has them. A further one's `name` is `DEPLOYMENT/MODEL`.

        A guest has its host's hosting, backend and image.
        """
        name = folded_name(name or MAIN_MODEL)
        if name == MAIN_MODEL:
            return self
        if name not in self.models:
            if name not in self.adapter_addresses:
                hint = did_you_mean(name, self.traffic)
                raise SagetextError(f"There is no model {name!r} in the settings. {hint}")
            return self._adapters([name])[name]
        own = self.models[name]
        if own.endpoint:
            stated = own.model_fields_set - {"traffic", "endpoint"}
            return self._guest(name, own.endpoint, {key: getattr(own, key) for key in stated})
        left_out = {*_DEPLOYMENT_ONLY, *OWN_KEYS, *(["image"] if self.prebuilt else [])}
        if "instance_type" in own.model_fields_set:
            left_out.add("fallback_instance_type")
        if "backend" in own.model_fields_set and own.backend != self.backend:
            left_out |= ModelKeys.model_fields.keys() - HOSTING_KEYS
        values = {key: getattr(self, key) for key in self.model_fields_set - left_out}
        values |= {key: getattr(own, key) for key in own.model_fields_set - {"traffic", "endpoint"}}
        return self._further(name, Settings(**values), host=None)

    def _guest(self, name: str, host_name: str, stated: Mapping[str, object]) -> "Settings":
        host = self.for_model(host_name)
        left_out = {*_DEPLOYMENT_ONLY, *OWN_KEYS, *HANDLER_KEYS, "name"}
        if stated.get("task", host.task) != host.task:
            left_out |= TASK_KEYS
        values = {key: getattr(host, key) for key in host.model_fields_set - left_out}
        if host.precision == "small" and not TASKS[str(stated.get("task", host.task))].generates:
            values["precision"] = "fast"
        model = Settings.model_validate({**values, **stated, "name": self.name})
        return self._further(name, model, host=host_name)

    def _adapters(self, names: list[str]) -> dict[str, "Settings"]:
        """They differ only in their names and addresses, so one of them is validated."""
        if not names:
            return {}
        alike, addresses = self._guest(names[0], MAIN_MODEL, {}), self.adapter_addresses
        return {
            name: alike.model_copy(
                update={"name": self.names.of(name).name, "model": addresses[name]}
            )
            for name in names
        }

    def _further(self, name: str, values: "Settings", host: str | None) -> "Settings":
        model = values.model_copy(update={"name": self.names.of(name).name})
        model._folder, model._environment = self._folder, self._environment
        model._deployment, model._host = self, host
        return model

    def each_model(self) -> list["Settings"]:
        """Those that have their own endpoints. The main model comes first."""
        return [self, *map(self.for_model, self.own_endpoints)]

    @property
    def own_endpoints(self) -> list[str]:
        """The further models that are not guests."""
        return sorted(name for name, own in self.models.items() if not own.endpoint)

    @property
    def deployment(self) -> "Settings":
        """The whole deployment's settings, which are also the main model's."""
        return self._deployment or self

    @property
    def is_guest(self) -> bool:
        return self._host is not None

    @property
    def host(self) -> "Settings":
        """The model whose endpoint runs this one. It is this one, unless this is a guest."""
        return self.deployment.for_model(self._host) if self._host else self

    def host_of(self, name: str | None) -> "Settings":
        return self.deployment.for_model(name).host

    @property
    def guests(self) -> Mapping[str, "Settings"]:
        """The other models on this one's endpoint, in the order of their names."""
        if self._guests.found is None:
            whole, own = self.deployment, self.names.model
            tables = [name for name, table in whole.models.items() if table.endpoint == own]
            guests = {name: whole.for_model(name) for name in tables}
            guests |= self._adapters(list(self.adapter_addresses))
            self._guests.found = dict(sorted(guests.items()))
        return self._guests.found

    @property
    def guest_sources(self) -> dict[str, ModelSource]:
        """Each guest's model as synthesis will see it."""
        recorded = self.recorded

        def exact(source: ModelSource) -> ModelSource:
            base = exact(source.base) if source.base else None
            return replace(pinned(source, recorded.get(pin_key(source))), base=base)

        return {name: exact(guest.source) for name, guest in self.guests.items()}

    @property
    def adapter_addresses(self) -> dict[str, str]:
        """By name, the subfolders of `adapters` that no table of `models` stands for."""
        if not self.adapters:
            return {}
        if self._listing.found is None:
            self._listing.found = list_adapters(self, self.adapters)
        listed = self._listing.found
        for name in listed.keys() & {MAIN_MODEL, self.name, *self.models}:
            table = self.models.get(name)
            if not (table and same_place(table.model, listed[name], self._folder)):
                raise SagetextError(
                    f"adapters: {listed[name]} would be the model {name!r}, and that name is "
                    "taken. Rename the subfolder."
                )
        if len(listed) > MAX_GUESTS:
            raise SagetextError(f"adapters has {len(listed)}. Keep {MAX_GUESTS} at most.")
        return {name: address for name, address in listed.items() if name not in self.models}

    def with_adapters(self, addresses: dict[str, str]) -> "Settings":
        """A copy that takes `adapters` to hold these, by name."""
        copy = self.model_copy()
        copy._listing = Once(addresses)
        return copy

    def with_current_adapters(self, s3: "Callable[[], S3Client] | None" = None) -> "Settings":
        """With what a prefix of `adapters` holds now, in place of what a deploy has recorded."""
        if prefix := adapters_prefix(self.adapters or ""):
            return self.with_adapters(
                under_prefix(prefix, list_prefix(prefix, s3() if s3 else None))
            )
        return self

    @property
    def key_models(self) -> dict[str, tuple[str, ...]]:
        """For each key that has `models`, their names. Raises SagetextError for an unknown one."""
        if not any(own.models for own in self.keys.values()):
            return {}
        known = {name: name for name in self.traffic} | {self.name: MAIN_MODEL}
        found = {}
        for key, own in self.keys.items():
            typed = own.models or ()
            for name in typed:
                if folded_name(name) not in known:
                    hint = did_you_mean(folded_name(name), self.traffic)
                    raise SagetextError(f"keys.{key}.models: there is no model {name!r}. {hint}")
            if typed:
                found[key] = tuple(dict.fromkeys(known[folded_name(name)] for name in typed))
        return found

    @property
    def traffic(self) -> dict[str, int]:
        """Each model's percentage of the requests that choose none."""
        shares = {name: model.traffic for name, model in self.models.items()}
        shares |= dict.fromkeys(self.adapter_addresses, 0)
        return {MAIN_MODEL: 100 - sum(shares.values()), **shares}

    @property
    def routing(self) -> dict[str, Routed]:
        """Those with their own endpoints come first."""
        shares, own, guests = self.traffic, {}, dict[str, Routed]()
        for model in self.each_model():
            name = model.names.model
            protocol = model.backend + (" component" if model.component else "")
            own[name] = Routed(shares[name], protocol)
            guests |= {guest: Routed(shares[guest], protocol, name) for guest in model.guests}
        return own | guests

    @property
    def stack_names(self) -> list[str]:
        further = (each for name in self.own_endpoints for each in self.names.of(name).own_stacks)
        return [*self.names.stacks, *further]

    @property
    def served_name(self) -> str:
        """What the model's server calls it."""
        return self.name if self.names.is_main else self.names.model

    @property
    def component(self) -> str | None:
        """The inference component that callers must name, where there is one."""
        if self.existing_endpoint:
            return self.existing_component
        return self.host.names.component if self.hosting.uses_component else None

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
    def source(self) -> ModelSource:
        """What `model` and `base_model` name, with no pin. It is an error to have no model."""
        return parse_source(self.model, self._folder, self.base_model)

    @property
    def optional_source(self) -> ModelSource | None:
        return self.source if self.has_model else None

    @property
    def draft_source(self) -> ModelSource | None:
        return parse_source(self.draft_model, self._folder) if self.draft_model else None

    @property
    def recorded(self) -> dict[str, Any]:
        """What cdk.context.json holds now. A deploy adds its pins to that as it goes."""
        return read_json(self._folder / CONTEXT_FILE)

    @property
    def image_is_uri(self) -> bool:
        return self.image not in ("codebuild", "docker")

    @property
    def prebuilt(self) -> bool:
        """Whether `image` names an image of ours, which holds its own weights."""
        return BACKENDS[self.backend].own_server and self.image_is_uri

    @property
    def runs_default_vllm(self) -> bool:
        """Whether the server is the one release of vLLM whose models we know."""
        return self.backend == "vllm" and not self.image_is_uri

    @property
    def generates(self) -> bool:
        return TASKS[self.task].generates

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
            ServerVariable.NAME: self.served_name,
            ServerVariable.PRECISION: self.precision,
            ServerVariable.INSTANCE_TYPE: self.instance_type,
            ServerVariable.SERVERLESS_MEMORY: (
                None if self.hosting.has_instances else self.serverless_memory
            ),
            ServerVariable.MAX_BATCH_SIZE: self.max_batch_size,
            ServerVariable.MAX_QUEUE: self.max_queue,
            ServerVariable.MAX_PROMPT_TOKENS: self.max_prompt_tokens,
            ServerVariable.MAX_NEW_TOKENS: self.max_new_tokens,
            ServerVariable.THREADS: self.threads,
            ServerVariable.PERSONA: self.persona_json if self.persona else None,
            ServerVariable.GENERATION: generation.as_variable() if generation.stated else None,
            ServerVariable.SAVED_DEFAULTS: None if self.saved_defaults else "false",
            ServerVariable.TASK: self.task,
        }
        return {key.value: str(value) for key, value in values.items() if value is not None}

    @property
    def guest_environment(self) -> dict[str, str]:
        """Those of the server's variables that describe a guest, and not its host's machine."""
        own = self.server_environment
        return {key: value for key, value in own.items() if key not in _MACHINE_VARIABLES}

    @property
    def persona_json(self) -> str:
        return template_json(self.persona)

    def notes_on_defaults(self, saved: SavedDefaults) -> Notes:
        """Which of the defaults that the model was saved with apply, and which cannot."""
        if not self.saved_defaults or not self.generates:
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
        copy._listing = Once()
        return copy
