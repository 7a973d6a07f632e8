"""How the settings must agree with each other, so that none is ignored."""

from typing import TYPE_CHECKING

from pydantic import ValidationError

from sagetext.catalog.backends import BACKENDS, capabilities
from sagetext.contract.attributes import MAIN_MODEL
from sagetext.contract.request.table import takes
from sagetext.contract.tasks import EMBEDDING, RERANK
from sagetext.settings.guests import refuse_endpoint_keys, why_no_guests
from sagetext.settings.hosted_model import HANDLER_KEYS

if TYPE_CHECKING:
    from sagetext.settings.model import Settings

# SageMaker's limit on one environment variable.
_MAX_VARIABLE_BYTES = 1024
# SageMaker's limit on an endpoint's or a component's name.
_LONGEST_NAME = 63
MAX_FURTHER_MODELS = 8


def check_agreement(settings: "Settings") -> None:
    """Raises ValueError, which pydantic reports as it does the fault of a single key."""
    _keys_agree(settings)
    _generation_takes_effect(settings)
    _draft_model_takes_effect(settings)
    _domain_is_whole(settings)
    _models_agree(settings)
    _adapters_take_effect(settings)


def _keys_agree(settings: "Settings") -> None:
    for key in HANDLER_KEYS:
        if getattr(settings, key) and not settings.handler:
            raise ValueError(f'{key} is only for a handler. Set handler = "file.py:Class".')
    if not settings.has_model and not settings.handler:
        raise ValueError('model = "none" needs a handler. Set handler, or name a model.')
    if not settings.has_model and settings.base_model:
        raise ValueError('base_model is for an adapter, and model is "none". Leave it out.')
    if settings.handler and not settings.generates:
        raise ValueError("handler and task both decide what /predict does. Keep one of them.")
    for backend, features in BACKENDS.items():
        for key in features.own_settings:
            if getattr(settings, key) and settings.backend != backend:
                raise ValueError(f'{key} is only for backend = "{backend}". Set that too.')
    if settings.precision == "small" and not settings.generates:
        raise ValueError(
            f'precision = "small" cannot go with task = "{settings.task}". Use "fast".'
        )
    retrieves = settings.task in (EMBEDDING.name, RERANK.name)
    if retrieves and not capabilities(settings.backend).own_server:
        raise ValueError(
            f'task = "{settings.task}" needs backend = "sagetext". Set that, in a table of models '
            "with no endpoint if the others need another."
        )
    if settings.existing_component and not settings.existing_endpoint:
        raise ValueError("existing_component needs the existing_endpoint that hosts it.")
    if (settings.existing_endpoint or "").lower() == settings.names.endpoint:
        raise ValueError(
            f"existing_endpoint is {settings.names.endpoint}, which this deployment would own and "
            "tear down. Choose another name for the deployment."
        )
    if (size := len(settings.persona_json)) > _MAX_VARIABLE_BYTES:
        raise ValueError(
            f"persona takes {size} bytes as JSON, and SageMaker allows {_MAX_VARIABLE_BYTES}. "
            "Shorten it, or send personality with each request."
        )


def _generation_takes_effect(settings: "Settings") -> None:
    stated, own_engine = settings.generation.stated, capabilities(settings.backend).own_engine
    if (size := len(settings.generation.as_variable())) > _MAX_VARIABLE_BYTES:
        raise ValueError(
            f"generation takes {size} bytes as JSON, and SageMaker allows "
            f"{_MAX_VARIABLE_BYTES}. Put its long lists in the model's generation_config.json."
        )
    if stated and not settings.generates:
        raise ValueError(f'generation means nothing to task = "{settings.task}". Leave it out.')
    if settings.existing_endpoint and own_engine and (stated or not settings.saved_defaults):
        key = "generation" if stated else "saved_defaults"
        raise ValueError(f"{key} cannot reach an existing_endpoint's server. Leave it out.")
    for name in stated:
        if not own_engine and not takes(settings.backend, name):
            raise ValueError(
                f"generation.{name} has no counterpart in the {settings.backend} backend. Leave "
                "it out, or use the sagetext backend."
            )


