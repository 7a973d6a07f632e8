"""What a host's guests are and how large, as far as that is known with no AWS call."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from sagetext.contract.errors import SagetextError
from sagetext.models.fetch import open_source
from sagetext.models.lora.adapter import Adapter
from sagetext.models.sources.address import ArchiveSource, FolderSource
from sagetext.models.sources.pins import known_base, with_pins
from sagetext.settings.guests import ENGINE_KEYS
from sagetext.settings.model import Settings
from sagetext.sizing.adapters import adapter_bytes
from sagetext.sizing.dimensions import Dimensions
from sagetext.sizing.fitting import Workload
from sagetext.sizing.remote import Recorded, known_dimensions
from sagetext.sizing.sharing import naming_the_guest, shares_weights

_LIMITS = ("max_prompt_tokens", "max_new_tokens")


@dataclass
class GuestSizes:
    # Those that are loaded beside the host.
    whole: dict[str, tuple[Settings, Dimensions]] = field(default_factory=dict)
    # Those that share its weights. One that is not on this machine is None.
    adapters: dict[str, Adapter | None] = field(default_factory=dict)
    # Those that only a build will see.
    unknown: list[str] = field(default_factory=list)
    _bytes: dict[bool, int] = field(default_factory=dict)

    @classmethod
    def of(cls, host: Settings) -> "GuestSizes":
        """Raises SagetextError for a guest whose settings could not take effect."""
        sizes = cls()
        if not (guests := host.guests):
            return sizes
        recorded = host.recorded.get
        for name, guest in guests.items():
            with naming_the_guest(name):
                sizes._add(name, guest, recorded)
        return sizes

    @property
    def adapters_here(self) -> dict[str, Adapter]:
        return {name: adapter for name, adapter in self.adapters.items() if adapter}

    def added_to(self, workload: Workload, host: Settings) -> Workload:
        """`host` may have another precision than they were read with, which they then follow."""
        exact = host.precision == "exact"
        if exact not in self._bytes:
            here = self.adapters_here.values()
            self._bytes[exact] = sum(adapter_bytes(one.folder, host.precision) for one in here)
        guests = dict(self._workloads(host.precision))
        return replace(workload, guests=guests, adapter_bytes=self._bytes[exact])

    def _workloads(self, inherited: str) -> Iterator[tuple[str, Workload]]:
        for name, (guest, model) in self.whole.items():
            precision = guest.precision if "precision" in _stated(guest) else inherited
            if precision == "small" and not guest.generates:
                precision = "fast"
            yield name, Workload(model, precision, guest, guest.task)

    def _add(self, name: str, guest: Settings, recorded: Recorded) -> None:
        source = guest.source
        listed = name not in guest.deployment.models
        found, config = None, None
        if isinstance(source, FolderSource | ArchiveSource):
            opened = open_source(source, guest.task)
            if isinstance(opened, Adapter):
                found, config = opened, opened.config
            elif listed:
                raise not_an_adapter(guest)
        elif (base := known_base(source, recorded)) or listed:
            config = {"base_model_name_or_path": str(base or "")}
        if config is not None and shares_weights(config, source, guest.host.optional_source):
            refuse_ignored_keys(guest)
            self.adapters[name] = found
            return
        pinned, _ = with_pins(source, recorded)
        model = known_dimensions(pinned, guest.task, recorded, ask_hub=True)
        if model and model.config:
            self.whole[name] = guest, model
        else:
            self.unknown.append(name)


def not_an_adapter(guest: Settings) -> SagetextError:
    return SagetextError(
        f"{guest.model} is a whole model, and `adapters` holds only LoRA adapters. Move it, and "
        f'name it in [models.{guest.names.model}] with endpoint = "main".'
    )


def refuse_ignored_keys(adapter: Settings) -> None:
    """An adapter may have lower limits than its host, and nothing else of an engine's."""
    host, stated = adapter.host, _stated(adapter)
    for key in ENGINE_KEYS:
        own, hosts = getattr(adapter, key), getattr(host, key)
        is_lower = key in _LIMITS and own and (not hosts or own < hosts)
        if key in stated and own != hosts and not is_lower:
            raise SagetextError(
                f"It is an adapter, so it runs with the {key} of {host.names.model}. "
                f"Leave out models.{adapter.names.model}.{key}."
            )


def _stated(guest: Settings) -> set[str]:
    table = guest.deployment.models.get(guest.names.model)
    return table.model_fields_set if table else set()
