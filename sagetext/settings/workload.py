"""What the settings ask of an instance and of a builder, as the memory plan sees it."""

from sagetext.catalog.backends import capabilities
from sagetext.contract.errors import SagetextError
from sagetext.models.fetch import local_model
from sagetext.models.sources.address import ModelSource
from sagetext.models.sources.pins import known_base, with_pins
from sagetext.settings.guest_sizes import GuestSizes
from sagetext.settings.model import Settings
from sagetext.sizing.adapters import merged_host_message, why_not_batchable
from sagetext.sizing.builder import BuildNeeds, choose_builder
from sagetext.sizing.dimensions import Dimensions
from sagetext.sizing.fitting import Workload, check_fits
from sagetext.sizing.remote import known_dimensions
from sagetext.sizing.sharing import naming_the_guest
from sagetext.sizing.vllm import plan_vllm_for
from sagetext.sizing.vllm_adapters import check_host, largest_rank, slot_count


def known_model(settings: Settings, ask_hub: bool = False) -> Dimensions | None:
    """As `known_dimensions`, for the settings' model."""
    return _known(settings, settings.optional_source, ask_hub)


def _known(settings: Settings, source: ModelSource | None, ask_hub: bool) -> Dimensions | None:
    if source is None:
        return None
    recorded = settings.recorded.get
    pinned, _ = with_pins(source, recorded)
    return known_dimensions(pinned, settings.task, recorded, ask_hub=ask_hub)


def workload_of(settings: Settings, model: Dimensions, draft: Dimensions | None = None) -> Workload:
    pipeline = not capabilities(settings.backend).own_engine
    precision = "exact" if pipeline else settings.precision
    return Workload(model, precision, settings, settings.task, pipeline, draft)


def check_fit(
    settings: Settings,
    model: Dimensions,
    draft: Dimensions | None = None,
    guests: GuestSizes | None = None,
) -> int | None:
    """Raises SagetextError unless it fits with its guests. Gives the context that it will have."""
    guests = guests or GuestSizes.of(settings)
    if capabilities(settings.backend).splits_across_gpus:
        plan = plan_vllm_for(model, settings.hosting, settings.precision, settings)
        if guests.adapters:
            check_host(model, plan.dtype)
            files = local_model(settings.source)
            rank = largest_rank(guests.adapters_here, model, files.folder if files else None)
            slot_count(model, plan, settings, rank)
        return plan.context_length
    workload = guests.added_to(workload_of(settings, model, draft), settings)
    capacity = check_fits(workload, settings.hosting)
    return capacity.context_length if capacity else None


def check_known_fit(settings: Settings) -> None:
    """For a model that synthesis cannot see, the build makes the same check."""
    if (model := known_model(settings, ask_hub=True)) and model.config:
        check_fit(settings, model)


def check_guests_fit(host: Settings) -> None:
    """Refuses a guest that could not be served. The build checks those that only it can see."""
    guests = GuestSizes.of(host)
    others = [*guests.whole, *(name for name in guests.unknown if host.guests[name].base_model)]
    if others and not capabilities(host.backend).own_server:
        raise SagetextError(
            f'The model {others[0]} is not an adapter of its host, and backend = "{host.backend}" '
            f"runs no other guest. Leave out models.{others[0]}.endpoint."
        )
    model = known_model(host, ask_hub=True)
    if not (model and model.config):
        return
    merged = known_base(host.source, host.recorded.get)
    for name, adapter in guests.adapters.items():
        if merged:
            raise SagetextError(merged_host_message(name))
        with naming_the_guest(name):
            if reason := adapter and why_not_batchable(adapter.folder, model.config):
                raise SagetextError(reason)
    draft = _known(host, host.draft_source, ask_hub=True)
    check_fit(host, model, draft if draft and draft.config else None, guests)


def build_needs(
    settings: Settings,
    model: Dimensions | None,
    draft: Dimensions | None = None,
    guests: GuestSizes | None = None,
) -> BuildNeeds:
    if model is None:
        return BuildNeeds()
    guests = guests or GuestSizes.of(settings)
    workload = guests.added_to(workload_of(settings, model, draft), settings)
    if not capabilities(settings.backend).own_engine:
        return BuildNeeds.of_packing(model, workload.adapter_bytes)
    return BuildNeeds.of_preparing(workload, settings.instance)


def builder_size(settings: Settings) -> str:
    try:
        model = known_model(settings, ask_hub=True)
    except SagetextError:
        if not capabilities(settings.backend).takes_model_repository:
            raise
        # The backend has accepted it, so it is a Triton repository, which the build only copies.
        model = None
    return choose_builder(settings.build_size, build_needs(settings, model), settings.instance).size