def _draft_model_takes_effect(settings: "Settings") -> None:
    obstacles = {
        f'backend = "{settings.backend}"': not capabilities(settings.backend).own_server,
        "a GPU instance_type": settings.instance.gpus,
        f'task = "{settings.task}"': not settings.generates,
        'model = "none"': not settings.has_model,
        "existing_endpoint": settings.existing_endpoint,
    }
    for obstacle, applies in obstacles.items():
        if settings.draft_model and applies:
            raise ValueError(f"draft_model cannot go with {obstacle}. Leave draft_model out.")


def _domain_is_whole(settings: "Settings") -> None:
    for key in ("certificate", "hosted_zone"):
        if getattr(settings, key) and not settings.domain:
            raise ValueError(f'{key} is only for a domain. Set domain = "api.example.com".')
    if settings.domain and not (settings.certificate or settings.hosted_zone):
        raise ValueError("domain needs a certificate, or a hosted_zone in which to make one.")


def _models_agree(settings: "Settings") -> None:
    if (count := len(settings.own_endpoints)) > MAX_FURTHER_MODELS:
        raise ValueError(
            f"models has {count} with their own endpoints. Keep {MAX_FURTHER_MODELS} at most, "
            'and give the rest endpoint = "main".'
        )
    if (total := sum(own.traffic for own in settings.models.values())) > 100:
        raise ValueError(f"models: their traffic adds up to {total}. Use 100 at most.")
    # A guest inherits from its host, whose faults must be reported as the host's.
    for name, own in sorted(settings.models.items(), key=lambda item: bool(item[1].endpoint)):
        if own.endpoint:
            _check_guest(settings, name, own.endpoint)
        spare = 0 if own.endpoint else _LONGEST_NAME - len(settings.names.of(name).component)
        if name == settings.name or spare < 0:
            fix = (
                "the deployment's" if name == settings.name else f"{-spare} too long for SageMaker"
            )
            raise ValueError(f"models.{name}: that name is {fix}. Choose another.")
        try:
            model = settings.for_model(name)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise ValueError(f"models.{name}: {reason}") from None
        elsewhere = model.prebuilt or model.existing_endpoint
        packaged = capabilities(model.backend).includes_weights
        if "model" not in own.model_fields_set and not (elsewhere or packaged):
            raise ValueError(f'models.{name} names no weights. Add model = "..." to it.')
        if own.traffic and model.task != settings.task:
            raise ValueError(
                f"models.{name} has another task than the main model, so it cannot take a "
                "share of its requests. Leave out traffic, and ask for it by name."
            )


def _check_guest(settings: "Settings", name: str, host_name: str) -> None:
    hosts = [MAIN_MODEL, *settings.own_endpoints]
    if host_name not in hosts:
        raise ValueError(
            f"models.{name}.endpoint: {host_name!r} is not a model with an endpoint of its "
            f"own. Use one of: {', '.join(hosts)}."
        )
    host, own = settings.for_model(host_name), settings.models[name]
    if obstacle := why_no_guests(host):
        raise ValueError(
            f"models.{name}.endpoint: {host_name} has {obstacle}, so it can run no other "
            "model. Leave out endpoint."
        )
    refuse_endpoint_keys(name, own, own.task if "task" in own.model_fields_set else host.task)


def _adapters_take_effect(settings: "Settings") -> None:
    obstacles = {
        f'task = "{settings.task}"': not settings.generates,
        'model = "none"': not settings.has_model,
    }
    obstacle = why_no_guests(settings) or next(filter(obstacles.get, obstacles), None)
    if settings.adapters and obstacle:
        raise ValueError(f"adapters cannot go with {obstacle}. Leave adapters out.")
