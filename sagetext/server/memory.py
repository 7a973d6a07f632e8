"""Divides a server's memory among its host and its guests, before any of them is loaded."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sagetext.catalog.hosting import Hosting
from sagetext.catalog.instances import Instance
from sagetext.engine.loading import DRAFT_FOLDER
from sagetext.engine.prepared import PreparedModel, is_prepared
from sagetext.engine.prepared_adapter import PreparedAdapter
from sagetext.engine.requests import EngineOptions
from sagetext.engine.resources import memory_limit
from sagetext.models.config import read_config
from sagetext.models.folder import check_folder
from sagetext.server.guests import ADAPTER_FOLDER, Guest, find_guests
from sagetext.server.loading import NO_MODEL_MARK, model_folder, require_gpu
from sagetext.server.options import ServerOptions
from sagetext.server.tasks import served_task
from sagetext.sizing.dimensions import Dimensions
from sagetext.sizing.fitting import Workload
from sagetext.sizing.memory import Limits, MemoryPlan, StatedLimits
from sagetext.sizing.sharing import Tenant, divide


def dividing_memory(options: ServerOptions, guests: Sequence[Guest]) -> list[ServerOptions]:
    """The host's options and then each guest's, in which every cache leaves room for the others."""
    every = [options, *(guest.options(options) for guest in guests)]
    tenants = _tenants(options, guests)
    capacities = divide(tenants, _memory(options))
    total = sum(capacity.peak_bytes for capacity in capacities)
    process = max(plan.process_bytes for plan, _ in tenants)
    whole = [0, *(number for number, guest in enumerate(guests, 1) if not guest.is_adapter)]
    for number, (plan, _), capacity in zip(whole, tenants[:-1], capacities[:-1], strict=True):
        # Each engine counts the process for itself, as only the host's share does.
        own = capacity.peak_bytes + plan.process_bytes - (0 if number else process)
        engine = replace(every[number].engine, reserved_bytes=total - own)
        every[number] = replace(every[number], engine=engine)
    return every


def check_folder_fits(folder: Path, hosting: Hosting, limits: Limits) -> None:
    """For a build, which alone knows the size of every guest. `folder` is a prepared host's."""
    for choice in hosting.choices:
        engine = EngineOptions(
            max_batch_size=limits.max_batch_size,
            max_prompt_tokens=limits.max_prompt_tokens,
            max_new_tokens=limits.max_new_tokens,
            device="cuda" if choice.instance.gpus else "cpu",
        )
        options = ServerOptions(model=folder, instance=choice.instance, engine=engine)
        if memory := choice.visible_bytes:
            divide(_tenants(options, find_guests(options)), memory)


def _tenants(options: ServerOptions, guests: Sequence[Guest]) -> list[Tenant]:
    """The host, the guests that are loaded beside it, and last all the adapters as one."""
    whole = [options, *(guest.options(options) for guest in guests if not guest.is_adapter)]
    adapters = [guest.folder / ADAPTER_FOLDER for guest in guests if guest.is_adapter]
    matrices = MemoryPlan(sum(PreparedAdapter.describe(folder).size for folder in adapters))
    return [*((_plan(each), each.engine) for each in whole), (matrices, StatedLimits())]


def _plan(options: ServerOptions) -> MemoryPlan:
    folder = model_folder(options)
    if (folder / NO_MODEL_MARK).exists():
        return MemoryPlan()
    task = served_task(options.task, folder).task
    prepared = PreparedModel.describe(folder) if task.generates and is_prepared(folder) else None
    if prepared:
        precision, model = prepared.precision, Dimensions(read_config(folder))
    else:
        precision, model = options.precision, Dimensions.of(check_folder(folder, task.name))
    workload = Workload(model, precision, options.engine, task.name)
    on_gpu = options.instance if options.engine.device == "cuda" else None
    plan = workload.plan(on_gpu or Instance("cpu"))
    if not prepared or prepared.runner != "tuned":
        return plan
    # Its files, with a draft model's, tell more than its config does.
    folders = filter(None, (folder, options.engine.draft_model or folder / DRAFT_FOLDER))
    files = (file for each in folders for file in each.glob("*") if file.is_file())
    return replace(plan, weight_bytes=sum(file.stat().st_size for file in files))


def _memory(options: ServerOptions) -> int:
    if options.engine.device != "cuda":
        return memory_limit()
    require_gpu(options)
    import torch

    return int(torch.cuda.mem_get_info()[1])
