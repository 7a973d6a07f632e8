"""`sagetext plan`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sagetext.cli.options import Context, Json, Model, ModelName, Profile, Region, read_settings
from sagetext.cli.reporting import columns, print_json
from sagetext.cli.terminal import write_text
from sagetext.contract.errors import SagetextError

if TYPE_CHECKING:
    from sagetext.planning.options import Option, Planner
    from sagetext.settings.guest_sizes import GuestSizes

_HEADINGS = ("", "HOSTING", "BACKEND", "PRECISION", "CONTEXT", "CALLERS", "WAIT", "A MONTH")


def plan(
    model: Model = None,
    requests_per_day: Annotated[int, typer.Option(min=1, max=10**10, help="The volume.")] = 1000,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="In a typical request.")] = 200,
    new_tokens: Annotated[int, typer.Option(min=1, help="In a typical reply.")] = 100,
    hours: Annotated[
        int, typer.Option(min=1, max=24, help="The hours of the day in which requests come.")
    ] = 24,
    max_wait: Annotated[
        int, typer.Option(min=1, max=190, help="The most seconds for a whole reply.")
    ] = 30,
    option: Annotated[
        int | None, typer.Option(min=1, help="Show the settings of the option with this number.")
    ] = None,
    model_name: ModelName = None,
    context: Context = None,
    profile: Profile = None,
    region: Region = None,
    as_json: Json = False,
) -> None:
    """Compare the ways to host a model, cheapest first, with the settings for each.

    It downloads no weights, and needs AWS credentials only for a model in S3.

    Example: sagetext plan --model HuggingFaceTB/SmolLM2-1.7B-Instruct --requests-per-day 1000
    """
    from dataclasses import replace

    from sagetext.account.aws.session import open_session
    from sagetext.account.checks.sizes import look_up_models
    from sagetext.models.fetch import local_model
    from sagetext.planning.choosing import ways_to_host
    from sagetext.planning.options import Planner
    from sagetext.planning.volume import Volume
    from sagetext.settings.guest_sizes import GuestSizes

    settings = read_settings(context, model_name, model=model)
    if settings.is_guest:
        host = settings.host.names.model
        raise SagetextError(
            f"{settings.names.model} runs on the endpoint of {host}, whose plan counts it. "
            f"Give --model-name {host}."
        )
    source = settings.optional_source
    elsewhere = settings.prebuilt or settings.existing_endpoint or settings.backend == "marketplace"
    if source is None or (elsewhere and not model):
        raise SagetextError("The settings name no weights to plan for. Give --model.")
    found, draft = look_up_models(
        settings, source, lambda: open_session(settings, profile=profile, region=region).s3
    )
    if not (found and found.layers):
        raise SagetextError(
            f"The size of {source} cannot be read from its config.json here. Download it, and give "
            "the folder or the archive as --model."
        )
    volume = Volume(
        requests_per_day, prompt_tokens, new_tokens * settings.generates, hours, max_wait
    )
    # The settings' guests may not suit the model that --model names in their host's place.
    guests = GuestSizes() if model else GuestSizes.of(settings.with_current_adapters())
    planner = Planner(settings, found, volume, draft, guests)
    files = local_model(source, settings.task)
    options = ways_to_host(planner, dialogue=bool(files and files.dialogue))
    if model:
        named = {"model": _as_written(settings.model, settings.folder)}
        options = [replace(each, settings=named | dict(each.settings)) for each in options]
    if option and option > len(options):
        raise SagetextError(f"--option is {option}, and there are {len(options)}.")
    if as_json:
        facts = {"model": settings.model, "parameters": found.parameters, "volume": volume}
        print_json(facts | {"options": options})
    else:
        write_text(_report(planner, options, option))


def _as_written(model: str, folder: Path) -> str:
    """A folder in the app is named from there, so that the settings work on any machine."""
    path = Path(model)
    inside = path.is_absolute() and path.is_relative_to(folder)
    return f"./{path.relative_to(folder).as_posix()}" if inside else model


def _report(planner: "Planner", options: "list[Option]", chosen: int | None) -> str:
    from sagetext.catalog.prices import TABLE_DATE, TABLE_REGION

    volume, settings = planner.volume, planner.current
    rows = [_row(number, each) for number, each in enumerate(options, 1)]
    ready = (n for n, each in enumerate(options, 1) if each.mode == "always on")
    number = chosen or next(ready, 1)
    picked = options[number - 1]
    place = "sagetext.toml" if settings.names.is_main else f"[models.{settings.names.model}]"
    caveats = {
        "serverless": "Serverless cannot stream, and a request after a quiet spell may time out.",
        "scales to zero": "Waking from zero gives callers 503 for about 10 minutes. "
        f"{volume.asleep_share:.0%} of these requests would wake it.",
    }
    lines = [
        f"{settings.model} has {planner.model.described}.",
        *_about_guests(planner.guests),
        f"{volume.requests_per_day:,} requests a day, of {volume.prompt_tokens:,} tokens in and "
        f"{volume.new_tokens:,} out:",
        "",
        columns([_HEADINGS, *rows]),
        "",
        "WAIT is a whole reply in the busiest hour, estimated from bandwidth and arithmetic.",
        f"Costs are estimates for the hosting alone, at {TABLE_REGION} prices of {TABLE_DATE}.",
        *(text for mode, text in caveats.items() if any(each.mode == mode for each in options)),
        "A new account has quota only for ml.t2.medium, and for serverless up to 3 GB.",
        "",
        f"For option {number}, put these in {place}, in place of the lines with the same keys.",
        *([] if chosen else ["`--option N` shows the settings of another."]),
        "",
    ]
    shared = () if settings.names.is_main else ("timeout", "rate_limit")
    for key, value in picked.settings.items():
        line = f"{key} = {json.dumps(value, ensure_ascii=False)}"
        lines.append(f"# At the top of the file: {line}" if key in shared else line)
    lines += [f"# Remove {key}." for key in picked.leave_out]
    return "\n".join(lines) + "\n"


def _about_guests(guests: "GuestSizes") -> list[str]:
    def listed(names: list[str], adapters: int) -> str:
        return ", ".join([*names, *[f"{adapters:,} of its adapters"] * bool(adapters)])

    here = len(guests.adapters_here)
    counted = listed(list(guests.whole), here)
    unseen = listed(guests.unknown, len(guests.adapters) - here)
    lines = {
        f"Each option also has memory for {counted}. Their requests are not counted.": counted,
        f"Only the build can tell the size of {unseen}.": unseen,
    }
    return [line for line, applies in lines.items() if applies]


def _row(number: int, option: "Option") -> tuple[str, ...]:
    if option.mode == "serverless":
        hosting = f"serverless, {option.settings['serverless_memory'] // 1024} GB"
    else:
        hosting = f"{option.instances} x " * (option.instances > 1) + option.instance_type
        hosting += f", {option.gpus} GPUs" * (option.gpus > 1)
        hosting += ", to zero" * (option.mode == "scales to zero")
    wait, cost = option.wait_seconds, option.monthly_cost
    return (
        *(str(number), hosting, option.backend, option.precision),
        *(f"{option.context:,}", f"{option.callers:,}"),
        f"{wait:.0f} s" if wait >= 10 else f"{max(wait, 0.1):.1f} s",
        f"${cost:,.0f}" if cost >= 10 else f"${cost:.2f}",
    )
